"""What qcc raises and warns of."""

import warnings
from typing import Any


class Error(Exception):
    """A refusal. Its text names the file or node, the cause and what to try."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class ModelError(Error):
    """The model is damaged, inconsistent or past a limit."""


class UnsupportedError(Error):
    """The model uses something that qcc, the format or the back end lacks."""


class DataError(Error, ValueError):
    """The samples are damaged or do not fit the model."""


class OptionError(Error, ValueError):
    """An option is unknown, or contradicts another."""


class ThresholdError(Error):
    """The model misses a quality, speed or size that was asked for."""

    evaluation: dict[str, Any] | None = None
    """The figures, when `evaluate` raised this."""


class QccWarning(UserWarning):
    """Something that may make a result mislead."""


def warn(message: str) -> None:
    warnings.warn(message, QccWarning, stacklevel=3)
