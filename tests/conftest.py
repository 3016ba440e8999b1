"""Settings that must be in place before any test module is imported."""

import os

# ONNX Runtime's wheel reports usage unless told otherwise.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The developer's own settings would change the default thread count.
for name in ("LUTHIER_NUM_THREADS", "TVM_NUM_THREADS"):
    os.environ.pop(name, None)
