"""What jobs give back. All of it pickles, so that it can cross between processes."""

import html
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from . import _native
from .errors import DataError, ThresholdError
from .options import AnyPath


class Evaluation(dict[str, Any]):
    """What `qcc eval --json` prints, and the sums behind it."""

    _sums: bytes

    @classmethod
    def _of(cls, figures: str, sums: bytes, missed: Exception | None = None) -> "Evaluation":
        evaluation = cls(json.loads(figures))
        evaluation._sums = sums
        if isinstance(missed, ThresholdError):
            missed.evaluation = evaluation
            raise missed
        return evaluation

    @classmethod
    def merged(cls, parts: Iterable["Evaluation"]) -> "Evaluation":
        """The figures for the samples of all the parts together. The times and the thresholds are the first's."""
        parts = list(parts)
        if not all(hasattr(part, "_sums") for part in parts):
            raise DataError("only what `evaluate` returns can be merged, not a copy of its figures")
        return cls._of(*_native.merge_evaluations([part._sums for part in parts]))


@dataclass(frozen=True)
class Profile:
    """What `calibrate` saw of each activation, for `quantize(profile=...)`."""

    contents: bytes = field(repr=False)
    samples: int

    @classmethod
    def merged(cls, parts: Iterable["Profile"]) -> "Profile":
        """The profile of the samples of all the parts together."""
        return cls(*_native.merge_profiles([part.contents for part in parts]))

    def save(self, path: AnyPath) -> None:
        """Writes the file that `qcc quantize --profile` reads."""
        _native.write_file(path, self.contents)


@dataclass(frozen=True)
class Report:
    """The page of `qcc report`. A notebook shows it."""

    html: str = field(repr=False)
    verdict: str
    evaluation: Evaluation = field(repr=False)

    def save(self, path: AnyPath) -> None:
        """Writes the page."""
        _native.write_file(path, self.html.encode())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        style = "width: 100%; height: 48em; border: 0"
        page = html.escape(self.html)
        return f'<iframe title="qcc report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
