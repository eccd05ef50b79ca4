"""The forms of attention that exporters write. The reference backend runs them unfused."""

import random

import numpy as np
import pytest

from tests import harness
from tests.passes.support import make_float
from ulna.ir.dims import make_symbol
from ulna.ir.graph import Graph
from ulna.ir.guards import record_guards
from ulna.ir.nodes import Constant, Input
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops import build, decompositions
from ulna.ops.elementwise import Add, And, Compare, Div, Function, Mul, Sub, Where
from ulna.ops.linear import MatMul
from ulna.ops.movement import Broadcast, Slice
from ulna.ops.reduction import Softmax
from ulna.passes import optimize

LOWEST = np.finfo(np.float32).min
HEAD_COUNT = 4
HEAD_SIZE = 6
TOKENS = np.random.default_rng(0).standard_normal((2, 19, 3 * HEAD_COUNT * HEAD_SIZE), np.float32)


def project_heads(x):
    """Return a query, a key and a value of shape `[batch, head, length, head_size]`."""
    heads = build.reshape(x, *x.shape[:2], 3 * HEAD_COUNT, HEAD_SIZE)
    return [build.transpose(part, 0, 2, 1, 3) for part in build.split(heads, 2, [HEAD_COUNT] * 3)]


def swap_last_axes(x):
    return build.move_axis(x, -1, -2)


def build_attention(query, key, value, modify_scores=lambda scores: scores):
    scores = modify_scores(MatMul()(query, swap_last_axes(key)))
    return MatMul()(Softmax(scores.rank - 1)(scores), value)


def build_padding(x):
    """Return a mask of shape `[batch, 1, 1, length]` that excludes some first keys."""
    return Compare(">")(build.reshape(Slice(2, 0, 1)(x), -1, 1, 1, x.shape[1]), make_float(0.5))


def build_distances(x):
    """Return the query's index minus the key's."""
    indices = decompositions.make_range(Constant(0), Constant(1), x.shape[1])
    return Sub()(build.reshape(indices, 1, 1, -1, 1), build.reshape(indices, 1, 1, 1, -1))


def build_causal(x):
    return Compare(">=")(build_distances(x), Constant(0))


def add_mask(condition, fill):
    return lambda scores: Add()(scores, Where()(condition, make_float(0), make_float(fill)))


def build_pytorch_sdpa(x):
    query, key, value = project_heads(x)
    batch, _, length, _ = query.shape
    query, key = (Mul()(operand, make_float(0.6)) for operand in (query, swap_last_axes(key)))
    mask = Broadcast((batch, 1, length, length))(And()(build_causal(x), build_padding(x)))
    weights = Softmax(3)(add_mask(mask, -np.inf)(MatMul()(query, key)))
    return MatMul()(Where()(Function("isnan")(weights), make_float(0), weights), value)


def build_finite_causal_and_padding(x):
    mask = And()(build_causal(x), build_padding(x))
    return build_attention(*project_heads(x), add_mask(mask, LOWEST))


def build_sliding_window(x):
    mask = And()(build_causal(x), Compare("<")(build_distances(x), Constant(5)))
    return build_attention(*project_heads(x), add_mask(mask, -np.inf))


def build_replacing_then_adding(x):
    def modify_scores(scores):
        masked = Where()(build_causal(x), Div()(scores, make_float(2)), make_float(LOWEST))
        return add_mask(build_padding(x), -10000)(masked)

    return build_attention(*project_heads(x), modify_scores)


def build_triangle_of_ones(x):
    ones = Broadcast((x.shape[1], x.shape[1]))(make_float(1))
    is_masked = Compare("==")(Where()(build_causal(x), ones, make_float(0)), make_float(0))
    mask = Where()(is_masked, make_float(-np.inf), make_float(0))
    return build_attention(*project_heads(x), lambda scores: Add()(mask, scores))


def build_masked_position_bias(x):
    slopes = make_float(np.linspace(0, 0.1, HEAD_COUNT).reshape(-1, 1, 1))
    bias = Mul()(build.cast(build_distances(x), FLOAT32), slopes)
    masked_bias = Where()(build_padding(x), bias, make_float(LOWEST))
    return build_attention(*project_heads(x), lambda scores: Add()(scores, masked_bias))


def build_padding_over_causal_bias(x):
    causal_bias = Where()(build_causal(x), make_float(0), make_float(LOWEST))
    bias = Where()(build_padding(x), causal_bias, make_float(LOWEST))
    return build_attention(*project_heads(x), lambda scores: Add()(scores, bias))


def build_masked_fill(x):
    return build_attention(
        *project_heads(x), lambda s: Where()(build_padding(x), make_float(-1), s)
    )


def build_softcap(x):
    def modify_scores(scores):
        return Mul()(make_float(3), Function("tanh")(Div()(scores, make_float(3))))

    return build_attention(*project_heads(x), modify_scores)


