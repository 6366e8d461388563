"""Running models with onnxruntime and comparing what they compute.

Three checks share one comparison: `pair` for two models, `rewrites` for a fold, and `reference` for an export.
"""
