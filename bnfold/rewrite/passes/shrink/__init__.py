"""The passes that take multiplications out: dead channels, chains of layers, and layers on the larger side."""
