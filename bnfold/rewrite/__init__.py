"""The rewrites: each is planned in full before it touches the graph."""
