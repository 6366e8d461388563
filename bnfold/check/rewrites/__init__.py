"""Checking a folded model rewrite by rewrite."""
