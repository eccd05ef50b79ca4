"""An ONNX file's inputs, outputs and metadata, in the form that ONNX Runtime reports."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Final, NamedTuple

from ulna.errors import ModelError
from ulna.formats.file import ModelFile
from ulna.ir.types import DType, TensorSpec

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, TypeProto, ValueInfoProto

_ELEMENT_NAMES: Final = {"float32": "float", "float64": "double", "object": "string"}
_ABSENT_MODEL_VERSION: Final = 2**63 - 1
"""What ONNX Runtime reports for a model without `model_version`."""
_MIN_OVERRIDABLE_IR_VERSION: Final = 4
"""Earlier IR versions list every initializer as an input, and all of them are constant."""

type DeclaredDim = int | str | None


@dataclass(frozen=True)
class NodeArg:
    """An input, an output or an overridable initializer."""

    name: str
    type: str
    """For example `tensor(float)`. It is empty if the type is unknown."""
    dims: tuple[DeclaredDim, ...]

    @property
    def shape(self) -> list[DeclaredDim]:
        """A new list on each access, because programs modify it."""
        return list(self.dims)

    def merge_inferred(self, inferred: TensorSpec) -> NodeArg:
        """Return a copy whose omitted type and dynamic dimensions are refined by `inferred`."""
        dims = inferred.shape or self.dims
        if len(self.dims) == len(inferred.shape):
            dims = tuple(map(_merge_dims, self.dims, inferred.shape, strict=True))
        if self.type or inferred.opaque:
            return replace(self, dims=dims)
        return NodeArg(self.name, format_tensor_type(inferred.dtype), dims)


@dataclass(frozen=True)
class ModelMetadata:
    """The result of `InferenceSession.get_modelmeta`."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class ModelInfo(NamedTuple):
    """All that a session reports about its file."""

    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable_initializers: list[NodeArg]
    metadata: ModelMetadata


def format_tensor_type(dtype: DType) -> str:
    return f"tensor({_ELEMENT_NAMES.get(dtype.name, dtype.name)})"


def read_model_info(file: ModelFile) -> ModelInfo:
    from ulna.formats.onnx import OnnxSource

    if file.is_tflite:
        raise ModelError("the file is a TFLite model\n  help: load it with ulna.compat.litert")
    source = OnnxSource(file)
    model = source.model
    graph_inputs = {arg.name: arg for arg in map(_read_node_arg, model.graph.input)}
    inputs = [graph_inputs.pop(spec.name) for spec in source.signature.inputs]
    allows_overrides = model.ir_version >= _MIN_OVERRIDABLE_IR_VERSION
    return ModelInfo(
        inputs=inputs,
        outputs=_read_outputs(model.graph),
        overridable_initializers=list(graph_inputs.values()) if allows_overrides else [],
        metadata=_read_metadata(model, dict(source.signature.metadata)),
    )


def _merge_dims(declared: DeclaredDim, inferred: DeclaredDim) -> DeclaredDim:
    return inferred if isinstance(inferred, int) and not isinstance(declared, int) else declared


def _read_metadata(model: ModelProto, custom_metadata: dict[str, str]) -> ModelMetadata:
    from ulna.formats.onnx.tensors import decode_text

    return ModelMetadata(
        producer_name=decode_text(model.producer_name),
        graph_name=decode_text(model.graph.name),
        domain=decode_text(model.domain),
        description=decode_text(model.doc_string),
        graph_description=decode_text(model.graph.doc_string),
        version=model.model_version if model.HasField("model_version") else _ABSENT_MODEL_VERSION,
        custom_metadata_map=custom_metadata,
    )


def _read_outputs(graph: GraphProto) -> list[NodeArg]:
    """An untyped result of `ZipMap` gets its type here, since the IR has no map types."""
    map_types: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "ZipMap":
            has_string_keys = any(attribute.strings for attribute in node.attribute)
            key_type = "string" if has_string_keys else "int64"
            map_types |= dict.fromkeys(node.output, f"seq(map({key_type},tensor(float)))")
        elif node.op_type == "Identity" and node.input and node.input[0] in map_types:
            map_types |= dict.fromkeys(node.output, map_types[node.input[0]])
    outputs = map(_read_node_arg, graph.output)
    return [replace(arg, type=arg.type or map_types.get(arg.name, "")) for arg in outputs]


def _read_node_arg(value: ValueInfoProto) -> NodeArg:
    """Dimensions are not normalized, because programs distinguish the name `?` from no name."""
    from ulna.formats.onnx.tensors import decode_text

    is_optional = value.type.HasField("optional_type")
    element_type = value.type.optional_type.elem_type if is_optional else value.type
    dims = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else decode_text(dim.dim_param) or None
        for dim in element_type.tensor_type.shape.dim
    )
    return NodeArg(decode_text(value.name), _format_type_proto(value.type), dims)


def _format_type_proto(proto: TypeProto) -> str:
    from onnx import TensorProto

    element_names = {code: name.lower() for name, code in TensorProto.DataType.items() if code}
    match proto.WhichOneof("value"):
        case "tensor_type" if proto.tensor_type.elem_type in element_names:
            return f"tensor({element_names[proto.tensor_type.elem_type]})"
        case "sequence_type":
            return f"seq({_format_type_proto(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_format_type_proto(proto.optional_type.elem_type)})"
        case "map_type":
            key_name = element_names.get(proto.map_type.key_type)
            return f"map({key_name},{_format_type_proto(proto.map_type.value_type)})"
    return ""
