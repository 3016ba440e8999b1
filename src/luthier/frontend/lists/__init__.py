"""Sequences and optionals. They exist only while importing: the graph gets the tensors in them."""
