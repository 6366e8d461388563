"""The passes that make one layer of several."""
