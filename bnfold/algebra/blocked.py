class Blocked(Exception):
    """A rewrite that would not be exact or safe. The message continues a sentence about the node in the way."""
