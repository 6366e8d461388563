"""Pure arithmetic on transforms, layers and sizes. Nothing here knows about ONNX graphs."""
