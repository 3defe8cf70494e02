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
from .jobs import calibrate, evaluate, quantize, report, train
from .model import Model, load
from .results import Evaluation, Profile, Report
from .stream import Stream
from .tokenizer import Tokenizer

__version__ = VERSION

__all__ = [
    "DataError",
    "Error",
    "Evaluation",
    "FileError",
    "Model",
    "ModelError",
    "OptionError",
    "Profile",
    "QccWarning",
    "Report",
    "Stream",
    "ThresholdError",
    "Tokenizer",
    "UnsupportedError",
    "calibrate",
    "evaluate",
    "load",
    "quantize",
    "report",
    "train",
]
