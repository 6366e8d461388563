"""How particular operators store their settings and weights."""
