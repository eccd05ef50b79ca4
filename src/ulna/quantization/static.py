"""Static quantization: 8-bit weights and activations, with ranges from calibration data."""

import math
from collections.abc import Sequence
from typing import Final

from ulna.errors import InputError
from ulna.quantization.calibration import CalibrationData, collect_statistics
from ulna.quantization.graph import OnnxGraph
from ulna.quantization.layers import Layer, group_by_input
from ulna.quantization.progress import track_progress
from ulna.quantization.qdq import LayerGroup, build_qdq_graph, find_relu_bound
from ulna.quantization.ranges import choose_quantizer
from ulna.quantization.rounding import quantize_weights
from ulna.quantization.selection import estimate_float_cost, select_float_groups
from ulna.quantization.sensitivity import SensitivityProbe
from ulna.quantization.statistics import InputStatistics

_MAX_PROBE_MACS: Final = 4e11
"""Sensitivities take one inference for each group and feed. Large models get fewer feeds."""


def quantize_static(
    graph: OnnxGraph,
    layers: Sequence[Layer],
    data: CalibrationData,
    float_budget: float,
    threads: int | None,
) -> tuple[OnnxGraph, dict[Layer, float]]:
    """Return the QDQ graph, and the squared relative output error that each layer would add."""
    statistics = collect_statistics(graph, layers, data, threads)
    observed_layers = [layer for layer in layers if statistics[layer].patch_count]
    if not observed_layers:
        raise InputError("the input of every layer is empty in every calibration feed")
    costs = {}
    for members in track_progress(group_by_input(observed_layers), "Rounding weights"):
        readers = [statistics.pop(layer) for layer in members]
        cost = sum(estimate_float_cost(reader, data.feed_count) for reader in readers)
        costs[_quantize_group(graph, readers)] = cost

    probe = SensitivityProbe(graph, layers, list(costs), threads)
    feed_count = math.ceil(_MAX_PROBE_MACS / (len(costs) * sum(costs.values())))
    for feed in track_progress(data.retained_feeds[:feed_count], "Measuring sensitivity"):
        probe.update(feed)
    sensitivities = probe.compute_sensitivities()

    float_groups = select_float_groups(sensitivities, costs, float_budget)
    quantized_groups = [group for group in costs if group not in float_groups]
    by_layer = {layer: error for group, error in sensitivities.items() for layer in group.weights}
    return build_qdq_graph(graph, layers, quantized_groups), by_layer


def _quantize_group(graph: OnnxGraph, readers: Sequence[InputStatistics]) -> LayerGroup:
    upper_bound = find_relu_bound(graph, readers[0].layer.input_name) or math.inf
    quantizer = choose_quantizer(readers, upper_bound)
    return LayerGroup(quantizer, {x.layer: quantize_weights(x, quantizer) for x in readers})
