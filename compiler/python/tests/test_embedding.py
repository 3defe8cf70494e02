"""Bytes, pickles, streams, generation and data from other libraries."""

import copy
import json
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import qcc

DEMO = Path(__file__).resolve().parents[2] / "demo"
FLOAT = DEMO / "fashion.onnx"
CALIB = dict(np.load(DEMO / "calib.npz"))
TEST = {name: array[:120] for name, array in np.load(DEMO / "test.npz").items()}
COMMAND = Path(sys.executable).with_name("qcc")

SUM = b"qir 1\n%x = input : f32[2]\n%s = input : f32[2]\n%t = add(%x, %s)\n%y = neg(%t)\noutput y = %y\noutput t = %t"
COUNTER = b"""qir 1
%ids = input : i64[1,length]
%table = const : f32[5,5] = [0,1,0,0,0, 0,0,1,0,0, 0,0,0,1,0, 0,0,0,0,1, 1,0,0,0,0]
%scores = gather(%table, %ids)
output scores = %scores"""

pytestmark = pytest.mark.filterwarnings("ignore:the model is slower")


@pytest.fixture(scope="module")
def int8():
    return qcc.quantize(FLOAT, CALIB)


def logits(model):
    return model.run(TEST["image"][:4])["logits"]


def quality(evaluation):
    figures = [evaluation[key] for key in ("samples", "outputs", "classes", "groups", "clipped")]
    return json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 6))


def test_bytes_give_the_bits_of_the_command(int8, tmp_path):
    int8.save(tmp_path / "m.qcm")
    np.save(tmp_path / "x.npy", TEST["image"][:4])
    subprocess.run([COMMAND, "run", "m.qcm", "--input", "x.npy", "-o", "y.npz"], cwd=tmp_path, check=True)
    expected = np.load(tmp_path / "y.npz")["logits"]
    assert np.array_equal(logits(qcc.Model.from_bytes((tmp_path / "m.qcm").read_bytes())), expected)
    for format in "qcm", "qir", ".ONNX":
        assert np.array_equal(logits(qcc.load(bytearray(int8.to_bytes(format)))), expected)
    assert np.array_equal(logits(pickle.loads(pickle.dumps(int8))), expected)
    assert np.array_equal(logits(qcc.load(os.fspath(int8))), expected)
    with pytest.raises(qcc.ModelError, match="truncated"):
        qcc.load(int8.to_bytes()[:-1])


