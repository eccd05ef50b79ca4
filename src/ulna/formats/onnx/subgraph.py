"""A branch or a loop body as a separately compiled `Source`."""

import dataclasses
from collections.abc import Sequence

from onnx import GraphProto

from ulna.errors import ModelError
from ulna.formats.nested import NestedSource, is_constant
from ulna.formats.onnx.context import ImportContext
from ulna.formats.onnx.dependencies import get_captured_names
from ulna.formats.onnx.readers.sequences import refine_sequence_input
from ulna.formats.onnx.scope import Scope
from ulna.ir.nodes import Input, Node
from ulna.ir.types import TensorType


class Closure:
    """The tensors that `graphs` capture from `scope`.

    `constants` are built into the subgraphs. `operands` become operands of the control flow node.
    """

    def __init__(self, scope: Scope, *graphs: GraphProto) -> None:
        self.environment = scope.environment.enter_subgraph()
        self.import_graph = scope.import_graph  # A class method, so `scope` is not kept alive.
        captured = {
            name: scope.find_tensor(name) for graph in graphs for name in get_captured_names(graph)
        }
        folder = self.environment.import_context.folder
        self.operands = {
            name: x for name, x in captured.items() if x and not is_constant(x, folder)
        }
        self.constants = {name: x for name, x in captured.items() if name not in self.operands}


class SubgraphSource(NestedSource):
    """Takes the inputs of `graph`, which have `input_types`, and then the closure's operands."""

    def __init__(
        self, graph: GraphProto, input_types: Sequence[TensorType], closure: Closure
    ) -> None:
        if len(input_types) != len(graph.input):
            raise ModelError(
                f"the subgraph has {len(graph.input)} inputs, but must have {len(input_types)}"
            )
        self._graph = graph
        self._closure = closure
        self._input_names = [*(value.name for value in graph.input), *closure.operands]
        self._all_input_types = [*input_types, *(x.type for x in closure.operands.values())]
        super().__init__(self._all_input_types, [value.name for value in graph.output])

    def read(self, inputs: Sequence[Input], output_names: Sequence[str]) -> Sequence[Node]:
        tensors = dict(self._closure.constants)
        for name, x, type in zip(self._input_names, inputs, self._all_input_types, strict=True):
            tensors[name] = refine_sequence_input(x, type)
        import_context = ImportContext()
        environment = dataclasses.replace(self._closure.environment, import_context=import_context)
        outputs = self._closure.import_graph(environment, self._graph, tensors, output_names)
        return import_context.finalize_outputs(outputs)
