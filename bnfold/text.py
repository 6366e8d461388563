"""Names from a model are data, and must not steer a terminal or a plot."""


def printable(text: str) -> str:
    """The text with control characters, escape codes and direction overrides spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
