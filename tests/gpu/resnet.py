"""ResNets with seeded weights, and their ONNX files. Needs only NumPy, so that a bare machine can make them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}
CLASSES = 1000
INPUT = "image"
ONNX_FLOAT, ONNX_INT8 = 1, 3
ONNX_INT, ONNX_INTS = 2, 7


@dataclass
class Layer:
    """An ONNX operator whose one result is named after it."""

    operator: str
    name: str
    inputs: list[str]
    attributes: dict[str, int | list[int]] = field(default_factory=dict)
    parameters: list[Floats] = field(default_factory=list)


def resnet(depth: int) -> list[Layer]:
    """The layers in order, with batch norm already folded."""
    rng = np.random.default_rng(depth)
    layers: list[Layer] = []

    def add(operator: str, inputs: list[str], **attributes: int | list[int]) -> str:
        layers.append(Layer(operator, f"{operator.lower()}{len(layers)}", inputs, attributes))
        return layers[-1].name

    def give_weights(shape: tuple[int, ...], gain: float) -> None:
        weights = rng.normal(0, gain * np.sqrt(2 / np.prod(shape[1:])), shape)
        layers[-1].parameters = [weights.astype(np.float32), rng.normal(0, 0.1, shape[0]).astype(np.float32)]

    def conv(x: str, channels_in: int, channels: int, size: int, stride: int, gain: float = 1) -> str:
        name = add("Conv", [x], kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        give_weights((channels, channels_in, size, size), gain)
        return name

    def relu(x: str) -> str:
        return add("Relu", [x])

    x = add("MaxPool", [relu(conv(INPUT, 3, 64, 7, 2))], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, count in enumerate(BLOCKS[depth]):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage > 0 and block == 0 else 1
            out = width if depth == 18 else 4 * width
            shortcut = x if stride == 1 and channels == out else conv(x, channels, out, 1, stride, gain=0.7)
            if depth == 18:
                branch = conv(relu(conv(x, channels, width, 3, stride)), width, out, 3, 1, gain=0.3)
            else:
                narrow = relu(conv(relu(conv(x, channels, width, 1, 1)), width, width, 3, stride))
                branch = conv(narrow, width, out, 1, 1, gain=0.3)
            x, channels = relu(add("Add", [branch, shortcut])), out
    add("Gemm", [add("Flatten", [add("GlobalAveragePool", [x])])], transB=1)
    give_weights((CLASSES, channels), 1)
    return layers


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """A Protocol Buffers message from field numbers and values."""
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [varint(number << 3), varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [varint(number << 3 | 2), varint(len(data)), data]
    return b"".join(parts)


def float_port(name: str, shape: list[int | str]) -> bytes:
    dims = message(*((1, message((1 if isinstance(size, int) else 2, size))) for size in shape))
    return message((1, name), (2, message((1, message((1, ONNX_FLOAT), (2, dims))))))


def to_onnx(layers: list[Layer], batch: int | str, size: int, symmetric_int8: bool = False) -> bytes:
    """The float model. With `symmetric_int8`, the pairs that TensorRT wants are added, with scales fit only to time."""
    graph: list[tuple[int, bytes]] = []

    def constant(name: str, array: Floats | NDArray[np.int8]) -> str:
        kind = ONNX_INT8 if array.dtype == np.int8 else ONNX_FLOAT
        graph.append((5, message(*((1, n) for n in array.shape), (2, kind), (8, name), (9, array.tobytes()))))
        return name

    def node(operator: str, name: str, inputs: list[str], attributes: dict[str, int | list[int]]) -> str:
        settings = [
            message((1, key), (3, value), (20, ONNX_INT))
            if isinstance(value, int)
            else message((1, key), *((8, item) for item in value), (20, ONNX_INTS))
            for key, value in attributes.items()
        ]
        fields = [*((1, x) for x in inputs), (2, name), (3, name), (4, operator)]
        graph.append((1, message(*fields, *((5, setting) for setting in settings))))
        return name

    paired: set[str] = set()

    def pair(x: str, scale: Floats) -> str:
        if x not in paired:
            paired.add(x)
            grid = [constant(f"{x}.scale", scale), constant(f"{x}.zero", np.zeros(scale.shape, np.int8))]
            axis: dict[str, int | list[int]] = {"axis": 0} if scale.ndim else {}
            node("DequantizeLinear", f"{x}.dq", [node("QuantizeLinear", f"{x}.q", [x, *grid], axis), *grid], axis)
        return f"{x}.dq"

    for layer in layers:
        inputs = layer.inputs + [constant(f"{layer.name}.{i}", array) for i, array in enumerate(layer.parameters)]
        if symmetric_int8:
            # An add's first operand stays as it is, so that TensorRT fuses the add into that conv.
            for index in {"Conv": [0], "Gemm": [0], "Add": [1], "GlobalAveragePool": [0]}.get(layer.operator, []):
                inputs[index] = pair(inputs[index], np.array(0.05, np.float32))
            if layer.parameters:
                weights = layer.parameters[0]
                inputs[1] = pair(inputs[1], np.abs(weights).reshape(len(weights), -1).max(axis=1) / np.float32(127))
        node(layer.operator, layer.name, inputs, layer.attributes)
    ports = [(11, float_port(INPUT, [batch, 3, size, size])), (12, float_port(layers[-1].name, [batch, CLASSES]))]
    return message((1, 8), (7, message(*graph, (2, "resnet"), *ports)), (8, message((2, 17))))
