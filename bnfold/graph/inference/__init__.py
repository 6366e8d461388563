"""What follows for one node from its inputs: the types, the shapes and perhaps the values of its outputs."""
