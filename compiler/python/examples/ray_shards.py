"""Calibrates and evaluates on a Ray cluster, a shard to a task, and gives the figures that one process would.

    python ray_shards.py float.onnx calib.npz test.npz

Ray starts a local cluster, or joins the one that `RAY_ADDRESS` names.
"""

import sys
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

import qcc

Arrays = dict[str, NDArray[Any]]


def shards(arrays: Arrays, count: int) -> list[Arrays]:
    parts = {name: np.array_split(array, count) for name, array in arrays.items()}
    return [{name: parts[name][index] for name in arrays} for index in range(count)]


def quantize_and_evaluate(model: qcc.Model, calib: list[Arrays], test: list[Arrays]) -> qcc.Evaluation:
    calibrate: Any = ray.remote(qcc.calibrate)
    evaluate: Any = ray.remote(qcc.evaluate)
    source = ray.put(model)
    profiles = ray.get([calibrate.remote(source, shard, threads=1) for shard in calib])
    quantized = ray.put(qcc.quantize(model, profile=profiles))
    parts = ray.get([evaluate.remote(quantized, shard, source, threads=1, seconds=0) for shard in test])
    return qcc.Evaluation.merged(parts)


if __name__ == "__main__":
    calib, test = (shards(dict(np.load(path)), 4) for path in sys.argv[2:4])
    for output in quantize_and_evaluate(qcc.load(sys.argv[1]), calib, test)["outputs"]:
        print(f"{output['name']}: top-1 {output['top1']}, SQNR {output['sqnr_db']:.1f} dB")
