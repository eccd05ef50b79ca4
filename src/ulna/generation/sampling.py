"""Selects the next token from the logits."""

import math
from numbers import Integral, Real

import numpy as np

from ulna.errors import InputError, ModelError
from ulna.ir.types import FLOAT64, Array


class Sampler:
    """Applies `temperature`, then `top_k`, then `top_p`. A temperature of 0 is greedy."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be a finite number >= 0, not {temperature!r}")
        if not _is_number(top_p) or not 0 < top_p <= 1:
            raise InputError(f"top_p must be a number above 0 and at most 1, not {top_p!r}")
        validate_optional_integer("top_k", top_k, minimum=1)
        validate_optional_integer("seed", seed, minimum=0)
        self._temperature = temperature
        self._top_k = top_k
        self._top_p = top_p
        self._random = np.random.default_rng(seed) if temperature else None

    def select_token(self, logits: Array) -> int:
        best_token_id = int(logits.argmax())  # NaN counts as the maximum.
        max_logit = float(logits[best_token_id])
        if not math.isfinite(max_logit):
            raise ModelError(f"the model computed the logit {max_logit} for token {best_token_id}")
        if self._random is None:
            return best_token_id
        token_ids: Array = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            token_ids = np.argpartition(logits, -self._top_k)[-self._top_k :]
            token_ids.sort()
        differences: Array = logits[token_ids].astype(FLOAT64) - max_logit
        with np.errstate(over="ignore"):
            weights: Array = np.exp(differences / self._temperature)
        if self._top_p < 1:
            nucleus = _find_nucleus(weights, self._top_p)
            token_ids = token_ids[nucleus]
            weights = weights[nucleus]
        cumulative_weights = weights.cumsum()
        threshold = self._random.random() * cumulative_weights[-1]
        return int(token_ids[cumulative_weights.searchsorted(threshold, side="right")])


def validate_optional_integer(name: str, value: object, minimum: int) -> None:
    if value is not None and (not isinstance(value, Integral) or int(value) < minimum):
        raise InputError(f"{name} must be None or an integer >= {minimum}, not {value!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, Real)


def _find_nucleus(weights: Array, top_p: float) -> Array:
    """Return the indices of the fewest largest `weights` that make up `top_p` of their sum."""
    weight_sum = float(weights.sum())
    # All weights below this bound sum to less than the excluded fraction, so they need no sorting.
    candidates = np.flatnonzero(weights >= (1 - top_p) * weight_sum / len(weights) / 2)
    order: Array = candidates[np.argsort(-weights[candidates], kind="stable")]
    return order[: weights[order].cumsum().searchsorted(top_p * weight_sum) + 1]
