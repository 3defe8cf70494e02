"""Loads a model file into ONNX Runtime, OpenVINO or LiteRT. Run as a script, it times one on request."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.generic]
Feed = dict[str, Array]
Infer = Callable[[Feed], list[Array]]


def onnx_runtime(model: Path, threads: int) -> Infer:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda feed: list(session.run(None, feed))


def openvino(model: Path, threads: int) -> Infer:
    import openvino as ov

    core = ov.Core()
    network = core.read_model(model)
    requests: list[ov.InferRequest] = []

    def infer(feed: Feed) -> list[Array]:
        # It is fastest with fixed shapes, which the first inputs give.
        if not requests:
            network.reshape({index: list(array.shape) for index, array in enumerate(feed.values())})
            hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
            requests.append(core.compile_model(network, "CPU", hints).create_infer_request())
        return list(requests[0].infer(list(feed.values()), share_inputs=True).values())

    return infer


def litert(model: Path, threads: int) -> Infer:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model), num_threads=threads)
    interpreter.allocate_tensors()
    inputs = {port["name"]: port["index"] for port in interpreter.get_input_details()}
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def infer(feed: Feed) -> list[Array]:
        for name, array in feed.items():
            interpreter.set_tensor(inputs[name], array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return infer


RUNTIMES = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino, "LiteRT": litert}


def serve_timings(runtime: str, model: str, inputs: str, threads: str) -> None:
    """For each line of standard input, runs for that many seconds and prints the best time in milliseconds."""
    infer, feed = RUNTIMES[runtime](Path(model), int(threads)), dict(np.load(inputs))
    infer(feed)
    for seconds in sys.stdin:
        best, deadline = float("inf"), time.perf_counter() + float(seconds)
        while (before := time.perf_counter()) < deadline:
            infer(feed)
            best = min(best, time.perf_counter() - before)
        print(1000 * best, flush=True)


if __name__ == "__main__":
    serve_timings(*sys.argv[1:])
