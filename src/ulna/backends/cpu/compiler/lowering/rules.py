"""Lowering: rewrites the ops that the CPU backend accepts to those that its kernels compute."""

from functools import partial
from typing import Final

from ulna._diagnostics import write_dump
from ulna.backends.common import lowering, normalization
from ulna.backends.common.transposed_conv import lower_transposed_conv
from ulna.backends.cpu.compiler.lowering import (
    convolution,
    dynamic_quantization,
    epilogues,
    fourier,
    pooling,
    quantized,
    reductions,
    signals,
    winograd,
)
from ulna.codegen.llvm.target import Target
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ir.printer import format_graph
from ulna.ir.rewrite import Rule, UseCounts, apply_rules
from ulna.ir.switches import is_disabled, is_verification_enabled
from ulna.ir.verifier import verify_pass

_REQUIRED_RULES: Final = frozenset(
    {
        lowering.lower_window_to_2d,
        lowering.lower_pad,
        lowering.flatten_gather_indices,
        lowering.move_softmax_axis_last,
        lower_transposed_conv,
        convolution.transpose_tall_conv,
        convolution.expand_depth_multiplier,
        fourier.lower_fourier_to_products,
        pooling.separate_pool_axes,
    }
)
"""Kernels rely on these rules. `ULNA_DISABLE` can disable each of the others by its name."""


def lower_graph(graph: Graph, target: Target) -> Graph:
    """Return `graph` with only views, and nodes that have a kernel on `target`."""
    phases = {
        "cpu_decompose": _list_decomposition_rules(),
        "cpu_specialize": _list_specialization_rules(target),
    }
    for phase_name, rules in phases.items():
        enabled_rules = [
            rule for rule in rules if rule in _REQUIRED_RULES or not is_disabled(rule.__name__)
        ]
        lowered = apply_rules(graph, enabled_rules)
        write_dump(f"{phase_name}.graph.txt", partial(format_graph, lowered))
        if is_verification_enabled():
            verify_pass(graph, lowered, phase_name)
        graph = lowered
    return graph


def _list_decomposition_rules() -> list[Rule]:
    """These create convolutions and data movement, which the specialization rules then match."""
    return [
        signals.lower_conv_to_column,
        lowering.lower_window_to_2d,
        lower_transposed_conv,
        convolution.transpose_tall_conv,
        fourier.lower_fourier_to_products,
        normalization.fuse_normalization,
        normalization.fuse_distributed_normalization,
        dynamic_quantization.fuse_quantization_parameters,
        dynamic_quantization.inline_scalar_product,
        epilogues.hoist_into_epilogue,
        pooling.keep_pool_channels_first,
    ]


def _list_specialization_rules(target: Target) -> list[Rule]:
    def center_weights(node: Node, uses: UseCounts) -> Node | None:
        return quantized.center_weights(node) if target.int8_dot else None

    def convert_to_winograd(node: Node, uses: UseCounts) -> Node | None:
        return winograd.rewrite_conv(node, target)

    return [
        convolution.split_conv_before_depth_to_space,
        epilogues.hoist_into_epilogue,
        epilogues.hoist_above_reshape,
        signals.hoist_above_squeeze,
        convolution.expand_depth_multiplier,
        quantized.move_large_bias_to_epilogue,
        center_weights,
        convert_to_winograd,
        pooling.separate_pool_axes,
        lowering.lower_pad,
        lowering.flatten_gather_indices,
        lowering.move_softmax_axis_last,
        reductions.fuse_variance,
        reductions.split_spatial_reduction,
        reductions.unroll_channel_reduction,
    ]
