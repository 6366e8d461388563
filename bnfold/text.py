"""Putting names from a model into messages."""


def printable(text: str) -> str:
    """The text with control characters, escape codes and direction overrides spelled out, as a terminal obeys them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listing(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
