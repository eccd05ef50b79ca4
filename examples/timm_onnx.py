"""Writes two of timm's networks as ONNX files, from their published weights and without PyTorch."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MOBILENET_V2 = "timm/mobilenetv2_100.ra_in1k"
RESNET_50 = "timm/resnet50.a1_in1k"


class GraphBuilder:
    """Collects ONNX nodes. A layer's name is its PyTorch module path, which locates its weights."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = weights | {"zero": np.float32(0), "six": np.float32(6)}
        self.nodes: list[onnx.NodeProto] = []

    def add_node(self, op: str, name: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def add_conv(self, x: str, name: str, norm_name: str, stride: int = 1) -> str:
        """Add the convolution `name`, followed by the batch normalization `norm_name`."""
        filters, depth, size, _ = self.weights[f"{name}.weight"].shape
        attributes = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        x = self.add_node(
            "Conv", name, x, f"{name}.weight", group=filters if depth == 1 else 1, **attributes
        )
        parameter_names = ("weight", "bias", "running_mean", "running_var")
        return self.add_node(
            "BatchNormalization", norm_name, x, *(f"{norm_name}.{key}" for key in parameter_names)
        )

    def add_relu(self, x: str) -> str:
        return self.add_node("Relu", f"{x}.relu", x)

    def add_relu6(self, x: str) -> str:
        return self.add_node("Clip", f"{x}.relu6", x, "zero", "six")

    def add_classifier(self, x: str, name: str) -> None:
        x = self.add_node("Flatten", "features", self.add_node("GlobalAveragePool", "pool", x))
        self.add_node("Gemm", "logits", x, f"{name}.weight", f"{name}.bias", transB=1)

    def make_model(self, shape: tuple[int | str, ...]) -> onnx.ModelProto:
        weight_names = dict.fromkeys(
            name for node in self.nodes for name in node.input if name in self.weights
        )
        graph = helper.make_graph(
            self.nodes,
            "network",
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [shape[0], None])],
            [
                numpy_helper.from_array(np.asarray(self.weights[name]), name)
                for name in weight_names
            ],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def build_mobilenet_v2(builder: GraphBuilder) -> None:
    x = builder.add_relu6(builder.add_conv("image", "conv_stem", "bn1", stride=2))
    x = builder.add_relu6(builder.add_conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
    x = builder.add_conv(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    block_groups = [(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)]
    for group_index, (block_count, first_stride) in enumerate(block_groups, 1):
        for block in range(block_count):
            prefix = f"blocks.{group_index}.{block}"
            stride = 1 if block else first_stride
            y = builder.add_relu6(builder.add_conv(x, f"{prefix}.conv_pw", f"{prefix}.bn1"))
            y = builder.add_relu6(builder.add_conv(y, f"{prefix}.conv_dw", f"{prefix}.bn2", stride))
            y = builder.add_conv(y, f"{prefix}.conv_pwl", f"{prefix}.bn3")
            x = builder.add_node("Add", f"{prefix}.add", x, y) if block else y
    builder.add_classifier(builder.add_relu6(builder.add_conv(x, "conv_head", "bn2")), "classifier")


def build_resnet_50(builder: GraphBuilder) -> None:
    x = builder.add_relu(builder.add_conv("image", "conv1", "bn1", stride=2))
    x = builder.add_node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    block_groups = [(3, 1), (4, 2), (6, 2), (3, 2)]
    for group_index, (block_count, first_stride) in enumerate(block_groups, 1):
        for block in range(block_count):
            prefix = f"layer{group_index}.{block}"
            stride = 1 if block else first_stride
            y = builder.add_relu(builder.add_conv(x, f"{prefix}.conv1", f"{prefix}.bn1"))
            y = builder.add_relu(builder.add_conv(y, f"{prefix}.conv2", f"{prefix}.bn2", stride))
            y = builder.add_conv(y, f"{prefix}.conv3", f"{prefix}.bn3")
            if not block:
                x = builder.add_conv(x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", stride)
            x = builder.add_relu(builder.add_node("Add", f"{prefix}.add", x, y))
    builder.add_classifier(x, "fc")


BUILD_FUNCTIONS = {MOBILENET_V2: build_mobilenet_v2, RESNET_50: build_resnet_50}


def write_model(
    repository: str, path: Path, shape: tuple[int | str, ...] = (1, 3, 224, 224)
) -> Path:
    """Download the weights from Hugging Face. A string in `shape` is a dynamic dimension."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    builder = GraphBuilder(load_file(hf_hub_download(repository, "model.safetensors")))
    BUILD_FUNCTIONS[repository](builder)
    onnx.save(builder.make_model(shape), path)
    return path
