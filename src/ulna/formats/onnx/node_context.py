"""`NodeContext`: the inputs and attributes of one ONNX node, as its reader receives them."""

from collections.abc import Callable, Mapping, Sequence

from onnx import NodeProto

from ulna._limits import limits
from ulna.errors import ModelError, ShapeError, UnsupportedError
from ulna.formats.file import ModelFile
from ulna.formats.onnx.attributes import NodeAttributes
from ulna.formats.onnx.context import ImportContext
from ulna.formats.onnx.schemas import find_schema
from ulna.formats.onnx.tensors import decode_text, inline_external_data
from ulna.ir.dims import Dim, is_static
from ulna.ir.guards import NotStaticError, specialize_dim
from ulna.ir.nodes import Constant, Node, unpack_tuple
from ulna.ir.types import FLOAT32, Array, DType, OpaqueType
from ulna.ops import build
from ulna.ops.movement import Concat

type ReaderResult = Node | Sequence[Node | None]
type Reader = Callable[[NodeContext], ReaderResult]
"""Builds the IR nodes for the outputs of one ONNX node."""
type ReaderTable = Mapping[str, Reader]
"""Readers by qualified op type."""


def normalize_domain(domain: str) -> str:
    """Return `domain`, with the empty string for both names of the default domain."""
    return "" if domain == "ai.onnx" else decode_text(domain)


def get_qualified_op_type(node: NodeProto) -> str:
    """Return `domain::op_type`, or the op type alone in the default domain."""
    domain = normalize_domain(node.domain)
    op_type = decode_text(node.op_type)
    return f"{domain}::{op_type}" if domain else op_type


