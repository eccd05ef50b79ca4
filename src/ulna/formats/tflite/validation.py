"""Checks before import that the reachable operators are supported and within the limits."""

from collections.abc import Sequence
from typing import Final

from ulna._limits import limits
from ulna.errors import ModelError
from ulna.formats import custom
from ulna.formats.tflite.model import Operator, ParsedModel, Subgraph
from ulna.formats.tflite.options import find_unknown_options
from ulna.formats.tflite.readers import REGISTRY
from ulna.formats.tflite.tensor import Tensor
from ulna.formats.unsupported import UnsupportedFeatures

_IMPORTS_PER_LOOP_BODY: Final = 3
"""The typical number of times that type inference imports a loop body to reach a fixed point."""
_STRING_OPERATORS: Final = frozenset(
    {
        *("EQUAL", "NOT_EQUAL", "FILL", "GATHER", "GATHER_ND", "SLICE", "STRIDED_SLICE", "TILE"),
        *("EXPAND_DIMS", "RESHAPE", "SQUEEZE", "RANK", "SHAPE", "IF", "WHILE"),
    }
)
"""The built-in operators whose LiteRT kernels accept string tensors."""


def validate_reachable_subgraphs(
    model: ParsedModel, entry: Subgraph, outputs: Sequence[Tensor]
) -> list[Subgraph]:
    """Return the subgraphs that run to compute the `outputs` of `entry`.

    Raise if one of them is recursive, exceeds a limit once inlined, or uses an unsupported feature.
    """
    unsupported = UnsupportedFeatures()
    node_counts: dict[Subgraph, int] = {}

    def count_inlined_nodes(
        subgraph: Subgraph, outputs: Sequence[Tensor], callers: tuple[Subgraph, ...]
    ) -> int:
        if subgraph in callers:
            raise ModelError(f"subgraph {subgraph.index} calls itself")
        if subgraph in node_counts:
            return node_counts[subgraph]
        limits.enforce("nesting", len(callers), "the depth of subgraphs")
        node_count = 0
        for operator in subgraph.find_live_operators(outputs):
            for feature in _find_unsupported_features(operator):
                unsupported.add(feature, operator.index, subgraph.get_operator_name(operator))
            callee_node_count = sum(
                count_inlined_nodes(callee, callee.outputs, (*callers, subgraph))
                for callee in map(model.get_subgraph, operator.callee_indices)
            )
            import_count = _IMPORTS_PER_LOOP_BODY if operator.name == "WHILE" else 1
            node_count += 1 + import_count * callee_node_count
        limits.enforce("nodes", node_count, "the number of nodes, with subgraphs inlined,")
        node_counts[subgraph] = node_count
        return node_count

    count_inlined_nodes(entry, outputs, ())
    unsupported.raise_if_any()
    return list(node_counts)


def _find_unsupported_features(operator: Operator) -> list[str]:
    if not REGISTRY.is_supported(operator):
        return [_describe_unsupported_operator(operator)]
    tensors = list(filter(None, (*operator.inputs, *operator.outputs)))
    accepts_strings = operator.name in _STRING_OPERATORS or operator.name not in REGISTRY.readers
    if not accepts_strings and any(tensor.type == "STRING" for tensor in tensors):
        return [f"the type STRING in operator {operator.name}"]
    tensor_features = filter(None, (tensor.unsupported_feature for tensor in tensors))
    unknown_options = [] if operator.is_custom else find_unknown_options(operator.table)
    return [*dict.fromkeys(tensor_features), *unknown_options]


def _describe_unsupported_operator(operator: Operator) -> str:
    """Return a description of `operator`, followed by a line of help if there is a remedy."""
    name = operator.name
    if name == "edgetpu-custom-op":
        return (
            "code compiled for an Edge TPU\n"
            "help: load the model that it was compiled from, whose name lacks '_edgetpu'"
        )
    if name.startswith("Flex"):
        return (
            f"TensorFlow's operator {name}\n"
            "help: convert the model with TFLITE_BUILTINS alone, not SELECT_TF_OPS, or to ONNX"
        )
    return f"custom operator {name}\n{custom.HELP}" if operator.is_custom else f"operator {name}"
