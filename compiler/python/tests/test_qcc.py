"""Tests of the installed wheel, on the demo's network."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import qcc

DEMO = Path(__file__).resolve().parents[2] / "demo"
FLOAT = DEMO / "fashion.onnx"
CALIB = dict(np.load(DEMO / "calib.npz"))
TEST = {name: array[:200] for name, array in np.load(DEMO / "test.npz").items()}

pytestmark = pytest.mark.filterwarnings("ignore:the model is slower")


@pytest.fixture(scope="module")
def int8() -> qcc.Model:
    return qcc.quantize(qcc.load(FLOAT), CALIB["image"], require_integer=True)


def test_run_takes_arrays_of_any_type_and_order() -> None:
    model, images = qcc.load(FLOAT), TEST["image"][:50]
    logits = model.run(images)["logits"]
    assert logits.dtype == np.float32 and np.mean(logits.argmax(1) == TEST["labels"][:50]) > 0.8
    assert np.array_equal(model.run(image=np.asfortranarray(images.astype(">f8")))["logits"], logits)
    assert np.array_equal(model.run({"image": images.tolist()})["logits"], logits)


def test_an_iterable_gives_the_same_model_as_an_array(int8: qcc.Model, tmp_path: Path) -> None:
    def batches() -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        yield from zip(np.split(CALIB["image"], 8), np.split(CALIB["labels"], 8), strict=True)

    streamed = qcc.quantize(FLOAT, batches(), tmp_path / "int8.qir", require_integer=True)
    assert streamed.inspect()["integer_only"]
    assert np.array_equal(streamed.run(TEST["image"])["logits"], int8.run(TEST["image"])["logits"])


def test_evaluate_gives_figures_warnings_and_misses(int8: qcc.Model, tmp_path: Path) -> None:
    figures = qcc.evaluate(int8, (TEST["image"], TEST["labels"]), FLOAT, seconds=0, max_drop=2)["outputs"][0]
    assert figures["top1"] == pytest.approx(
        100 * np.mean(int8.run(TEST["image"])["logits"].argmax(1) == TEST["labels"])
    )
    with pytest.warns(qcc.QccWarning, match="calibrated on"), pytest.raises(qcc.ThresholdError) as missed:
        qcc.evaluate(int8, CALIB, FLOAT, seconds=0, min_sqnr=90)
    assert missed.value.evaluation and missed.value.evaluation["samples"] == 128
    qcc.report(int8, TEST, FLOAT, tmp_path / "report.html", seconds=0, limit=8)
    assert "depthwise" in (tmp_path / "report.html").read_text()


def test_train_gives_an_integer_model() -> None:
    trained = qcc.train(FLOAT, CALIB, epochs=1)
    assert trained.inspect()["integer_only"]
    assert np.mean(trained.run(TEST["image"])["logits"].argmax(1) == TEST["labels"]) > 0.8


def test_refusals_are_exceptions(tmp_path: Path) -> None:
    with pytest.raises(OSError, match="missing.onnx"):
        qcc.load(tmp_path / "missing.onnx")
    with pytest.raises(qcc.DataError, match=r"\[28,28\].*\[batch,1,28,28\]"):
        qcc.load(FLOAT).run(TEST["image"][0, 0])
    with pytest.raises(qcc.DataError, match="picture"):
        qcc.load(FLOAT).run(picture=TEST["image"])
    with pytest.raises(qcc.OptionError, match="--treads"):
        qcc.evaluate(FLOAT, TEST, treads=2)


def test_ctrl_c_stops_a_long_job() -> None:
    # A shell's background job starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        qcc.evaluate(FLOAT, DEMO / "test.npz", backend="reference", threads=1)


def test_the_command_runs_the_demo_anywhere(tmp_path: Path) -> None:
    command = Path(sys.executable).with_name("qcc")
    done = subprocess.run([command, "demo"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "top-1" in done.stdout
    assert subprocess.run([command, "frobnicate"], capture_output=True, check=False).returncode == 2
