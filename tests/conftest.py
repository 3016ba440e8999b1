"""Settings that must be in place before any test module is imported."""

import os

# ONNX Runtime's wheel reports usage unless told otherwise.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
