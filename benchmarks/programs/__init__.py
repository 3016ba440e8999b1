"""Programs from PyPI, run unchanged with ONNX Runtime and with `luthier.InferenceSession` in its place."""
