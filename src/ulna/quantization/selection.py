"""Choosing the layers that stay in float: the most error removed for the time that they cost."""

from collections.abc import Mapping
from typing import Final

import numpy as np

from ulna.quantization.qdq import LayerGroup
from ulna.quantization.statistics import InputStatistics

_MACS_PER_WEIGHT_LOAD: Final = 8
_MACS_PER_OUTPUT: Final = 8
"""The time to load a float weight, and to finish and store an output, in multiply-adds."""
_EXTRA_SIZE_FRACTION: Final = 1 / 4
"""A float16 weight takes one byte more than an 8-bit one, which is a quarter of a float32."""
_MIN_RELATIVE_BENEFIT: Final = 0.5
"""A group stays in float only if its share of the error exceeds this times its share of cost."""


def estimate_float_cost(statistics: InputStatistics, feed_count: int) -> float:
    """Estimate a layer's float time for one feed, in multiply-adds.

    An estimate, unlike a measurement, makes the quantized model the same on every machine.
    """
    layer = statistics.layer
    pixel_count = statistics.output_pixel_count / feed_count
    product_cost = layer.weights.size * max(pixel_count, _MACS_PER_WEIGHT_LOAD)
    return product_cost + _MACS_PER_OUTPUT * pixel_count * len(layer.bias)


def select_float_groups(
    sensitivities: Mapping[LayerGroup, float], costs: Mapping[LayerGroup, float], budget: float
) -> set[LayerGroup]:
    """Select groups that add at most `budget` of the float model's time, and of its size."""
    sizes = {group: sum(layer.weights.size for layer in group.weights) for group in costs}
    totals = np.array([sum(costs.values()), sum(sizes.values()) / _EXTRA_SIZE_FRACTION])
    shares = {group: np.array([costs[group], sizes[group]]) / totals for group in costs}
    benefits = {group: sensitivities[group] / float(x.max()) for group, x in shares.items()}
    min_benefit = _MIN_RELATIVE_BENEFIT * sum(sensitivities.values())
    remaining = np.full(2, float(budget))
    selected = set()
    for group in sorted(benefits, key=benefits.__getitem__, reverse=True):
        if benefits[group] > min_benefit and np.all(shares[group] <= remaining):
            selected.add(group)
            remaining -= shares[group]
    return selected