class NodeContext(NodeAttributes):
    """One node with its imported inputs.

    `stored_inputs` have the element types that the file declares, and `inputs` are the same values
    in their compute types. In both, an omitted optional input is `None`.
    """

    def __init__(
        self,
        node: NodeProto,
        stored_inputs: Sequence[Node | None],
        opsets: Mapping[str, int],
        file: ModelFile,
        import_context: ImportContext,
    ) -> None:
        super().__init__(node, file)
        self.domain = normalize_domain(node.domain)
        self.opsets = opsets
        self.opset = opsets.get(self.domain, 1)
        self.schema = find_schema(self.domain, self.op_type, self.opset)
        self.import_context = import_context
        self.folder = import_context.folder
        self.stored_inputs = stored_inputs
        self.inputs = [x and import_context.to_compute_dtype(x) for x in stored_inputs]
        self.expected_shape: Sequence[Dim | None] | None = None
        """The result shape, with `None` for a data-dependent dimension.

        A reader sets it before it folds an input, for the case that the node is deferred.
        """

    @property
    def operands(self) -> list[Node]:
        """All inputs, for an op that has no optional input."""
        return [self.get_input(index) for index in range(len(self.inputs))]

    @property
    def has_opaque_operand(self) -> bool:
        return any(x and isinstance(x.type, OpaqueType) for x in self.stored_inputs)

    def has_input(self, index: int) -> bool:
        return self.get_optional_input(index) is not None

    def has_output(self, index: int) -> bool:
        return index < len(self.node.output) and bool(self.node.output[index])

    def get_input(self, index: int) -> Node:
        x = self.get_optional_input(index)
        if x is None:
            raise ModelError(f"the required input {index} is missing")
        return x

    def get_optional_input(self, index: int) -> Node | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get_stored_input(self, index: int) -> Node:
        """Return the required input `index` in the element type that the file declares."""
        return self.stored_inputs[index] or self.get_input(index)

    def get_stored_dtype(self, index: int) -> DType:
        return self.get_stored_input(index).dtype

    def get_scalar_input(self, index: int) -> Node:
        """Return the one-element input `index` with rank 0."""
        x = self.get_input(index)
        if x.type.size != 1 and is_static(x.shape):
            raise ShapeError(f"input {index} must have one element, but is {x.type}")
        return build.reshape(x)

    def get_axis(self, rank: int, default: int | None = None) -> int:
        """Return the attribute `axis` as a nonnegative axis of a tensor of rank `rank`."""
        return build.normalize_axis(rank, self.get_int("axis", default))

    def get_dims(self, index: int, attribute: str = "") -> list[Dim]:
        """Return the integer input `index`, or else the `attribute` that older opsets use.

        The node is deferred if the input depends on the data.
        """
        x = self.get_optional_input(index)
        return list(self.get_ints(attribute) if x is None else self.folder.fold_to_dims(x))

    def get_static_dims(self, index: int, attribute: str = "") -> list[int]:
        """Return the values of `get_dims`, and specialize the graph on those that are dynamic."""
        return [specialize_dim(dim) for dim in self.get_dims(index, attribute)]

    def get_partial_dims(self, x: Node) -> list[Dim | None]:
        """Return the elements of the integer vector `x`, with `None` if data-dependent."""
        if isinstance(x.op, Concat):
            return [dim for operand in x.inputs for dim in self.get_partial_dims(operand)]
        length = specialize_dim(x.type.size)
        limits.enforce("rank", length, "the length of a shape")
        try:
            return list(self.folder.fold_to_dims(x))
        except NotStaticError:
            return [None] * length

    def get_constant(self, x: Node) -> Array | None:
        """Return the value of `x`, or `None` if it depends on the data or a dynamic dimension."""
        return self.import_context.get_constant(x)

    def require_constant(self, x: Node) -> Array:
        """Return the value of `x`. The node is deferred if the value depends on the data."""
        return self.folder.fold_to_array(x)

    def fold_results(self, node: Node) -> list[Node]:
        """Return the results of `node`, as constants with static shapes where possible."""
        values = {result: self.get_constant(result) for result in unpack_tuple(node)}
        return [result if value is None else Constant(value) for result, value in values.items()]

    def validate_inputs(self) -> None:
        """Check the inputs against the schema. Of the ops without one, only one takes strings."""
        if self.schema:
            self.schema.validate_node(self.inputs, len(self.node.output))
        elif self.op_type != "Tokenizer":
            for index, x in enumerate(self.inputs):
                if x and x.dtype.kind not in "fiub" and not isinstance(x.type, OpaqueType):
                    raise ModelError(f"input {index} must hold real numbers, but is {x.type}")

    def run_reader(self, reader: Reader) -> list[Node | None]:
        """Return one result of `reader` for each output, in the file's element types."""
        returned = reader(self)
        self.check_all_attributes_read()
        results = [returned] if isinstance(returned, Node) else list(returned)
        output_count = len(self.node.output)
        results = (results + [None] * output_count)[:output_count]
        for index, result in enumerate(results):
            if result is None and self.has_output(index):
                raise UnsupportedError(f"{self.op_type} with output {index}")
        return [x and self._convert_result(x, index) for index, x in enumerate(results)]

    def align_with_outputs(self, results: Sequence[Node]) -> list[Node | None]:
        """Insert `None` for each omitted output into `results`, which has the named outputs."""
        remaining = iter(results)
        return [next(remaining) if name else None for name in self.node.output]

    def make_standalone_node(self) -> NodeProto:
        """Return a copy of the node with numbered tensor names and no external data."""
        node = NodeProto(op_type=self.op_type, domain=self.domain, attribute=self.node.attribute)
        node.input.extend(f"x{index}" if x else "" for index, x in enumerate(self.stored_inputs))
        node.output.extend(
            f"y{index}" if name else "" for index, name in enumerate(self.node.output)
        )
        inline_external_data(node, self.file)
        return node

    def _convert_result(self, result: Node, index: int) -> Node:
        dtype = self._get_result_dtype(index)
        return result if dtype is None else self.import_context.to_stored_dtype(result, dtype)

    def _get_result_dtype(self, index: int) -> DType | None:
        """Without a schema, use the stored type of the first input that is computed in float32."""
        if self.schema:
            return self.schema.get_result_dtype(index, self.stored_inputs)
        for stored, x in zip(self.stored_inputs, self.inputs, strict=True):
            if stored and x and x.dtype == FLOAT32:
                return stored.dtype
        return None
