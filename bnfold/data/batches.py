"""Finding the data that the user names, and the model's inputs in each of its batches."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from bnfold.data.arrays import open_arrays
from bnfold.data.user_code import find
from bnfold.errors import BadInput


def locate(source: str | os.PathLike[str], usage: str) -> Path | Callable[..., Any]:
    """The file, or the function that `file.py:function` names. `usage` says what the option takes."""
    path = Path(source).expanduser()
    if not path.exists() and ":" in path.name:
        function, _ = find(str(source), for_workers=True)
        return function
    if not path.is_file():
        raise BadInput(f"{source} is no file: {usage}")
    return path


def file_batches(
    path: Path, size: int, select: Callable[[Mapping[str, Any]], Mapping[str, Any]]
) -> Iterator[dict[str, NDArray[Any]]]:
    """Batches of `size` rows from an .npy or .npz file. `select` picks and names the arrays that are read."""
    with open_arrays(path) as stored:
        arrays = select(stored)
        for rows in zip(*(array.rows(size) for array in arrays.values()), strict=True):
            yield dict(zip(arrays, rows, strict=True))


def inputs_among(
    batch: Any, required: Sequence[str], optional: Sequence[str] = (), aliases: Sequence[str] = ()
) -> dict[str, Any]:
    """The model's inputs by name, without the labels and whatever else comes with them.

    A batch is an array, a list or tuple that starts with the inputs, or a mapping. The result has the `required` names,
    except that `aliases` replace them if they are given and the batch does not use the `required` names itself.
    """
    names = aliases or required
    if not isinstance(batch, Mapping):
        items = batch if isinstance(batch, list | tuple) else [batch]
        if len(items) < len(names):
            raise ValueError(f"the model takes {len(names)} inputs, and a batch has {len(items)}")
        return dict(zip(names, items, strict=False))
    if batch.keys() >= set(required):
        return {name: batch[name] for name in batch if name in (*required, *optional)}
    if batch.keys() >= set(names):
        return {name: batch[name] for name in names}
    if "arr_0" in batch:  # np.savez was given no names
        return inputs_among(list(batch.values()), names)
    features = [values for values in batch.values() if len(batch) == 1 or getattr(values, "ndim", 0) > 1]
    if len(features) != 1 or len(names) != 1:
        raise ValueError(f"it has {', '.join(batch)}: name the model's input(s) {', '.join(required)}")
    return {names[0]: features[0]}
