"""Trains the demo network on Fashion-MNIST and writes the three files that `qcc demo` is built with.

Usage: train.py [DATA_FOLDER]
Needs: torch, onnx, numpy, and the images from Debian's `dataset-fashion-mnist` package.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import nn

HERE = Path(__file__).resolve().parent
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
STEPS = 1200
BATCH = 64
CALIBRATION_IMAGES = 128
TEST_IMAGES = 1000


class Layer(nn.Module):
    """A convolution and its batch norm."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.norm(self.conv(x))
        return y


class Network(nn.Module):
    """Takes raw pixels, 0 to 255: the first batch norm does the scaling."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Layer(1, 16, 3)
        self.widen = Layer(16, 32, 3)
        self.depthwise = Layer(32, 32, 3, groups=32)
        self.pointwise = Layer(32, 32, 1)
        self.shrink = Layer(32, 64, 3, stride=2)
        self.classify = nn.Linear(64, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.widen(torch.max_pool2d(self.stem(image).relu(), 2)).relu()
        x = (x + self.pointwise(self.depthwise(x).relu())).relu()
        logits: torch.Tensor = self.classify(self.shrink(x).relu().mean((2, 3)))
        return logits


class OnnxWriter:
    """Writes the nodes one by one, because PyTorch's exporter folds the batch norms that the demo leaves to qcc."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def weight(self, name: str, values: torch.Tensor | None) -> str:
        assert values is not None
        self.weights.append(numpy_helper.from_array(values.detach().contiguous().numpy(), name))
        return name

    def node(self, kind: str, name: str, inputs: list[str], **attributes: int | list[int]) -> str:
        node = helper.make_node(kind, inputs, [name], name)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self.nodes.append(node)
        return name

    def layer(self, name: str, layer: Layer, x: str, relu: bool = True) -> str:
        conv, norm = layer.conv, layer.norm
        size = conv.kernel_size[0]
        operands = [x, self.weight(f"{name}.weight", conv.weight)]
        window = {"kernel_shape": [size] * 2, "strides": list(conv.stride), "pads": [size // 2] * 4}
        x = self.node("Conv", name, operands, group=conv.groups, **window)
        statistics = {"gamma": norm.weight, "beta": norm.bias, "mean": norm.running_mean, "variance": norm.running_var}
        operands = [x, *(self.weight(f"{name}.{key}", value) for key, value in statistics.items())]
        x = self.node("BatchNormalization", f"{name}.norm", operands)
        return self.node("Relu", f"{name}.relu", [x]) if relu else x


def to_onnx(network: Network) -> onnx.ModelProto:
    out = OnnxWriter()
    x = out.layer("stem", network.stem, "image")
    x = out.node("MaxPool", "pool", [x], kernel_shape=[2, 2], strides=[2, 2])
    x = out.layer("widen", network.widen, x)
    branch = out.layer("pointwise", network.pointwise, out.layer("depthwise", network.depthwise, x), relu=False)
    x = out.node("Relu", "residual.relu", [out.node("Add", "residual", [x, branch])])
    x = out.node("GlobalAveragePool", "mean", [out.layer("shrink", network.shrink, x)])
    x = out.node("Flatten", "flatten", [x])
    dense = [out.weight("logits.weight", network.classify.weight), out.weight("logits.bias", network.classify.bias)]
    out.node("Gemm", "logits", [x, *dense], transB=1)
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 1, 28, 28])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(out.nodes, "fashion", [image], [logits], out.weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    return model


def read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, -1, header)

    return read("images-idx3", 16).reshape(-1, 1, 28, 28), read("labels-idx1", 8)


def train(images: NDArray[np.uint8], labels: NDArray[np.uint8]) -> Network:
    network = Network()
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.015, total_steps=STEPS, pct_start=0.2)
    order = np.random.default_rng(0).permutation(STEPS * BATCH) % len(images)
    for batch in order.reshape(STEPS, BATCH):
        logits = network(torch.tensor(images[batch]).float())
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(logits, torch.tensor(labels[batch]).long()))
        optimizer.step()
        schedule.step()
    return network.eval()


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else DEBIAN_FOLDER
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images, labels = read_split(folder, "train")
    network = train(images, labels)
    onnx.save(to_onnx(network), HERE / "fashion.onnx")
    np.savez_compressed(HERE / "calib.npz", image=images[:CALIBRATION_IMAGES], labels=labels[:CALIBRATION_IMAGES])
    images, labels = (array[:TEST_IMAGES] for array in read_split(folder, "t10k"))
    np.savez_compressed(HERE / "test.npz", image=images, labels=labels)
    with torch.no_grad():
        answers = network(torch.tensor(images).float()).argmax(1).numpy()
    print(f"top-1 on {TEST_IMAGES} test images: {np.mean(answers == labels):.1%}")


if __name__ == "__main__":
    main()
