"""Pure arithmetic on maps, layers and sizes. Nothing here knows about ONNX graphs."""
