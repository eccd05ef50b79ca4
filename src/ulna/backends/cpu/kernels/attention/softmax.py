"""The arithmetic on scores: soft capping, modifiers, and the terms of an online softmax.

An online softmax keeps a running maximum of the scores. When a block of keys raises it, the earlier
sums are multiplied by `exp(old_maximum - new_maximum)`.
"""

import math
from typing import Final

import numpy as np

from ulna.backends.cpu.kernels.base import KernelBuilder
from ulna.codegen.llvm.values import Value
from ulna.ir.types import BOOL, FLOAT32
from ulna.ops.attention import Attention

INITIAL_MAXIMUM: Final = float(np.finfo(FLOAT32).min)
"""It is finite, so that a score of -inf always has the term 0, and never NaN."""


def get_query_scale(op: Attention) -> float:
    """Return the factor for the queries, which includes the division by `op.softcap`."""
    return op.scale / (op.softcap or 1)


def apply_softcap(builder: KernelBuilder, op: Attention, scores: Value) -> Value:
    """Cap the `scores` of queries that were multiplied by `get_query_scale`."""
    return builder.math.tanh(scores) * op.softcap if op.softcap else scores


def apply_modifier(op: Attention, scores: Value, modifier: Value) -> Value:
    return modifier.select(scores, op.mask_value) if modifier.dtype == BOOL else scores + modifier


def update_maximum(maximum: Value, scores: Value) -> Value:
    """Return the larger operand. A NaN score is skipped, since its term makes the sum NaN."""
    return (scores > maximum).select(scores, maximum)


def compute_term(builder: KernelBuilder, scores: Value, maximum: Value) -> Value:
    """Return `exp(scores - maximum)`, which is exactly 0 for a masked score."""
    return builder.math.exp2((scores - maximum) * (1 / math.log(2)))
