"""Operators of ONNX's other domains, and of others' formats."""
