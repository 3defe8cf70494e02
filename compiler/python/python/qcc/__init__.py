"""A quantizing compiler for neural networks."""

from ._native import VERSION
from .errors import (
    DataError,
    Error,
    FileError,
    ModelError,
    OptionError,
    QccWarning,
    ThresholdError,
    UnsupportedError,
)
from .jobs import evaluate, quantize, report, train
from .model import Model, load

__version__ = VERSION

__all__ = [
    "DataError",
    "Error",
    "FileError",
    "Model",
    "ModelError",
    "OptionError",
    "QccWarning",
    "ThresholdError",
    "UnsupportedError",
    "evaluate",
    "load",
    "quantize",
    "report",
    "train",
]
