"""One ONNX layer of each family, at a small size and a large one."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    """An operand is the shape of an input, or the value of a constant."""

    op: str
    operands: list[Shape | np.ndarray | None]
    attributes: dict[str, object] = field(default_factory=dict)

    def make_model(self) -> ModelProto:
        """Return a model that has this layer as its only node."""
        input_names = []
        graph_inputs = []
        initializers = []
        for index, operand in enumerate(self.operands):
            name = "" if operand is None else f"x{index}"
            input_names.append(name)
            if isinstance(operand, tuple):
                graph_inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, operand))
            elif operand is not None:
                initializers.append(numpy_helper.from_array(operand, name))
        node = helper.make_node(self.op, input_names, ["y"], **self.attributes)
        output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
        graph = helper.make_graph([node], self.op, graph_inputs, [output], initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def make_weights(*shape: int) -> np.ndarray:
    """Return random weights that preserve the variance of a layer's input."""
    std = np.prod(shape[1:]) ** -0.5
    return np.random.default_rng(0).normal(0, std, shape).astype(np.float32)


def generate_layers() -> Iterator[tuple[str, Layer]]:
    for size, channels, side, tokens, width in (
        ("small", 16, 14, 8, 64),
        ("large", 64, 160, 512, 768),
    ):
        layers = _make_image_layers(channels, side) | _make_sequence_layers(tokens, width)
        yield from ((f"{name}, {size}", layer) for name, layer in layers.items())


def _make_image_layers(channels: int, side: int) -> dict[str, Layer]:
    image = 1, channels, side, side
    pool_attributes = {"kernel_shape": [3, 3], "strides": [2, 2]}

    def make_conv(size: int, depth: int = channels, dilation: int = 1, stride: int = 1) -> Layer:
        attributes = {"pads": [size // 2 * dilation] * 4, "group": channels // depth}
        attributes |= {"dilations": [dilation] * 2, "strides": [stride] * 2}
        return Layer("Conv", [image, make_weights(channels, depth, size, size)], attributes)

    resize_operands = [image, None, np.array([1, 1, 2, 2], np.float32)]
    transposed_operands = [image, make_weights(channels, channels, 2, 2)]
    return {
        "conv 1x1": make_conv(1),
        "conv 3x3": make_conv(3),
        "conv 3x3, stride 2": make_conv(3, stride=2),
        "conv 3x3, dilation 2": make_conv(3, dilation=2),
        "conv 3x3, 4 groups": make_conv(3, depth=channels // 4),
        "conv 7x7": make_conv(7),
        "conv 3x3, 3 channels": Layer(
            "Conv", [(1, 3, 4 * side, 4 * side), make_weights(3, 3, 3, 3)]
        ),
        "depthwise 3x3": make_conv(3, depth=1),
        "depthwise 7x7": make_conv(7, depth=1),
        "transposed conv": Layer("ConvTranspose", transposed_operands, {"strides": [2, 2]}),
        "max pool": Layer("MaxPool", [image], pool_attributes),
        "average pool": Layer("AveragePool", [image], pool_attributes),
        "global pool": Layer("GlobalAveragePool", [image]),
        "resize, nearest": Layer("Resize", resize_operands, {"mode": "nearest"}),
        "resize, linear": Layer("Resize", resize_operands, {"mode": "linear"}),
        "instance norm": Layer("InstanceNormalization", [image, *make_weights(2, channels)]),
        "add": Layer("Add", [image, image]),
        "multiply by channel": Layer("Mul", [image, (1, channels, 1, 1)]),
        "sigmoid": Layer("Sigmoid", [image]),
        "transpose": Layer("Transpose", [image], {"perm": [0, 2, 3, 1]}),
        "concatenate": Layer("Concat", [image, image], {"axis": 1}),
        "pad": Layer("Pad", [image, np.array([0, 0, 1, 1] * 2)]),
        "depth to space": Layer("DepthToSpace", [image], {"blocksize": 2}),
    }


def _make_sequence_layers(tokens: int, width: int) -> dict[str, Layer]:
    rows = tokens, width
    gates = [make_weights(1, width, width), make_weights(1, width, width // 4)]
    return {
        "dense, one row": Layer(
            "Gemm", [(1, width), make_weights(4 * width, width)], {"transB": 1}
        ),
        "dense": Layer("Gemm", [rows, make_weights(4 * width, width)], {"transB": 1}),
        "batched matmul": Layer("MatMul", [(8, tokens, 64), (8, 64, tokens)]),
        "conv 1-D": Layer("Conv", [(1, width, tokens), make_weights(width, width, 3)]),
        "LSTM": Layer("LSTM", [(tokens, 1, width), *gates], {"hidden_size": width // 4}),
        "softmax": Layer("Softmax", [rows]),
        "layer norm": Layer("LayerNormalization", [rows, *make_weights(2, width)]),
        "GELU": Layer("Gelu", [rows]),
        "reduce sum, axis 0": Layer("ReduceSum", [rows, np.array([0])]),
        "reduce max, axis 1": Layer("ReduceMax", [rows, np.array([1])]),
        "gather": Layer("Gather", [rows, np.arange(tokens)[::-1].copy()]),
    }
