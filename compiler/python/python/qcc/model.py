"""Loading and running a model."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from .errors import DataError

AnyPath = str | PathLike[str]


class Model:
    """A float or quantized model, ready to run from any number of threads."""

    def __init__(self, path: AnyPath, *, backend: str | None = None, threads: int | None = None) -> None:
        self._loaded = _native.Loaded(path, backend, threads)
        self._scratch: TemporaryDirectory[str] | None = None
        summary = self.inspect()
        self.path = Path(path).absolute()
        self.input_names: list[str] = [port["name"] for port in summary["inputs"]]
        self.output_names: list[str] = [port["name"] for port in summary["outputs"]]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<qcc.Model {self.path.name}: {self.input_names} -> {self.output_names}>"

    def inspect(self) -> dict[str, Any]:
        """What `qcc inspect --json` prints."""
        summary: dict[str, Any] = json.loads(self._loaded.summary())
        return summary

    def save(self, path: AnyPath) -> None:
        """Writes the format that `path` ends in."""
        self._loaded.save(path)

    def run(self, *inputs: ArrayLike | Mapping[str, ArrayLike], **named: ArrayLike) -> dict[str, NDArray[Any]]:
        """One inference, on arrays given in order, by keyword or in a dict. Returns the outputs by name."""
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            named = {**inputs[0], **named}
            inputs = ()
        by_name = self.input_names[len(inputs) :]
        if len(inputs) > len(self.input_names) or set(named) != set(by_name):
            raise DataError(f"the inputs are {self.input_names}, but {len(inputs)} arrays and {list(named)} were given")
        outputs = self._loaded.run([_encode(array) for array in (*inputs, *(named[name] for name in by_name))])
        return {name: _decode(*output) for name, output in zip(self.output_names, outputs, strict=True)}


def load(path: AnyPath, *, backend: str | None = None, threads: int | None = None) -> Model:
    """Reads an .onnx, .tflite, .qir or .qcm file."""
    return Model(path, backend=backend, threads=threads)


def _encode(values: object) -> tuple[str, tuple[int, ...], bytes]:
    array = np.asarray(values)
    dtype = array.dtype
    name = f"{dtype.kind}{8 * dtype.itemsize}" if dtype.kind in "iuf" else dtype.name
    return name, array.shape, array.astype(dtype.newbyteorder("<"), copy=False).tobytes()


def _decode(name: str, shape: list[int], data: bytearray) -> NDArray[Any]:
    dtype = np.dtype(name if name == "bool" else f"<{name[0]}{int(name[1:]) // 8}")
    return np.frombuffer(data, dtype).reshape(shape)
