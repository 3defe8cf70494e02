"""Paths, arrays, iterables and data loaders as data sets."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arrays import Encoded, as_array, decode, encode
from .errors import DataError
from .options import AnyPath

Arrays = NDArray[Any] | Mapping[str, ArrayLike]
Batch = Arrays | tuple[Arrays, ArrayLike]
"""Samples along axis 0: one array, arrays by name, or either with its labels."""
Data = AnyPath | Batch | Iterable[Batch]

MAX_HELD_BYTES = 2**31
"""Samples are read many times. A data set past this size waits on disk meanwhile, so it need not fit in memory."""

_MOST_AXES = 12

_Held = list[list[tuple[str, Encoded]]]


def gather(data: Data, cleanup: ExitStack) -> tuple[str | _Held, list[str]]:
    """A path or the batches themselves, and the names of the groups."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data), []
    held: _Held = []
    groups: dict[str, int] = {}
    size = 0
    batches = (_numbers(_by_name(batch), groups) for batch in _batches(data))
    for batch in batches:
        size += sum(array.nbytes for array in batch.values())
        if size > MAX_HELD_BYTES:
            folder = cleanup.enter_context(TemporaryDirectory(prefix="qcc-"))
            earlier = ({name: decode(array) for name, array in arrays} for arrays in held)
            _write_all(folder, chain(earlier, [batch], batches))
            return folder, list(groups)
        held.append([(name, encode(array)) for name, array in batch.items()])
    return held, list(groups)


def _batches(data: Any) -> Iterable[object]:
    if _is_arrays(data) or isinstance(data, tuple):
        return [data]
    if isinstance(data, Iterable):
        return data
    # A PyTorch data set has only these.
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        return (data[index] for index in range(len(data)))
    return [data]


def _is_arrays(data: object) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "__array__")


def _by_name(batch: object) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if _is_arrays(batch):
        return {"array": batch}
    # PyTorch's loaders give lists.
    if isinstance(batch, tuple | list) and len(batch) in (1, 2) and _is_arrays(batch[0]):
        return _by_name(batch[0]) | dict(zip(["labels"], batch[1:], strict=False))
    raise DataError(f"a batch is an array, a dict of arrays, or a pair of either and labels, not a {type(batch)}")


def _numbers(batch: dict[str, Any], groups: dict[str, int]) -> dict[str, NDArray[Any]]:
    """The arrays of numbers, with groups as places in `groups`. Other text, such as a file's name, is emptied."""
    numbers = {}
    for name, values in batch.items():
        name, array = str(name), as_array(values)
        if name.lower() == "groups" and array.dtype.kind in "OSU":
            places = [groups.setdefault(str(group), len(groups)) for group in array.astype(str).flat]
            array = np.reshape(places, array.shape)
        is_text = array.dtype.kind in "SU" or (array.dtype == object and all(isinstance(x, str) for x in array.flat))
        if array.dtype.kind in "biuf":
            numbers[name] = array
        elif not is_text or name.lower() == "labels" or len(batch) == 1:
            raise DataError(f"`{name}` holds {array.dtype}, where numbers are needed; convert it with `astype`")
        else:
            # It keeps its name, so that no other array stands in for it. No input takes this shape.
            numbers[name] = np.empty((0,) * _MOST_AXES, np.uint8)
    return numbers


def _write_all(folder: str, batches: Iterable[Mapping[str, NDArray[Any]]]) -> None:
    for number, batch in enumerate(batches):
        # `np.savez` would take an input called `file` for its own argument.
        with zipfile.ZipFile(Path(folder, f"batch-{number:08}.npz"), "w") as archive:
            for name, array in batch.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)
