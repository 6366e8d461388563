"""From a module to an ONNX model that agrees with it."""
