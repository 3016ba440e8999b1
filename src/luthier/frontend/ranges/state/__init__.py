"""Outputs that are the next run's inputs: which they are, how their sizes behave, and what that means for plans."""
