"""Linear classifiers and regressors, as dense layers."""

from typing import Final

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
from ulna.ir.nodes import Node


def _compute_scores(context: NodeContext, score_count: int) -> Node:
    weights = read_matrix(context, "coefficients", score_count)
    intercepts = read_array(context, "intercepts")
    check_length("intercepts", intercepts, 0, score_count)
    return apply_dense(
        convert_to_rows(context.get_input(0)), weights, intercepts if intercepts.size else 0
    )


def read_linear_regressor(context: NodeContext) -> Node:
    raw_scores = _compute_scores(context, context.get_int("targets", 1))
    return scores.transform_scores(raw_scores, scores.read_post_transform(context))


def read_linear_classifier(context: NodeContext) -> list[Node]:
    context.ignore_attributes("multi_class")  # It records how the model was trained.
    labels = read_labels(context, "classlabels_ints")
    transform = scores.read_post_transform(context)
    if len(labels) == 2 and len(context.get_floats("intercepts")) == 1:
        score = _compute_scores(context, 1)
        return [
            scores.select_binary_label(score, 0, labels),
            scores.expand_binary_score(score, transform, is_margin=False),
        ]
    raw_scores = _compute_scores(context, len(labels))
    return [
        scores.select_best_label(raw_scores, labels),
        scores.transform_scores(raw_scores, transform),
    ]


READERS: Final[ReaderTable] = {
    "ai.onnx.ml::LinearClassifier": read_linear_classifier,
    "ai.onnx.ml::LinearRegressor": read_linear_regressor,
}
