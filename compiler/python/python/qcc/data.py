"""Arrays and iterables of them as files that qcc streams, so that a data set need not fit in memory."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import DataError
from .model import AnyPath

Arrays = NDArray[Any] | Mapping[str, ArrayLike]
Batch = Arrays | tuple[Arrays, ArrayLike]
"""Samples along axis 0: one array, arrays by name, or either with its labels."""
Data = AnyPath | Batch | Iterable[Batch]


def as_path(data: Data, scratch: Path) -> str:
    """The path of `data`, which is written into the new folder `scratch` unless it is on disk already."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    scratch.mkdir()
    if _is_arrays(data) or isinstance(data, tuple) or not isinstance(data, Iterable):
        return _write(data, scratch / "arrays.npz")
    for number, batch in enumerate(data):
        _write(batch, scratch / f"batch-{number:08}.npz")
    return str(scratch)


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


def _write(batch: object, path: Path) -> str:
    # `np.savez` would take an input called `file` for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in _by_name(batch).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, np.asarray(values))
    return str(path)
