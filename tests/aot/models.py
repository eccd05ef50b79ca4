"""Small models that need the different parts of a `.ulna` file."""

import numpy as np

from tests.onnx import make
from tests.onnx.make import make_constant, make_dynamic, make_node, make_random_array


def make_if(condition, output, then_node, else_node):
    branches = {
        name: make.make_graph([node], {}, [node.output[0]])
        for name, node in (("then_branch", then_node), ("else_branch", else_node))
    }
    return make_node("If", condition, output, **branches)


def make_mixed_model():
    """Return a model with dynamic dimensions, both kinds of branch, int8 and a `reference` op."""
    nodes = [
        make_node("Conv", "image filters", "convolved", pads=[1] * 4),
        make_node("Relu", "convolved", "positive"),
        make_node("Resize", "positive _ scales", "resized", mode="linear"),
        make_node("ReduceMean", "resized axes", "pooled", keepdims=0),
        make_node("ReduceSum", "image", "sum", keepdims=0),
        make_node("Greater", "sum zero", "is_bright"),
        make_if(
            "is_bright", "signed", make_node("Abs", "pooled", "a"), make_node("Neg", "pooled", "b")
        ),
        make_node("Equal", "rate high_rate", "is_high"),
        make_if(
            "is_high", "scores", make_node("Exp", "signed", "c"), make_node("Neg", "signed", "d")
        ),
        make_node("TopK", "scores k", "top_scores top_indices"),
        make_node("MatMulInteger", "codes table", "products"),
    ]
    feed = make_mixed_feed()
    operands = {
        "image": make_dynamic(feed["image"], "batch", 2, "height", "width"),
        "rate": feed["rate"],
        "codes": feed["codes"],
        "filters": make_constant(make_random_array(4, 2, 3, 3) / np.float32(4)),
        "scales": make_constant([1, 1, 2, 2], np.float32),
        "axes": make_constant([2, 3]),
        "zero": make_constant(0, np.float32),
        "high_rate": make_constant(16000),
        "k": make_constant([2]),
        "table": make_constant(make_random_array(8, 4, dtype=np.int8)),
    }
    return make.make_model(nodes, operands, ["top_scores", "top_indices", "products"]).content


def make_mixed_feed(size=6, rate=8000, offset=1):
    return {
        "image": make_random_array(1, 2, size, size + 1) + np.float32(offset),
        "rate": np.array(rate),
        "codes": make_random_array(2, 8, dtype=np.uint8),
    }


def list_mixed_feeds():
    """Return feeds that take every branch of the mixed model, one of them on several threads."""
    return [make_mixed_feed(5, 16000, 1), make_mixed_feed(200, 8000, -1)]


def make_dense_model(size, seed=0):
    """Return a model whose weights are `size` x `size` floats."""
    operands = {
        "x": make_dynamic(make_random_array(2, size), "batch", size),
        "weights": make_constant(make_random_array(size, size, seed=seed)),
    }
    return make.make_model([make_node("MatMul", "x weights", "y")], operands, ["y"])
