"""Quantizes a float ONNX model with each peer, as its manual advises."""

import logging
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from runtimes import Feed


@dataclass(frozen=True)
class Peer:
    runtime: str
    variant: str
    model: Path

    @property
    def label(self) -> str:
        return f"{self.runtime} {self.variant}"


class Reader:
    """Hands samples to ONNX Runtime's calibrator."""

    def __init__(self, samples: list[Feed]) -> None:
        self.samples = iter(samples)

    def get_next(self) -> Feed | None:
        return next(self.samples, None)


def with_onnx_runtime(source: Path, samples: list[Feed], transformer: bool, folder: Path) -> list[Peer]:
    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    model, prepared = onnx.load(source), folder / "prepared.onnx"
    # Per-channel scales came with opset 13, and need weights that are not also inputs.
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
        model.ir_version = max(model.ir_version, 7)
        constants = {constant.name for constant in model.graph.initializer}
        inputs = [port for port in model.graph.input if port.name not in constants]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
    onnx.save(model, prepared)
    quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)

    variants = ["int8", "dynamic" if transformer else "int7"]
    for variant in variants:
        output, options = folder / f"{variant}.onnx", {"per_channel": True, "reduce_range": variant != "int8"}
        if variant == "dynamic":
            quantization.quantize_dynamic(prepared, output, op_types_to_quantize=["MatMul", "Gemm"], **options)
        else:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(prepared, output, Reader(samples), activation_type=unsigned, **options)
    return [Peer("ONNX Runtime", variant, folder / f"{variant}.onnx") for variant in variants]


def with_openvino(source: Path, samples: list[Feed], transformer: bool, folder: Path) -> Peer:
    import nncf
    import openvino as ov

    nncf.set_log_level(logging.ERROR)
    kind = nncf.ModelType.TRANSFORMER if transformer else None
    with redirect_stdout(sys.stderr):
        network = ov.Core().read_model(source)
        network = nncf.quantize(network, nncf.Dataset(samples), subset_size=len(samples), model_type=kind)
    ov.save_model(network, folder / "int8.xml", compress_to_fp16=False)
    return Peer("OpenVINO", "int8", folder / "int8.xml")
