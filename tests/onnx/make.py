"""Builders of small ONNX models.

case = make_single_node_model("Conv", image, make_constant(weights), strides=[2, 2])
case = make_model([make_node("Relu", "x", "y")], {"x": image}, ["y"])
"""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 21


class Constant(NamedTuple):
    """An operand that is stored as an initializer."""

    value: np.ndarray


class DynamicInput(NamedTuple):
    """An input whose declared `shape` has a name or `None` for each dynamic dimension."""

    value: np.ndarray
    shape: tuple | None


class Case(NamedTuple):
    """A model's bytes, and its inputs by name."""

    content: bytes
    feed: dict


def make_constant(value, dtype=None):
    return Constant(np.asarray(value, dtype))


def make_dynamic(value, *shape):
    """Without a `shape`, every dimension is dynamic."""
    return DynamicInput(value, shape or (None,) * value.ndim)


def _split_names(names):
    return ["" if name == "_" else name for name in names.split()]


def make_node(op, inputs, outputs, name=None, **attributes):
    """`op` may be `domain::type`. Names are separated by spaces, and `_` is an omitted name."""
    domain, _, op = op.rpartition("::")
    attributes = {
        key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for key, value in attributes.items()
    }
    return helper.make_node(
        op, _split_names(inputs), _split_names(outputs), name, domain=domain or None, **attributes
    )


def make_graph(nodes, operands, outputs):
    """`operands` maps names to arrays, `DynamicInput`s or `Constant`s. Outputs may be names."""
    inputs = []
    initializers = []
    for name, operand in operands.items():
        if isinstance(operand, Constant):
            initializers.append(numpy_helper.from_array(operand.value, name))
        elif isinstance(operand, DynamicInput):
            inputs.append(make_value_info(name, operand.value.dtype, operand.shape))
        else:
            inputs.append(make_value_info(name, operand.dtype, np.shape(operand)))
    outputs = [onnx.ValueInfoProto(name=x) if isinstance(x, str) else x for x in outputs]
    return helper.make_graph(nodes, "graph", inputs, outputs, initializers)


def make_value_info(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def make_proto(nodes, operands, outputs, opset=OPSET, functions=()):
    domains = {x.domain for x in (*nodes, *functions)} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(x, 1) for x in sorted(domains))]
    body = make_graph(nodes, operands, outputs)
    return helper.make_model(body, opset_imports=opsets, functions=functions, ir_version=10)


def make_model(nodes, operands, outputs, **options):
    feed = {
        name: operand.value if isinstance(operand, DynamicInput) else operand
        for name, operand in operands.items()
        if not isinstance(operand, Constant)
    }
    return Case(make_proto(nodes, operands, outputs, **options).SerializeToString(), feed)


def make_single_node_model(op, *operands, outputs=1, opset=OPSET, **attributes):
    """Return a model of one node with `outputs` outputs. An operand that is `None` is omitted."""
    names = ["_" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
    results = [f"y{index}" for index in range(outputs)]
    named_operands = {
        name: operand for name, operand in zip(names, operands, strict=True) if name != "_"
    }
    node = make_node(op, " ".join(names), " ".join(results), **attributes)
    return make_model([node], named_operands, results, opset=opset)


def make_random_array(*shape, dtype=np.float32, seed=0):
    """Return normally distributed floats, or integers that are uniform over the type's range."""
    generator = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iu":
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    return generator.standard_normal(shape).astype(dtype)