def build_merged_batch_and_heads(x):
    heads = project_heads(x)
    batch, _, length, _ = heads[0].shape

    def modify_scores(scores):
        split_scores = build.reshape(scores, batch, HEAD_COUNT, length, length)
        return build.reshape(add_mask(build_padding(x), LOWEST)(split_scores), *scores.shape)

    return build_attention(
        *(build.reshape(part, -1, length, HEAD_SIZE) for part in heads), modify_scores
    )


def build_repeated_key_heads(x):
    query, *others = project_heads(x)
    batch, _, length, _ = query.shape
    repeat = Broadcast((batch, 2, 2, length, HEAD_SIZE))
    repeated = [repeat(build.unsqueeze(Slice(1, 0, 2)(part), [2])) for part in others]
    return build_attention(query, *(build.reshape(part, *query.shape) for part in repeated))


def build_group_axis(x):
    query, *others = project_heads(x)
    grouped_query = build.reshape(query, query.shape[0], 2, 2, *query.shape[2:])
    return build_attention(
        grouped_query, *(build.unsqueeze(Slice(1, 0, 2)(part), [2]) for part in others)
    )


def build_one_key_head(x):
    query, key, value = project_heads(x)
    return build_attention(query, Slice(1, 0, 1)(key), value)


def build_transposed_products(x):
    query, key, value = project_heads(x)
    weights = Softmax(3)(swap_last_axes(MatMul()(key, swap_last_axes(query))))
    return MatMul()(swap_last_axes(value), swap_last_axes(weights))


def build_single_head(x):
    return build_attention(*build.split(x, 2, [30, 30, 12]))


@pytest.mark.parametrize("dynamic_axes", [(), ((0, 1),)], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "build_graph",
    [
        build_pytorch_sdpa,
        build_finite_causal_and_padding,
        build_sliding_window,
        build_replacing_then_adding,
        build_triangle_of_ones,
        build_masked_position_bias,
        build_padding_over_causal_bias,
        build_masked_fill,
        build_softcap,
        build_merged_batch_and_heads,
        build_repeated_key_heads,
        build_group_axis,
        build_one_key_head,
        build_transposed_products,
        build_single_head,
    ],
)
def test_attention_is_fused(build_graph, dynamic_axes):
    steps = harness.compare_with_reference(
        build_graph, [TOKENS], dynamic_axes=dynamic_axes, tolerance=2e-5
    )
    kernels = [step.kernel for step in steps]
    assert kernels.count("attention") == 1
    assert "copy" not in kernels[: kernels.index("attention")]


@pytest.mark.parametrize(
    "build_graph",
    [
        build_pytorch_sdpa,
        build_sliding_window,
        build_finite_causal_and_padding,
        build_triangle_of_ones,
        lambda x: build_attention(*project_heads(x), add_mask(build_causal(x), LOWEST)),
    ],
)
def test_no_tensor_is_quadratic_in_the_length(build_graph):
    length = make_symbol("length", 100)
    x = Input("x", TensorType((2, length, TOKENS.shape[2]), FLOAT32))
    with record_guards({"length": 100}):
        graph = optimize(Graph([x], [build_graph(x)]), has_kernel=lambda _: True)
    assert max(node.shape.count(length) for node in graph.nodes) == 1


def draw_condition(generator, x):
    match generator.randrange(5):
        case 0:
            return build_causal(x)
        case 1:
            return build_padding(x)
        case 2:
            compare = Compare(generator.choice(["<", "<=", ">", ">="]))
            return compare(build_distances(x), Constant(generator.randint(-3, 3)))
        case 3:
            return And()(build_causal(x), build_padding(x))
    return And()(draw_condition(generator, x), draw_condition(generator, x))


@pytest.mark.parametrize("seed", range(12))
def test_random_masks_match_the_unfused_graph(seed):
    def build_graph(x):
        generator = random.Random(seed)

        def apply_masks(scores):
            for _ in range(generator.choice([1, 1, 2])):
                is_additive = generator.random() < 0.6
                fill = make_float(generator.choice([-np.inf, LOWEST, -20]))
                choices = [make_float(0) if is_additive else scores, fill]
                generator.shuffle(choices)
                selected = Where()(draw_condition(generator, x), *choices)
                scores = Add()(scores, selected) if is_additive else selected
            return scores

        return build_attention(*project_heads(x), apply_masks)

    dynamic_axes = ((0, 1),) if seed % 2 else ()
    harness.compare_with_reference(build_graph, [TOKENS], dynamic_axes=dynamic_axes, tolerance=2e-5)


def test_weights_that_are_an_output_prevent_fusion():
    def build_graph(x):
        output = build_attention(*project_heads(x))
        return output, output.inputs[0]

    steps = harness.compare_with_reference(build_graph, [TOKENS], tolerance=2e-5)
    assert "attention" not in [step.kernel for step in steps]
