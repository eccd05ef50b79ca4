"""A corrupted model either runs or raises a `UlnaError`."""

import random
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import settings

import ulna
from tests.onnx import make, mutate, oracle
from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_node,
    make_random_array,
    make_single_node_model,
)
from tests.onnx.test_control import make_growing_loop
from ulna.runtime import disk_cache

X = make_random_array(1, 2, 4, 4)
SCALE = make_constant(0.1, np.float32)
ZERO_POINT = make_constant(3, np.uint8)
SEEDS = {
    "image": make.make_model(
        [
            make_node("Conv", "x w", "a", pads=[1] * 4, strides=[1, 1], group=2),
            make_node("MaxPool", "a", "b", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
            make_node("Resize", "b _ scales", "c", mode="linear"),
            make_node("Reshape", "c shape", "d"),
            make_node("Softmax", "d", "y", axis=1),
        ],
        {
            "x": make_dynamic(X, 1, 2, None, None),
            "w": make_constant(make_random_array(2, 1, 3, 3)),
            "scales": make_constant([1, 1, 2, 2], np.float32),
            "shape": make_constant([0, -1]),
        },
        ["y"],
    ),
    "quantized": make.make_model(
        [
            make_node("QuantizeLinear", "x s z", "q"),
            make_node("QLinearMatMul", "q s z w s z s z", "y"),
        ],
        {
            "x": X,
            "s": SCALE,
            "z": ZERO_POINT,
            "w": make_constant(make_random_array(4, 3, dtype=np.uint8)),
        },
        ["y"],
    ),
    "indexing": make.make_model(
        [
            make_node("Slice", "x a b a", "c"),
            make_node("Gather", "c b", "d", axis=2),
            make_node("Det", "x", "e"),
        ],
        {"x": X, "a": make_constant([1]), "b": np.array([2])},
        ["d", "e"],
    ),
    "loop": make_growing_loop(2),
}


@pytest.mark.parametrize("make_mutant", [mutate.mutate_bytes, mutate.mutate_fields])
@pytest.mark.parametrize("name", SEEDS)
def test_mutant_runs_or_raises_ulna_error(name, make_mutant, backend, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 0)  # Entries are encoded, but not written.
    monkeypatch.setattr(ulna.limits, "memory", 1 << 24)
    monkeypatch.setattr(ulna.limits, "loop_trips", 50)
    (content, feed) = SEEDS[name]
    success_count = 0
    mutant_count = settings.default.max_examples * (8 if backend == "reference" else 2)
    for seed in range(mutant_count):
        with suppress(ulna.UlnaError):
            oracle.run_ulna(make.Case(make_mutant(content, random.Random(seed)), feed), backend)
            success_count += 1
    assert 0 < success_count < mutant_count


def make_case_with_weight_fields(**fields):
    model = onnx.ModelProto.FromString(make_single_node_model("Add", X, make_constant(X)).content)
    for name in fields:
        model.graph.initializer[0].ClearField(name)
    model.graph.initializer[0].MergeFrom(onnx.TensorProto(**fields))
    return make.Case(model.SerializeToString(), {"x0": X})


def make_case_from_nodes(*nodes):
    return make.make_model(list(nodes), {"x": X}, ["y"])


INVALID_CASES_BY_MESSAGE = {
    "cycle": make_case_from_nodes(make_node("Add", "x b", "y"), make_node("Neg", "y", "b")),
    "'y' is defined twice": make_case_from_nodes(
        make_node("Abs", "x", "y"), make_node("Neg", "x", "y")
    ),
    "Add at node 0 'sum': nothing defines the tensor 'z'": make_case_from_nodes(
        make_node("Add", "x z", "y", "sum")
    ),
    "'axis' must be INT, but is FLOAT": make_single_node_model("Softmax", X, axis=1.0),
    "no axis 4": make_single_node_model("Softmax", X, axis=4),
    "has 2 inputs, but the limit is 1": make_single_node_model("Relu", X, X),
    "input 0 is int64.*must be one of": make_single_node_model("Sigmoid", np.arange(3)),
    "positive kernel, stride": make_single_node_model(
        "MaxPool", X, kernel_shape=[2, 2], strides=[0, 1]
    ),
    "2 channels but the weights expect 3": make_single_node_model(
        "Conv", X, make_constant(make_random_array(1, 3, 1, 1))
    ),
    "required attribute 'to' is missing": make_single_node_model("Cast", X),
    "pads has 2 values, but must have 4": make_single_node_model(
        "MaxPool", X, kernel_shape=[2, 2], pads=[1, 1]
    ),
    "num_outputs is 3, but the node has 2": make_single_node_model(
        "Split", X, outputs=2, num_outputs=3
    ),
    "tensor 'x1' is damaged": make_case_with_weight_fields(raw_data=b"\0" * 8),
    "negative size": make_case_with_weight_fields(dims=[-1]),
    "limits.memory": make_single_node_model("Expand", X, make_constant([2**40, 1, 1, 1])),
    "limits.rank": make_single_node_model("Reshape", X, make_constant([1] * 20 + [-1])),
}


@pytest.mark.parametrize("message", INVALID_CASES_BY_MESSAGE)
def test_error_names_the_cause(message):
    with pytest.raises((ulna.ModelError, ulna.LimitError), match=message):
        ulna.load(INVALID_CASES_BY_MESSAGE[message].content)
