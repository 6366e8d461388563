"""ONNX files: reading them whole or not at all, and writing them without harm to what is there."""
