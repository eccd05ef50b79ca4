"""Epilogue fusion."""

from functools import reduce

from tests.plan.helpers import make_input
from ulna.backends.common.fusion import MAX_EPILOGUE_NODES, fuse_epilogues
from ulna.ir.graph import Graph
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add
from ulna.ops.movement import Transpose
from ulna.ops.reduction import Softmax


def list_groups(inputs, outputs, max_tensor_operands=None):
    def accepts_epilogue(node):
        return isinstance(node.op, Softmax)

    groups = fuse_epilogues(Graph(inputs, outputs), accepts_epilogue, max_tensor_operands)
    return [group.nodes for group in groups]


def test_diamond_of_elementwise_nodes_joins_its_anchor():
    x = make_input(4, 8)
    anchor = Softmax(1)(x)
    activation = RELU(anchor)
    result = Add()(activation, anchor)
    assert list_groups([x], [result]) == [(anchor, activation, result)]


def test_graph_output_ends_a_group():
    x = make_input(4, 8)
    anchor = Softmax(1)(x)
    result = RELU(anchor)
    assert list_groups([x], [anchor, result]) == [(anchor,), (result,)]


def test_node_that_accepts_no_epilogue_stays_alone():
    x = make_input(4, 8)
    view = Transpose((1, 0))(x)
    result = RELU(view)
    assert list_groups([x], [result]) == [(view,), (result,)]


def test_broadcast_operand_is_not_fused():
    x = make_input(4, 8)
    row = make_input(1, 8, name="row")
    activation = RELU(row)
    result = Add()(x, activation)
    assert list_groups([x, row], [result]) == [(activation,), (result,)]


def test_epilogue_length_is_limited():
    x = make_input(4, 8)
    result = reduce(lambda node, _: RELU(node), range(MAX_EPILOGUE_NODES + 1), x)
    assert list(map(len, list_groups([x], [result]))) == [1, MAX_EPILOGUE_NODES]


def test_tensor_operand_count_is_limited():
    inputs = [make_input(4, 8, name=f"x{index}") for index in range(4)]
    groups = list_groups(inputs, [reduce(Add(), inputs)], max_tensor_operands=3)
    assert list(map(len, groups)) == [1, 2]
