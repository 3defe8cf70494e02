"""The long jobs. Each keyword option is the command line's flag of that name, with `_` for `-`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from . import _native
from .data import Data, gather
from .model import Model
from .options import AnyPath, Option, keywords
from .results import Evaluation, Profile, Report

AnyModel = Model | AnyPath | bytes
AnyProfile = Profile | AnyPath


def quantize(
    model: AnyModel,
    calib: Data | None = None,
    output: AnyPath | None = None,
    *,
    profile: AnyProfile | Sequence[AnyProfile] | None = None,
    **options: Option,
) -> Model:
    """Quantizes a model, as `qcc quantize` does. Without `output`, no file is written."""
    profiles = [profile] if isinstance(profile, Profile | str | os.PathLike) else profile or []
    sources: list[bytes | str] = [it.contents if isinstance(it, Profile) else os.fspath(it) for it in profiles]
    with ExitStack() as cleanup:
        samples = None if calib is None else gather(calib, cleanup)
        contents, check = _native.quantize(_source(model, options), samples, sources, _with(output, options))
    quantized = Model(output or contents or b"")
    quantized.check = check
    return quantized


def calibrate(model: AnyModel, calib: Data, output: AnyPath | None = None, **options: Option) -> Profile:
    """Gathers the statistics of some samples, as `qcc calibrate` does."""
    with ExitStack() as cleanup:
        return Profile(*_native.calibrate(_source(model, options), gather(calib, cleanup), _with(output, options)))


def train(
    model: AnyModel,
    data: Data,
    output: AnyPath | None = None,
    *,
    calib: Data | None = None,
    test: Data | None = None,
    **options: Option,
) -> Model:
    """Trains a model with quantization in the loop and converts it, as `qcc train` does."""
    with ExitStack() as cleanup:
        calibration, held_out = (None if it is None else gather(it, cleanup) for it in (calib, test))
        source, samples = _source(model, options), gather(data, cleanup)
        contents, figures = _native.train(source, samples, calibration, held_out, _with(output, options))
    trained = Model(output or contents or b"")
    trained.evaluation = Evaluation._of(*figures) if figures else None
    return trained


def evaluate(
    model: AnyModel, data: Data, against: AnyModel | None = None, *, outputs: Data | None = None, **options: Option
) -> Evaluation:
    """Returns what `qcc eval --json` prints. A missed threshold raises `ThresholdError`, which holds the figures."""
    with ExitStack() as cleanup:
        other = None if against is None else _source(against, options)
        given = None if outputs is None else gather(outputs, cleanup)
        figures = _native.evaluate(_source(model, options), gather(data, cleanup), other, given, keywords(options))
    return Evaluation._of(*figures)


def report(model: AnyModel, data: Data, against: AnyModel, output: AnyPath | None = None, **options: Option) -> Report:
    """Makes the HTML page of `qcc report`, and writes it to any `output`."""
    with ExitStack() as cleanup:
        source, other = _source(model, options), _source(against, options)
        page, verdict, (figures, sums, _) = _native.report(source, gather(data, cleanup), other, _with(output, options))
    return Report(page, verdict, Evaluation._of(figures, sums))


def _source(model: AnyModel, options: Mapping[str, Option]) -> _native.Loaded | AnyPath | bytes:
    return model._source(options) if isinstance(model, Model) else model


def _with(output: AnyPath | None, options: Mapping[str, Option]) -> dict[str, list[str]]:
    return keywords({**options, "output": output or None})
