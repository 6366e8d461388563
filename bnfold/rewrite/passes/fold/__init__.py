"""The passes that put a BatchNorm, a constant or a channel order into the weights of layers."""
