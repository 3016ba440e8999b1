"""`luthier check`: whether a device gives the right answers, and how fast."""
