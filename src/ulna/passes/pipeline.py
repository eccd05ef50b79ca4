"""The sequence of graph passes, and the driver that runs, dumps and verifies each one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final, NamedTuple

import numpy as np

from ulna._diagnostics import write_dump
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ir.printer import format_graph
from ulna.ir.rewrite import MissedRewrite, Rule, apply_rules
from ulna.ir.switches import is_disabled, is_verification_enabled
from ulna.ir.verifier import verify_pass
from ulna.ops.reduction import Softmax
from ulna.passes import (
    fold_affine,
    fold_constants,
    fold_padding,
    fuse_activations,
    fuse_attention,
    keep_blocks_packed,
    simplify_arithmetic,
    simplify_movement,
    simplify_pooling,
    sink_transposes,
)
from ulna.passes.decompose_composites import decompose_composites
from ulna.passes.merge_projections import merge_projections
from ulna.passes.quantized import accumulate_integers, convert_to_tables, move_conversions
from ulna.passes.quantized.center_averages import center_float_averages


class Pass(NamedTuple):
    """Rules that run together until a fixed point. On each node, the first match is applied."""

    name: str
    rules: tuple[Rule, ...]
    finalize: Callable[[Graph], Graph] = lambda graph: graph
    """A transformation that needs the whole graph, and runs after the rules."""


_CANONICALIZATION_RULES: Final = (fold_constants.fold_constant, *simplify_movement.RULES)

PASSES: Final = (
    Pass("sink_transposes", (*_CANONICALIZATION_RULES, *sink_transposes.RULES)),
    Pass(
        "lower_quantized_ops",
        (
            *_CANONICALIZATION_RULES,
            *keep_blocks_packed.RULES,
            *move_conversions.RULES,
            *accumulate_integers.RULES,
            convert_to_tables.convert_softmax_to_lookup_table,
        ),
        finalize=center_float_averages,
    ),
    # Weights stay quantized until this pass, so that the integer lowering can match them.
    Pass(
        "fuse_float_ops",
        (
            fold_constants.dequantize_weights,
            *_CANONICALIZATION_RULES,
            *sink_transposes.RULES,
            *fuse_activations.RULES,
            *simplify_arithmetic.RULES,
            fold_padding.fold_pad_into_conv,
            simplify_pooling.convert_global_pool_to_mean,
        ),
    ),
    Pass(
        "fold_affine",
        (
            *_CANONICALIZATION_RULES,
            simplify_movement.convert_transpose_to_reshape,
            *fold_affine.RULES,
            convert_to_tables.convert_to_lookup_table,
        ),
        finalize=merge_projections,
    ),
)


def optimize(
    graph: Graph,
    missed_rewrites: list[MissedRewrite] | None = None,
    has_kernel: Callable[[Node], bool] = lambda _: False,
) -> Graph:
    """Run `PASSES`, and decompose each composite node for which `has_kernel` returns false.

    Rewrites that matched but were not applied are appended to `missed_rewrites`.
    """
    write_dump("import.graph.txt", partial(format_graph, graph))
    with np.errstate(all="ignore"):  # Weights and scales may overflow, as they would at run time.
        # Attention is matched first, while its axes are in the order that exporters write.
        if any(isinstance(node.op, Softmax) for node in graph.nodes):
            rules = *_CANONICALIZATION_RULES, fuse_attention.make_rule(has_kernel)
            graph = _run_passes(graph, [Pass("fuse_attention", rules)], missed_rewrites)
        while True:
            graph = _run_passes(graph, PASSES, missed_rewrites)
            decomposed = decompose_composites(graph, has_kernel)
            if decomposed is None:
                return graph
            _finish_pass("decompose_composites", graph, decomposed)
            graph = decomposed


def _run_passes(
    graph: Graph, passes: Sequence[Pass], missed_rewrites: list[MissedRewrite] | None
) -> Graph:
    for name, rules, finalize in passes:
        if is_disabled(name):
            continue
        enabled_rules = [rule for rule in rules if not is_disabled(rule.__name__)]
        rewritten = finalize(apply_rules(graph, enabled_rules, missed_rewrites))
        _finish_pass(name, graph, rewritten)
        graph = rewritten
    return graph


def _finish_pass(name: str, before: Graph, after: Graph) -> None:
    """Dump and verify the result of a pass, if `ULNA_DUMP` and `ULNA_VERIFY` request that."""
    write_dump(f"{name}.graph.txt", partial(format_graph, after))
    if is_verification_enabled():
        verify_pass(before, after, name)
