"""The rewrites. `pipeline.py` lists them."""
