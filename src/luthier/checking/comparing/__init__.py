"""Luthier beside ONNX Runtime: `luthier compare`, and what `demo`, `check` and the benchmarks share with it."""
