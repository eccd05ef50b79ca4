"""`OnnxSource`: an ONNX file as a `Source` of graphs."""

from collections.abc import Collection, Sequence
from functools import cached_property

from google.protobuf.message import DecodeError
from onnx import ModelProto

from ulna.errors import InputError, ModelError
from ulna.formats.file import ModelFile
from ulna.formats.onnx.context import ImportContext
from ulna.formats.onnx.importer import GraphImporter
from ulna.formats.onnx.readers.sequences import refine_sequence_input
from ulna.formats.onnx.registry import OpRegistry
from ulna.formats.onnx.scope import Environment, read_opsets
from ulna.formats.onnx.tensors import decode_text, load_external_data
from ulna.formats.onnx.types import from_type_proto, to_tensor_spec
from ulna.formats.sniff import diagnose_non_model
from ulna.ir.dims import make_input_value_symbol
from ulna.ir.nodes import Input, Node
from ulna.ir.source import Signature
from ulna.ir.types import OpaqueType


class OnnxSource:
    """A parsed ONNX model, which can be imported for any input types and output names.

    A graph input that has an initializer is a constant, unless it is in `promoted_initializers`.
    """

    def __init__(self, file: ModelFile, promoted_initializers: Collection[str] = ()) -> None:
        self.file = file
        self.model = parse_model(file)
        graph = self.model.graph
        if not graph.output:
            raise ModelError("the graph has no outputs")
        load_external_data(self.model, file)
        constant_names = {tensor.name for tensor in graph.initializer}
        constant_names |= {tensor.values.name for tensor in graph.sparse_initializer}
        constant_names.difference_update(promoted_initializers)
        inputs = {value.name: value for value in graph.input if value.name not in constant_names}
        self._inputs = list(inputs.values())

    @cached_property
    def signature(self) -> Signature:
        inputs = tuple(map(to_tensor_spec, self._inputs))
        outputs = tuple(map(to_tensor_spec, self.model.graph.output))
        metadata = {
            decode_text(entry.key): decode_text(entry.value) for entry in self.model.metadata_props
        }
        return Signature(inputs, outputs, metadata)

    def read(self, inputs: Sequence[Input], output_names: Sequence[str]) -> Sequence[Node]:
        """Import the tensors `output_names` of the main graph, as functions of `inputs`."""
        import_context = ImportContext()
        tensors = {}
        for index, (declaration, x) in enumerate(zip(self._inputs, inputs, strict=True)):
            declared_type = from_type_proto(declaration.type, {})
            tensors[declaration.name] = refine_sequence_input(x, declared_type)
            if _can_select_branch(x):
                import_context.condition_folder.bind_symbol(x, make_input_value_symbol(index))

        registry = OpRegistry(self.model.functions)
        opsets = read_opsets(self.model.opset_import)
        environment = Environment(self.file, registry, opsets, import_context)
        importer = GraphImporter(environment, self.model.graph, tensors)
        graph_outputs = {spec.name for spec in self.signature.outputs}
        unknown_names = [
            name
            for name in output_names
            if name not in graph_outputs and not importer.has_tensor(name)
        ]
        if unknown_names:
            listing = ", ".join(map(repr, unknown_names))
            raise InputError(f"the model has no tensor called {listing}")
        return import_context.finalize_outputs(importer.import_tensors(output_names))


def parse_model(file: ModelFile) -> ModelProto:
    """Parse `file`, without loading its external data."""
    try:
        model: ModelProto = ModelProto.FromString(file.content)
    except DecodeError as error:
        raise diagnose_non_model(file.content) from error
    # The opsets are serialized after the graph, so a truncated file has none.
    if not model.HasField("graph") or not model.opset_import:
        raise diagnose_non_model(file.content)
    return model


def _can_select_branch(x: Input) -> bool:
    """Return whether `x` is one integer or boolean, on whose value an `If` may be specialized."""
    return x.dtype.kind in "iub" and set(x.shape) <= {1} and not isinstance(x.type, OpaqueType)
