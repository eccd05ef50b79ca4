"""The interface between the graph importer and the readers of nodes that have subgraphs."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Protocol

from onnx import GraphProto, OperatorSetIdProto

from ulna._limits import limits
from ulna.formats.file import ModelFile
from ulna.formats.onnx.context import ImportContext
from ulna.formats.onnx.node_context import normalize_domain
from ulna.formats.onnx.registry import OpRegistry
from ulna.ir.nodes import Node

_MAX_OPSET: Final = 1 << 30
"""Larger versions are clamped, because the onnx package takes them as 32-bit integers."""


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Return the opset version of each imported domain."""
    return {
        normalize_domain(opset.domain): min(max(opset.version, 0), _MAX_OPSET) for opset in imports
    }


@dataclass(frozen=True)
class Environment:
    """The settings that a graph inherits from the model or from the enclosing graph."""

    file: ModelFile
    registry: OpRegistry
    opsets: Mapping[str, int]
    import_context: ImportContext
    depth: int = 0
    assigns_source_locations: bool = True
    """False inside the standard's function bodies, whose nodes are not in the file."""

    def enter_subgraph(self) -> Environment:
        """Return the environment of a nested graph, within the nesting limit."""
        limits.enforce("nesting", self.depth + 1, "the depth of subgraphs and functions")
        return dataclasses.replace(self, depth=self.depth + 1)


class Scope(Protocol):
    """The named tensors of one graph. `GraphImporter` implements it."""

    environment: Environment

    def find_tensor(self, name: str) -> Node | None:
        """Return the tensor `name`, or `None` for an optional input that a call omitted."""

    def inline_graph(
        self, graph: GraphProto, opsets: Mapping[str, int] | None = None
    ) -> list[Node]:
        """Import the outputs of `graph`, which has no inputs and may use this scope's tensors."""

    @classmethod
    def import_graph(
        cls,
        environment: Environment,
        graph: GraphProto,
        inputs: Mapping[str, Node | None],
        output_names: Sequence[str],
    ) -> list[Node]:
        """Import the tensors `output_names` of `graph` in a new scope that sees only `inputs`."""
