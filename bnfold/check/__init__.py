"""Running models with onnxruntime and comparing what they compute.

Three checks share one comparison: `pair` for any two models, `rewrites` for a fold, and `outputs` for an export.
"""
