"""From whatever was saved to a module."""
