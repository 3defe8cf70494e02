"""Keyword options. Each is the command line's flag of that name, with `_` for `-`, and may be spelled as there."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

AnyPath = str | os.PathLike[str]
Option = bool | int | float | AnyPath | Sequence[float] | Sequence[AnyPath] | Mapping[str, Any] | None

LOADING = frozenset(["cut_at", "fix", "rounding", "shape"])
"""The options that change how a model is read."""


def keywords(options: Mapping[str, Option]) -> dict[str, list[str]]:
    """The options that are given, each with its values as text. One that is `True` has none."""
    given = {}
    for name, value in options.items():
        if value is True or (values := _values(value)):
            given[name.replace("-", "_")] = [] if value is True else values
    return given


def _values(value: Option) -> list[str]:
    if value is None or value is False:
        return []
    if isinstance(value, Mapping):
        return [f"{key}={_text(item)}" for key, item in value.items()]
    if isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike) for item in value):
        return [_text(item) for item in value]
    return [_text(value)]


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)
