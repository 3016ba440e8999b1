"""A model as operators on values, and its division into tasks."""
