"""What can be known and changed in an ONNX graph."""