def test_jobs_write_no_file_unless_the_data_is_vast(int8, monkeypatch, tmp_path):
    def batches():
        for start in range(0, 120, 40):
            yield {name: array[start : start + 40] for name, array in TEST.items()} | {"groups": [f"g{start}"] * 40}

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    held = qcc.evaluate(qcc.quantize(qcc.load(FLOAT), iter([CALIB])), batches(), FLOAT, seconds=0)
    assert {group["name"] for group in held["groups"]} == {"g0", "g40", "g80"} and held["model"]["file_bytes"]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(qcc.data, "MAX_HELD_BYTES", TEST["image"].nbytes // 2)
    assert quality(qcc.evaluate(int8, batches(), FLOAT, seconds=0)) == quality(held)
    assert not list(tmp_path.iterdir())


def test_a_job_never_writes_over_what_it_reads(tmp_path):
    (source := tmp_path / "m.onnx").write_bytes(FLOAT.read_bytes())
    with pytest.raises(qcc.OptionError, match="would replace it"):
        qcc.quantize(qcc.load(source), CALIB, source)
    assert source.read_bytes() == FLOAT.read_bytes()


@pytest.mark.parametrize("command", ["quantize", "calibrate", "train", "eval", "report"])
def test_every_flag_is_an_option(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = getattr(qcc, "evaluate" if command == "eval" else command)
    flags = re.findall(r"^ +(?:-\w, )?--([a-z-]+)", subprocess.check_output([COMMAND, command, "-h"], text=True), re.M)
    arguments = ["help", "list-passes", "output", "calib", "data", "against", "outputs", "test", "profile"]
    assert len(flags) > 15
    for name in set(flags) - set(arguments):
        # Unknown options are refused in alphabetical order, so the last one stops the job if nothing else does.
        with pytest.raises(qcc.Error) as refusal:
            job(FLOAT, CALIB, *[FLOAT] * (command == "report"), **{name.replace("-", "_"): True, "zzz": 1})
        assert "no option" not in str(refusal.value) or "zzz" in str(refusal.value)


def test_an_array_that_is_not_numbers_never_gives_way_to_another(int8):
    for image in TEST["image"].astype(object), ["a"] * 120:
        with pytest.raises(qcc.DataError, match="`image`"):
            qcc.evaluate(int8, {"image": image, "other": TEST["image"]}, seconds=0)
    assert qcc.evaluate(int8, TEST | {"file": ["a"] * 120}, seconds=0)["samples"] == 120


def test_a_model_stays_itself_when_its_file_is_replaced(int8, tmp_path):
    qcc.load(FLOAT).save(tmp_path / "m.qcm")
    model = qcc.load(tmp_path / "m.qcm")
    int8.save(tmp_path / "m.qcm")
    assert not qcc.evaluate(model, TEST, seconds=0, limit=2, shape={"batch": 1})["model"]["integer_only"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_process_runs_and_drops_a_model():
    script = """if True:
        import os, sys, time, numpy, qcc
        images, model = numpy.ones((100, 1, 28, 28), "f4"), qcc.load(sys.argv[1], threads=2)
        expected = model.run(images)["logits"]
        for runs in False, True:
            time.sleep(0.01)
            if not os.fork():
                assert not runs or (model.run(images)["logits"] == expected).all()
                del model
                os._exit(0)
            assert os.wait()[1] == 0"""
    done = subprocess.run([sys.executable, "-c", script, FLOAT], capture_output=True, text=True, timeout=60, check=True)
    assert "panic" not in done.stderr


def test_a_stream_keeps_state():
    stream = qcc.load(SUM, state={"t": "s"}).stream()
    assert (stream.input_names, stream.output_names, stream.state) == (["x"], ["y"], {})
    assert [stream.run([1, 2])["y"][1], stream.run(x=[1, 2])["y"][1]] == [-2, -4]
    twin, state = copy.copy(stream), stream.state
    stream.reset()
    assert [stream.run([1, 2])["y"][1], twin.run([1, 2])["y"][1]] == [-2, -6]
    stream.state = state
    assert stream.run([1, 2])["y"][1] == -6


def test_generation_gives_tokens_and_text(tmp_path):
    model = qcc.load(COUNTER)
    assert list(model.generate([0, 1], max_tokens=5)) == [2, 3, 4, 0, 1]
    assert list(model.generate(np.array([[1]]), end_tokens=[4])) == [2, 3]
    words = {"type": "WordLevel", "vocab": dict(zip("abcde", range(5), strict=True)), "unk_token": "a"}
    (path := tmp_path / "tokenizer.json").write_text(
        json.dumps({"pre_tokenizer": {"type": "Whitespace"}, "model": words})
    )
    assert model.generate_text("a b", path, max_tokens=2) == " c d"
    with pytest.raises(qcc.DataError, match="generate_text"):
        model.generate("a b")


def test_a_report_shows_itself(int8):
    report = qcc.report(int8, TEST, FLOAT, seconds=0, limit=8)
    shown = report._repr_html_()
    assert shown.startswith("<iframe") and shown.count("<") == 2 and report.verdict in report.html


def test_evaluations_of_different_models_do_not_merge(int8):
    parts = [qcc.evaluate(model, TEST, seconds=0, limit=4) for model in (int8, FLOAT)]
    with pytest.raises(qcc.DataError, match="different models"):
        qcc.Evaluation.merged(parts)


def test_pytorch_tensors_and_loaders_are_data(int8):
    torch = pytest.importorskip("torch")
    images = torch.tensor(TEST["image"], dtype=torch.float32, requires_grad=True)
    assert np.array_equal(int8.run(images[:4])["logits"], logits(int8))
    assert int8.run(images[:4].bfloat16())["logits"].shape == (4, 10)
    samples = torch.utils.data.TensorDataset(images, torch.tensor(TEST["labels"]))
    for data in samples, torch.utils.data.DataLoader(samples, batch_size=50):
        assert quality(qcc.evaluate(int8, data, seconds=0)) == quality(qcc.evaluate(int8, TEST, seconds=0))


def test_shards_on_ray_give_the_figures_of_one_process(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = pytest.importorskip("ray")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ray_shards.py"))
    model, shards = qcc.load(FLOAT), example["shards"]
    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    try:
        sharded = example["quantize_and_evaluate"](model, shards(CALIB, 3), shards(TEST, 3))
    finally:
        ray.shutdown()
    whole = qcc.evaluate(qcc.quantize(model, profile=qcc.calibrate(model, CALIB)), TEST, model, seconds=0)
    assert quality(sharded) == quality(whole)
