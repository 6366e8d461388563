"""What people have when they think that they have a model."""

_ARCHIVE = "a PyTorch checkpoint or another archive; convert it with `bnfold export` first"
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<": "a web page; download the raw file instead",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89HDF": "an HDF5 file, as Keras writes",
    b"PK\x03\x04": _ARCHIVE,
    b"\x80": _ARCHIVE,
}


def what_it_is(start: bytes) -> str:
    """Completes "it is ..." for a file that could not be read, from its first few hundred bytes."""
    if not start:
        return "empty"
    if start[8:10] == b'{"':  # safetensors
        return _ARCHIVE
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    kinds = (kind for magic, kind in _LOOKALIKES.items() if text.startswith(magic))
    return next(kinds, "cut short, damaged or another format")
