"""ONNX files, and what can be known and changed in their graphs."""
