"""Luthier against ONNX Runtime, OpenVINO and ncnn. Run `python -m benchmarks --help`."""

import os

# Set here so that it precedes every import of ONNX Runtime, in this process and in those that it starts.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
