"""Comparing two versions of some tensors, and the verdict that follows."""
