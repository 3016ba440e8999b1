"""Chooses schedules and layouts for a whole model, and assembles its library."""
