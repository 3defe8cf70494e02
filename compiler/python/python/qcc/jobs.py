"""The long jobs. Each keyword option is the command line's flag of that name, with `_` for `-`."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import _native
from .data import Data, as_path
from .errors import ThresholdError
from .model import AnyPath, Model

Option = bool | int | float | AnyPath | Sequence[float] | Sequence[AnyPath] | Mapping[str, Any] | None


def quantize(model: AnyPath, calib: Data | None = None, output: AnyPath | None = None, **options: Option) -> Model:
    """Quantizes a model, as `qcc quantize` does. Without `output`, the result lives in a temporary file."""
    return _convert("quantize", model, {"calib": calib}, output, options)


def train(model: AnyPath, data: Data, output: AnyPath | None = None, **options: Option) -> Model:
    """Trains a model with quantization in the loop and converts it, as `qcc train` does."""
    return _convert("train", model, {"data": data}, output, options)


def evaluate(
    model: AnyPath, data: Data, against: AnyPath | None = None, *, outputs: Data | None = None, **options: Option
) -> dict[str, Any]:
    """Returns what `qcc eval --json` prints. A missed threshold raises `ThresholdError`, which holds the figures."""
    printed, error = _run(
        "eval", model, {"data": data, "outputs": outputs}, {**options, "against": against, "json": True}
    )
    if isinstance(error, ThresholdError):
        error.evaluation = json.loads(printed)
    if error:
        raise error
    evaluation: dict[str, Any] = json.loads(printed)
    return evaluation


def report(model: AnyPath, data: Data, against: AnyPath, output: AnyPath, **options: Option) -> None:
    """Writes the HTML page of `qcc report`."""
    _, error = _run("report", model, {"data": data}, {**options, "against": against, "output": output})
    if error:
        raise error


def _convert(
    command: str, model: AnyPath, sets: Mapping[str, Data | None], output: AnyPath | None, options: Mapping[str, Option]
) -> Model:
    scratch = TemporaryDirectory(prefix="qcc-", ignore_cleanup_errors=True)
    output = output or Path(scratch.name, "quantized.qir")
    _, error = _run(command, model, sets, {**options, "output": output})
    if error:
        scratch.cleanup()
        raise error
    converted = Model(output)
    converted._scratch = scratch
    return converted


def _run(
    command: str, model: AnyPath, sets: Mapping[str, Data | None], options: Mapping[str, Option]
) -> tuple[str, Exception | None]:
    with TemporaryDirectory(prefix="qcc-") as scratch:
        paths = {name: as_path(data, Path(scratch, name)) for name, data in sets.items() if data is not None}
        flags = [flag for name, value in {**options, **paths}.items() for flag in _flags(name, value)]
        return _native.capture(["qcc", command, *flags, "--", os.fspath(model)])


def _flags(name: str, value: Option) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, Mapping):
        return [f"{flag}={key}={_text(item)}" for key, item in value.items()]
    if isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike) for item in value):
        return [f"{flag}={_text(item)}" for item in value]
    return [f"{flag}={_text(value)}"]


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)
