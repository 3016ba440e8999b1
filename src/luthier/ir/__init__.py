"""Tensor expressions say what an operator means; the loop IR says how it runs. They share scalars and indices."""
