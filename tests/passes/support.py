"""Helpers that build small graphs and run the pass pipeline on them."""

from typing import NamedTuple

import numpy as np

from tests import harness
from ulna.ir.graph import Graph, assign_source_location
from ulna.ir.nodes import Constant, Input, SourceLocation
from ulna.ir.types import TensorType
from ulna.ops.linear import Conv
from ulna.ops.window import Window
from ulna.passes import optimize

IMAGE = harness.make_integer_sampler()(1, 5, 6, 4) / 4
PADDED_3X3 = Window.create((3, 3), pads=[(1, 1), (1, 1)])
POINTWISE = Window.create((1, 1))


class OptimizationResult(NamedTuple):
    op_labels: str
    """The labels of the remaining ops, separated by spaces."""
    failure_reasons: list[str]


def optimize_and_compare(build_graph, image=IMAGE):
    """Optimize `build_graph(image)`, and assert that its values equal the unoptimized ones."""
    x = Input("x", TensorType(image.shape, image.dtype))
    source = harness.FunctionSource(build_graph, [image])
    outputs = source.read([x], ())
    assign_source_location(outputs, [x], SourceLocation(0, "Layer", "layer", "y"))
    missed_rewrites = []
    graph = optimize(Graph([x], outputs), missed_rewrites)

    actual = harness.make_engine(source).run(image)
    harness.assert_same(actual, harness.run_unoptimized(build_graph, [image]), 1e-6)
    return OptimizationResult(
        op_labels=" ".join(node.op.label for node in graph.nodes),
        failure_reasons=[missed.reason for missed in missed_rewrites],
    )


def make_float(value):
    return Constant(value, np.float32)


def build_conv(x, window=POINTWISE, filter_count=4):
    draw_array = harness.make_integer_sampler(1)
    weights = make_float(draw_array(filter_count, *window.kernel, x.shape[-1]))
    return Conv(window)(x, weights, make_float(draw_array(filter_count)))
