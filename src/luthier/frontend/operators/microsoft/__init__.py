"""The operators of ONNX Runtime's domain, `com.microsoft`, as Luthier's own."""
