"""What only early files have: old opsets, and operators that ONNX has dropped."""
