"""From raw `[rows, classes]` scores to labels and probabilities.

The standard does not define the case of a single score per row. Ulna follows ONNX Runtime there.
"""

from typing import Literal

import numpy as np

from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT64, Array
from ulna.ops import build
from ulna.ops.activation import Sigmoid
from ulna.ops.elementwise import Compare, Function, Neg, Sub, Where
from ulna.ops.indexing import Gather
from ulna.ops.ml.probit import Probit
from ulna.ops.movement import Concat
from ulna.ops.reduction import ArgExtreme, Softmax

type PostTransform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def read_post_transform(context: NodeContext) -> PostTransform:
    transform: PostTransform = context.get_choice(
        "post_transform", "NONE", get_literal_choices(PostTransform)
    )
    return transform


def transform_scores(scores: Node, transform: PostTransform) -> Node:
    """Apply `transform` to each row. Only `PROBIT` applies to a single column."""
    if transform == "PROBIT":
        return Probit()(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return Sigmoid()(scores)
    if transform == "SOFTMAX":
        return Softmax(1)(scores)
    is_zero = Compare("<=")(Function("abs")(scores), build.make_constant_like(scores, 1e-7))
    return Softmax(1)(Where()(is_zero, build.make_constant_like(scores, -np.inf), scores))


def expand_binary_score(score: Node, transform: PostTransform, is_margin: bool) -> Node:
    """Return the scores of both classes, given a column with that of the second.

    The first class gets `-score` for a margin, and `1 - score` for a probability. The softmax
    transforms do not apply.
    """
    if is_margin or transform == "LOGISTIC":
        scores = Concat(1)(Neg()(score), score)
    else:
        scores = Concat(1)(Sub()(build.make_constant_like(score, 1), score), score)
    return transform_scores(scores, transform) if transform in ("LOGISTIC", "PROBIT") else scores


def select_best_label(scores: Node, labels: Array) -> Node:
    """Return the label of each row's first maximum."""
    return select_label(ArgExtreme(1)(scores), labels)


def select_binary_label(score: Node, threshold: float, labels: Array) -> Node:
    return select_label(Compare(">")(score, build.make_constant_like(score, threshold)), labels)


def select_label(indices: Node, labels: Array) -> Node:
    """Return a vector with the label for each index in the column `indices`."""
    return Gather(0)(Constant(labels), build.squeeze(build.cast(indices, INT64), [1]))
