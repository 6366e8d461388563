"""Running models with onnxruntime and comparing what they compute."""
