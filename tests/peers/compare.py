"""Compares qcc with ONNX Runtime, OpenVINO and LiteRT on one model, and prints a Markdown table.

Each quantizes a float ONNX model itself, on the same samples. A TFLite file is run by all as it is.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from quantizers import Peer, with_onnx_runtime, with_openvino
from runtimes import RUNTIMES, Array, Feed

ROUND_SECONDS = 0.5


def read_samples(path: Path) -> list[Feed]:
    arrays = {name: array for name, array in np.load(path).items() if name not in ("labels", "groups")}
    count = min(len(array) for array in arrays.values())
    return [{name: array[index : index + 1] for name, array in arrays.items()} for index in range(count)]


def qcc(options: argparse.Namespace, *words: object) -> str:
    return subprocess.run([options.qcc, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def worst_sqnr(exact: list[Array], found: list[Array]) -> float:
    pairs = [(a.astype(np.float64), b.astype(np.float64)) for a, b in zip(exact, found, strict=True)]
    with np.errstate(divide="ignore"):
        return min(float(10 * np.log10(np.square(a).sum() / np.square(a - b).sum())) for a, b in pairs)


def sqnrs(options: argparse.Namespace, peers: list[Peer], ours: Path, folder: Path) -> dict[str, float]:
    """Each contender's worst output against the first peer's, which is the float model."""
    samples, outputs = read_samples(options.data), {}
    for peer in peers:
        infer = RUNTIMES[peer.runtime](peer.model, options.threads)
        outputs[peer.label] = [np.concatenate(parts) for parts in zip(*map(infer, samples), strict=True)]
    qcc(options, "run", ours, "--data", options.data, "-o", folder / "outputs.npz")
    outputs["qcc"] = list(np.load(folder / "outputs.npz").values())
    return {label: worst_sqnr(outputs[peers[0].label], found) for label, found in outputs.items()}


def latencies(options: argparse.Namespace, peers: list[Peer], ours: Path, folder: Path) -> dict[str, float]:
    """Each contender's best time. They take short turns, in processes of their own, so that drift hits all alike."""
    inputs = folder / "inputs.npz"
    np.savez(inputs, allow_pickle=False, **read_samples(options.data)[0])

    def time_qcc() -> float:
        flags = ["--input", inputs, "--threads", options.threads, "--seconds", ROUND_SECONDS, "--json"]
        return float(json.loads(qcc(options, "bench", ours, *flags))["min_ms"])

    def timer(peer: Peer, stack: ExitStack) -> Callable[[], float]:
        script = Path(__file__).with_name("runtimes.py")
        command = map(str, [sys.executable, script, peer.runtime, peer.model, inputs, options.threads])
        process = subprocess.Popen(list(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        stack.enter_context(process)

        def time_peer() -> float:
            assert process.stdin and process.stdout
            print(ROUND_SECONDS, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        return time_peer

    with ExitStack() as stack:
        timers = {peer.label: timer(peer, stack) for peer in peers} | {"qcc": time_qcc}
        best = dict.fromkeys(timers, float("inf"))
        for _ in range(options.rounds):
            for label, take_turn in timers.items():
                best[label] = min(best[label], take_turn())
                time.sleep(0.1)  # Its workers may still be spinning.
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a float .onnx file, or any .tflite file")
    parser.add_argument("--data", type=Path, required=True, help="test samples as .npz, in the inputs' own types")
    parser.add_argument("--calib", type=Path, help="calibration samples as .npz, for an .onnx file")
    parser.add_argument("--transformer", action="store_true", help="use the peers' settings for transformers")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--qcc", default="target/release/qcc")
    options = parser.parse_args()
    if (options.model.suffix == ".onnx") != bool(options.calib):
        parser.error("--calib goes with an .onnx file, and only with one")

    with tempfile.TemporaryDirectory() as name:
        folder, ours, quality = Path(name), options.model, {}
        peers = [Peer(runtime, "as given", ours) for runtime in ("LiteRT", "OpenVINO")]
        if options.calib:
            job = (options.model, read_samples(options.calib), options.transformer, folder)
            peers = [Peer("ONNX Runtime", "float", options.model), *with_onnx_runtime(*job), with_openvino(*job)]
            ours = folder / "int8.qir"
            qcc(options, "quantize", options.model, "--calib", options.calib, "-o", ours)
            quality = sqnrs(options, peers, ours, folder)
        times = latencies(options, peers, ours, folder)

    print(f"| Contender | Best ms on {options.threads} thread(s) | ÷ qcc | SQNR dB |\n|---|---|---|---|")
    for label, ms in times.items():
        sqnr = f"{quality[label]:.1f}" if label in quality else ""
        print(f"| {label} | {ms:.3g} | {ms / times['qcc']:.2f} | {sqnr} |")


if __name__ == "__main__":
    main()
