"""Support vector machines: a kernel matrix, then dense layers."""

from typing import Final, Literal

import numpy as np

from ulna.errors import ModelError
from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.ml import scores
from ulna.formats.onnx.readers.ml.common import (
    apply_dense,
    check_length,
    convert_to_rows,
    read_array,
    read_labels,
    read_matrix,
)
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, INT64, Array
from ulna.ops import build
from ulna.ops.activation import Clip, Sigmoid
from ulna.ops.elementwise import Add, Compare, Function, Max, Mul, Sub, Where
from ulna.ops.indexing import Gather
from ulna.ops.ml.svm import PairwiseCoupling, SquaredDistances
from ulna.ops.movement import Concat
from ulna.ops.reduction import ArgExtreme, Reduce

type KernelType = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

_MIN_PROBABILITY: Final = 1e-7
"""LIBSVM's bound on the probability of a pairwise classifier."""


def _compute_kernel_matrix(context: NodeContext, vector_count: int) -> Node:
    """Return `[rows, vector_count]` values of the kernel function."""
    x = convert_to_rows(context.get_input(0))
    vectors = read_matrix(context, "support_vectors", vector_count)
    kernel_type = context.get_choice("kernel_type", "LINEAR", get_literal_choices(KernelType))
    parameters = context.get_floats("kernel_params") or [0, 0, 0]
    check_length("kernel_params", parameters, 3)
    gamma, coef0, degree = parameters
    if kernel_type == "RBF":
        distances = SquaredDistances()(x, Constant(vectors))
        return Function("exp")(Mul()(distances, build.make_constant_like(x, -gamma)))
    products = apply_dense(x, vectors)
    if kernel_type == "LINEAR":
        return products
    scaled_products = Mul()(products, build.make_constant_like(x, gamma))
    base = Add()(scaled_products, build.make_constant_like(x, coef0))
    if kernel_type == "SIGMOID":
        return Function("tanh")(base)
    if degree in (2, 3):
        square = Mul()(base, base)
        return square if degree == 2 else Mul()(square, base)
    return Function("power")(base, build.make_constant_like(x, degree))


def _compute_linear_scores(context: NodeContext, score_count: int) -> Node:
    """Return the scores of a model without support vectors, whose coefficients are weights."""
    context.ignore_attributes("kernel_type", "kernel_params", "support_vectors", "prob_a", "prob_b")
    rho = read_array(context, "rho")
    check_length("rho", rho, 1, score_count)
    weights = read_matrix(context, "coefficients", score_count)
    return apply_dense(convert_to_rows(context.get_input(0)), weights, rho[0])


def read_svm_regressor(context: NodeContext) -> Node:
    scores.read_post_transform(context)  # ONNX Runtime validates it, but applies none.
    if vector_count := context.get_int("n_supports", 0):
        coefficients = read_array(context, "coefficients")
        rho = read_array(context, "rho")
        check_length("coefficients", coefficients, vector_count)
        check_length("rho", rho, 1)
        kernels = _compute_kernel_matrix(context, vector_count)
        score = apply_dense(kernels, coefficients[np.newaxis], rho)
    else:
        score = _compute_linear_scores(context, 1)
    if not context.get_bool("one_class"):
        return score
    is_inlier = Compare(">")(score, build.make_constant_like(score, 0))
    return Where()(
        is_inlier, build.make_constant_like(score, 1), build.make_constant_like(score, -1)
    )


