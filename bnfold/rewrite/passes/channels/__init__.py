"""Dead-channel removal."""
