"""The text form of a graph."""

import numpy as np

from ulna.ir.graph import Graph, assign_source_location
from ulna.ir.nodes import Constant, Input, SourceLocation
from ulna.ir.printer import format_graph
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.activation import RELU6
from ulna.ops.elementwise import Add, Mul


def test_text_has_types_attributes_constants_and_source_locations():
    x = Input("x", TensorType((2, 8), FLOAT32))
    clipped = RELU6(x)
    assign_source_location([clipped], [x], SourceLocation(0, "Clip", "relu6", "y"))
    output = Add()(Mul()(clipped, Constant(2, FLOAT32)), Constant(np.ones(8, FLOAT32)))

    assert format_graph(Graph([x], [output])).splitlines() == [
        "graph('x': float32[2, 8]):",
        "  %0: float32[2, 8] = Clip(low=0, high=6)('x')  # Clip 'relu6'",
        "  %1: float32[2, 8] = Mul()(%0, constant float32[] 2.0)",
        "  %2: float32[2, 8] = Add()(%1, constant float32[8])",
        "  return %2",
    ]
