"""Changing a graph, and keeping track of what was changed."""
