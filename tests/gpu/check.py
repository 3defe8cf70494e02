"""On a machine with a GPU: checks that `cuda` gives the bits of `cpu`, then times it beside PyTorch and TensorRT.

Needs this folder, a `qcc` binary, NumPy and PyTorch. It makes its models from a seed, and uses no network.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from resnet import BLOCKS, INPUT, resnet, to_onnx

REQUIRED_SPEEDUP = 1.3


def qcc(options: argparse.Namespace, *arguments: object) -> str:
    # PyTorch's wheels bring NVRTC, for a machine without the toolkit.
    wheels = {str(path.parent) for folder in sys.path for path in Path(folder).glob("nvidia/*/lib/libnvrtc.so*")}
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *sorted(wheels)])
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}
    command = [options.qcc, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def save_images(path: Path, count: int, size: int) -> Path:
    images = np.random.default_rng(count).normal(size=(count, 3, size, size)).astype(np.float32)
    np.savez(path, allow_pickle=False, **{INPUT: images})
    return path


def quantized_resnet(options: argparse.Namespace, folder: Path, depth: int) -> Path:
    source, model = folder / f"resnet{depth}.onnx", folder / f"resnet{depth}.qir"
    source.write_bytes(to_onnx(resnet(depth), "batch", options.size))
    samples = save_images(folder / "calibration.npz", 8, options.size)
    qcc(options, "quantize", source, "--calib", samples, "--target", "cuda", "--require-integer", "-o", model)
    return model


def same_bits(options: argparse.Namespace, model: Path, images: Path) -> bool:
    outputs = []
    for backend in ("cpu", options.backend):
        path = model.with_name(f"{backend}.npz")
        qcc(options, "run", model, "--backend", backend, "--input", images, "-o", path)
        with np.load(path) as arrays:
            outputs.append(arrays[arrays.files[0]])
    return len(np.unique(outputs[0])) > 1 and outputs[0].tobytes() == outputs[1].tobytes()


def qcc_ms(options: argparse.Namespace, model: Path, images: Path) -> tuple[float, float]:
    """The quickest replay of the graph alone, and the quickest run from host arrays to host arrays."""
    bench = ["bench", model, "--backend", options.backend, "--input", images, "--seconds", options.seconds, "--json"]
    trace = model.with_name("trace.json")
    qcc(options, *bench, "--trace", trace)
    marks = [event["ts"] for event in json.loads(trace.read_text()) if event.get("name") == "cuda_replay"]
    replay = min(end - start for start, end in zip(marks[::2], marks[1::2], strict=True)) / 1e3
    return replay, json.loads(qcc(options, *bench))["min_ms"]


def is_fast_enough(options: argparse.Namespace, depth: int, batch: int, model: Path, images: Path) -> bool:
    import peers

    replay, whole = qcc_ms(options, model, images)
    print(f"  qcc int8       {replay:7.3f} ms ({whole:.3f} ms from host to host)", flush=True)
    job = (resnet(depth), batch, options.size, options.seconds)
    pytorch = peers.pytorch_fp16_ms(*job)
    print(f"  PyTorch fp16   {pytorch:7.3f} ms (qcc has {pytorch / replay:.2f} times its speed)", flush=True)
    if importlib.util.find_spec("tensorrt"):
        tensorrt = peers.tensorrt_int8_ms(*job)
        print(f"  TensorRT int8  {tensorrt:7.3f} ms (qcc has {tensorrt / replay:.2f} times its speed)", flush=True)
    else:
        print("  TensorRT is not installed")
    return depth != 50 or pytorch / replay >= REQUIRED_SPEEDUP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qcc", help="the qcc binary")
    parser.add_argument("--backend", default="cuda", help="cuda-emulated, with --bits-only, needs no GPU")
    parser.add_argument("--bits-only", action="store_true", help="take no timings")
    parser.add_argument("--depths", type=int, nargs="+", choices=list(BLOCKS), default=list(BLOCKS))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--size", type=int, default=224, help="the height and width of the images")
    parser.add_argument("--seconds", type=float, default=2, help="how long each timing takes")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = {depth: quantized_resnet(options, folder, depth) for depth in options.depths}
        images = {batch: save_images(folder / f"{batch}.npz", batch, options.size) for batch in options.batches}
        cases = [(depth, batch) for depth in models for batch in images]
        failures = []
        for depth, batch in cases:
            is_same = same_bits(options, models[depth], images[batch])
            print(f"ResNet-{depth}, batch {batch}: {'the same' if is_same else 'OTHER'} bits", flush=True)
            if not is_same:
                failures.append(f"ResNet-{depth} at batch {batch} differs from `cpu`")
        for depth, batch in [] if options.bits_only else cases:
            print(f"ResNet-{depth}, batch {batch}:", flush=True)
            if not is_fast_enough(options, depth, batch, models[depth], images[batch]):
                failures.append(f"ResNet-{depth} at batch {batch} is under {REQUIRED_SPEEDUP} times PyTorch's speed")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
