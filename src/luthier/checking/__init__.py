"""Whether a device (`luthier check`) or a library (`luthier compare`) gives the right answers, and how fast."""
