"""Importing weights of 2, 4 or 8 bits that have a scale for each block."""
