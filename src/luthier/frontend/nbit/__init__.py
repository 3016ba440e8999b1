"""Integers of fewer than 8 bits, as a model stores them."""
