"""From a PyTorch checkpoint to an ONNX file."""
