"""Loading and running a model."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from numpy.typing import ArrayLike, NDArray

from . import _native
from .arrays import as_array, in_order
from .errors import DataError
from .options import LOADING, AnyPath, Option, keywords
from .results import Evaluation
from .stream import Stream
from .tokenizer import Tokenizer, checked

Contents = bytes | bytearray | memoryview


class Model:
    """A float or quantized model, ready to run from any number of threads. It pickles with its weights."""

    check: str | None = None
    """How close it is to float, if `quantize` made it from samples."""
    evaluation: Evaluation | None = None
    """Its figures on `test`, if `train` made it."""

    def __init__(
        self, path: AnyPath | Contents, *, backend: str | None = None, threads: int | None = None, **options: Option
    ) -> None:
        options |= {"backend": backend, "threads": threads}
        source = bytes(path) if isinstance(path, Contents) else path
        self._loaded = _native.Loaded(
            source._source(options) if isinstance(source, Model) else source, keywords(options)
        )
        changes = LOADING | {"state"}
        self._running = {name: value for name, value in options.items() if name not in changes}
        self._file: Path | None = None
        if not changes & keywords(options).keys() and not isinstance(source, bytes):
            self._file = source._file if isinstance(source, Model) else Path(source).absolute()
        self._stamp: tuple[int, ...] | None = source._stamp if isinstance(source, Model) else _stamp(self._file)
        self._scratch: TemporaryDirectory[str] | None = None
        summary = self.inspect()
        self.input_names: list[str] = [port["name"] for port in summary["inputs"]]
        self.output_names: list[str] = [port["name"] for port in summary["outputs"]]

    @classmethod
    def from_bytes(
        cls, contents: Contents, *, backend: str | None = None, threads: int | None = None, **options: Option
    ) -> "Model":
        """Reads the contents of an .onnx, .tflite, .qir or .qcm file."""
        return cls(memoryview(contents), backend=backend, threads=threads, **options)

    def to_bytes(self, format: str = "qcm") -> bytes:
        """The contents of a "qcm", "onnx", "tflite" or "qir" file."""
        return self._loaded.to_bytes(format)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.to_bytes(), self._running), {"check": self.check, "evaluation": self.evaluation}

    @property
    def path(self) -> Path:
        """Its file. A model that has none writes a temporary one when this is first asked for."""
        if self._file:
            return self._file
        if not self._scratch:
            scratch = TemporaryDirectory(prefix="qcc-", ignore_cleanup_errors=True)
            self.save(Path(scratch.name, "quantized.qir"))
            self._scratch = scratch
        return Path(self._scratch.name, "quantized.qir")

    @path.setter
    def path(self, path: AnyPath) -> None:
        self._file = Path(path)

    def __copy__(self) -> "Model":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return (
            f"<qcc.Model {self._file.name if self._file else 'in memory'}: {self.input_names} -> {self.output_names}>"
        )

    def _source(self, options: Mapping[str, Option]) -> _native.Loaded | Path:
        """What a job reads. An importer makes more of a fixed shape or a cut than can be made afterwards."""
        if self._file and LOADING & keywords(options).keys() and self._stamp and self._stamp == _stamp(self._file):
            return self._file
        return self._loaded

    def inspect(self) -> dict[str, Any]:
        """What `qcc inspect --json` prints."""
        summary: dict[str, Any] = json.loads(self._loaded.summary())
        return summary

    def save(self, path: AnyPath) -> None:
        """Writes the format that `path` ends in."""
        self._loaded.save(path)

    def run(self, /, *inputs: ArrayLike | Mapping[str, ArrayLike], **named: ArrayLike) -> dict[str, NDArray[Any]]:
        """One inference, on arrays given in order, by keyword or in a dict. Returns the outputs by name."""
        return self._loaded.run(in_order(self.input_names, inputs, named))

    def stream(self) -> Stream:
        """A new stream, which keeps the model's key-value cache, and the outputs that `state` returns as inputs."""
        return Stream(self._loaded.stream())

    def generate(
        self,
        prompt: ArrayLike,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        end_tokens: Iterable[int] = (),
    ) -> Iterator[int]:
        """The tokens that follow those of `prompt`, each computed when it is asked for."""
        tokens = as_array(prompt)
        if tokens.size and (tokens.dtype.kind not in "iu" or tokens.size != max(tokens.shape, default=1)):
            raise DataError("a prompt is one row of tokens; `generate_text` takes text")
        options = keywords({"max_tokens": max_tokens, "temperature": temperature, "seed": seed})
        return self._loaded.generate(checked(tokens.ravel().tolist()), checked(end_tokens), options)

    def generate_text(
        self,
        prompt: str,
        tokenizer: AnyPath,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> str:
        """The text that follows `prompt`, up to an end token."""
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = Tokenizer(tokenizer)
        start, ends = tokenizer.encode(prompt), tokenizer.end_tokens
        new = self.generate(start, max_tokens=max_tokens, temperature=temperature, seed=seed, end_tokens=ends)
        # Whether a word starts with a space may depend on the token before it.
        return tokenizer.decode([*start, *new]).removeprefix(tokenizer.decode(start))


def load(
    path: AnyPath | Contents, *, backend: str | None = None, threads: int | None = None, **options: Option
) -> Model:
    """Reads an .onnx, .tflite, .qir or .qcm file, or its contents."""
    return Model(path, backend=backend, threads=threads, **options)


def _stamp(file: Path | None) -> tuple[int, ...] | None:
    """What changes when a file is replaced."""
    if not file or not file.is_file():
        return None
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _unpickle(contents: bytes, options: dict[str, Any]) -> Model:
    return Model(contents, **options)