def read_svm_classifier(context: NodeContext) -> list[Node]:
    labels = read_labels(context, "classlabels_ints")
    transform = scores.read_post_transform(context)
    vector_counts = context.get_ints("vectors_per_class")
    if not any(vector_counts):
        return _read_linear_classifier(context, labels, transform)
    check_length("vectors_per_class", vector_counts, len(labels))
    if len(labels) < 2 or min(vector_counts) < 0:
        raise ModelError(f"vectors_per_class needs 2 or more counts of 0 or more: {vector_counts}")
    decisions = _compute_decisions(context, vector_counts)
    label = scores.select_best_label(_count_votes(decisions, len(labels)), labels)
    slopes = read_array(context, "prob_a")
    offsets = read_array(context, "prob_b")
    check_length("prob_a", slopes, 0, len(labels) * (len(labels) - 1) // 2)
    check_length("prob_b", offsets, len(slopes))
    if slopes.size:
        pairwise = Sigmoid()(Sub()(Mul()(decisions, Constant(-slopes)), Constant(offsets)))
        pairwise = Clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)(pairwise)
        return [label, scores.transform_scores(PairwiseCoupling(len(labels))(pairwise), transform)]
    if len(labels) == 2:
        return [
            label,
            scores.expand_binary_score(decisions, transform, is_margin=transform == "NONE"),
        ]
    return [label, scores.transform_scores(decisions, transform)]


def _read_linear_classifier(
    context: NodeContext, labels: Array, transform: scores.PostTransform
) -> list[Node]:
    raw_scores = _compute_linear_scores(context, len(labels))
    indices = ArgExtreme(1)(raw_scores)
    if len(labels) == 2 and not context.get_floats("prob_a"):
        # ONNX Runtime selects the second class whenever either score passes a threshold.
        relation, threshold = (
            (">=", 0.5) if min(context.get_floats("coefficients")) >= 0 else (">", 0)
        )
        maximum = Reduce("max", (1,))(raw_scores)
        is_positive = Compare(relation)(maximum, build.make_constant_like(maximum, threshold))
        indices = Max()(indices, build.cast(is_positive, INT64))
    return [scores.select_label(indices, labels), scores.transform_scores(raw_scores, transform)]


def _compute_decisions(context: NodeContext, vector_counts: list[int]) -> Node:
    """Return the decision value of each pair of classes: positive for the first of the pair."""
    class_count = len(vector_counts)
    vector_count = sum(vector_counts)
    rho = read_array(context, "rho")
    coefficients = read_array(context, "coefficients")
    check_length("rho", rho, class_count * (class_count - 1) // 2)
    check_length("coefficients", coefficients, (class_count - 1) * vector_count)
    coefficients = coefficients.reshape(class_count - 1, vector_count)
    kernels = _compute_kernel_matrix(context, vector_count)
    if class_count == 2:
        return apply_dense(kernels, coefficients, rho)
    # Each class contributes one partial sum for each of its `class_count - 1` opponents.
    class_kernels = build.split(kernels, 1, vector_counts)
    class_coefficients = np.split(coefficients, np.cumsum(vector_counts)[:-1], axis=1)
    partial_sums = Concat(1)(*map(apply_dense, class_kernels, class_coefficients, strict=True))
    first_columns, second_columns = _get_opponent_columns(class_count)
    first_sums = Gather(1)(partial_sums, Constant(first_columns))
    second_sums = Gather(1)(partial_sums, Constant(second_columns))
    return Add()(Add()(first_sums, second_sums), Constant(rho))


def _get_opponent_columns(class_count: int) -> tuple[Array, Array]:
    """Return each pair's two indices in a flat `[class_count, class_count - 1]` opponent table."""
    first, second = np.triu_indices(class_count, 1)
    return first * (class_count - 1) + second - 1, second * (class_count - 1) + first


def _count_votes(decisions: Node, class_count: int) -> Node:
    is_positive = Compare(">")(decisions, build.make_constant_like(decisions, 0))
    first_votes = build.cast(is_positive, FLOAT32)
    second_votes = Sub()(build.make_constant_like(first_votes, 1), first_votes)
    votes = Concat(1)(first_votes, second_votes)
    sources = np.concatenate(_get_opponent_columns(class_count)).argsort()
    votes_by_class = Gather(1)(votes, Constant(sources.reshape(class_count, -1)))
    return build.squeeze(Reduce("sum", (2,))(votes_by_class), [2])


READERS: Final[ReaderTable] = {
    "ai.onnx.ml::SVMClassifier": read_svm_classifier,
    "ai.onnx.ml::SVMRegressor": read_svm_regressor,
}
