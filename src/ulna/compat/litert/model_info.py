"""A TFLite file's tensors and signatures, in the form that LiteRT reports."""

import copy
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.file import ModelFile
from ulna.ir.types import FLOAT32, INT32, Array, DType

if TYPE_CHECKING:
    from ulna.formats.tflite.model import Subgraph
    from ulna.formats.tflite.sparse import Sparsity
    from ulna.formats.tflite.tensor import Tensor

_ONNX_PREFIX: Final = b"\x08"
"""The protobuf tag of `ir_version`, with which an ONNX file usually starts."""
_DENSE_FORMAT: Final = 0
_COMPRESSED_FORMAT: Final = 1

type TensorDetails = dict[str, Any]


class TensorInfo(NamedTuple):
    """The declaration of one tensor."""

    name: str
    unique_name: str
    """The name by which the engine identifies the tensor."""
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]
    dtype: DType
    is_string: bool
    scales: Array
    zero_points: Array
    quantized_dimension: int
    sparsity: dict[str, Any]
    is_constant: bool

    def make_details(self, index: int, shape: tuple[int, ...]) -> TensorDetails:
        """Return an entry of `get_tensor_details`. It is a copy, because programs modify it."""
        is_per_tensor = self.scales.size == 1 == self.zero_points.size
        quantization = (self.scales.item(), self.zero_points.item()) if is_per_tensor else (0.0, 0)
        shape_signature = self.shape_signature if -1 in self.shape_signature else shape
        return {
            "name": self.name,
            "index": index,
            "shape": np.array(shape, INT32),
            "shape_signature": np.array(shape_signature, INT32),
            "dtype": np.bytes_ if self.is_string else self.dtype.type,
            "quantization": quantization,
            "quantization_parameters": {
                "scales": self.scales.copy(),
                "zero_points": self.zero_points.copy(),
                "quantized_dimension": self.quantized_dimension,
                "block_size": 0,
            },
            "sparsity_parameters": copy.deepcopy(self.sparsity) if self.sparsity else {},
        }


class SubgraphInfo(NamedTuple):
    """A subgraph's tensors. The other fields hold indices into `tensors`."""

    tensors: list[TensorInfo]
    inputs: list[int]
    outputs: list[int]
    computed: list[int]
    """The results of all operators that the outputs depend on."""


class SignatureInfo(NamedTuple):
    """An entry point. `inputs` and `outputs` map its names to tensor indices, in file order."""

    subgraph_index: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class ModelInfo(NamedTuple):
    """All that `Interpreter` and `CompiledModel` report about their file."""

    subgraphs: list[SubgraphInfo]
    signatures: dict[str, SignatureInfo]
    """The signatures by key, in file order."""
    shares_variables: bool
    """Whether one signature may assign a variable that another reads."""


def read_model_info(file: ModelFile) -> ModelInfo:
    from ulna.formats.sniff import diagnose_non_model
    from ulna.formats.tflite.flatbuffer import get_checked_item
    from ulna.formats.tflite.model import ParsedModel

    if not file.is_tflite:
        if file.content.startswith(_ONNX_PREFIX):
            raise ModelError("the file is not a TFLite model")
        raise diagnose_non_model(file.content)
    model = ParsedModel(file.content)
    subgraphs = [model.get_subgraph(index) for index in range(max(model.subgraph_count, 1))]
    signatures = {key: SignatureInfo(*fields) for key, fields in model.signature_defs.items()}
    for signature in signatures.values():
        tensors = model.get_subgraph(signature.subgraph_index).tensors
        for index in (*signature.inputs.values(), *signature.outputs.values()):
            get_checked_item(tensors, index, "tensor")
    operators = (operator for subgraph in subgraphs for operator in subgraph.operators)
    has_assignment = any(operator.name == "ASSIGN_VARIABLE" for operator in operators)
    has_other_entry_point = any(signature.subgraph_index for signature in signatures.values())
    return ModelInfo(
        subgraphs=list(map(_read_subgraph_info, subgraphs)),
        signatures=signatures,
        shares_variables=has_assignment and has_other_entry_point,
    )


def read_constant(content: bytes, subgraph_index: int, tensor_index: int) -> Array:
    from ulna.formats.tflite.model import ParsedModel

    return ParsedModel(content).get_subgraph(subgraph_index).tensors[tensor_index].read_value()


def _read_subgraph_info(subgraph: Subgraph) -> SubgraphInfo:
    live_operators = subgraph.find_live_operators(subgraph.outputs)
    results = (tensor for operator in live_operators for tensor in operator.outputs)
    return SubgraphInfo(
        tensors=[_read_tensor_info(tensor, subgraph.names[tensor]) for tensor in subgraph.tensors],
        inputs=[tensor.index for tensor in subgraph.inputs],
        outputs=[tensor.index for tensor in subgraph.outputs],
        computed=[tensor.index for tensor in results if tensor.type != "RESOURCE"],
    )


def _read_tensor_info(tensor: Tensor, unique_name: str) -> TensorInfo:
    try:
        dtype = tensor.dtype
    except UnsupportedError:  # A resource, or a type that `allocate_tensors` rejects later.
        dtype = np.dtype(object)
    return TensorInfo(
        name=tensor.name,
        unique_name=unique_name,
        shape=tensor.shape,
        shape_signature=tensor.shape_signature,
        dtype=dtype,
        is_string=tensor.type == "STRING",
        scales=tensor.scales.astype(FLOAT32),
        zero_points=tensor.zero_points.astype(INT32),
        quantized_dimension=tensor.quantized_dimension,
        sparsity=_make_sparsity_details(tensor.sparsity) if tensor.sparsity else {},
        is_constant=tensor.is_constant,
    )


def _make_sparsity_details(sparsity: Sparsity) -> dict[str, Any]:
    return {
        "traversal_order": np.array(sparsity.traversal_order, INT32),
        "block_map": np.array(sparsity.block_map, INT32),
        "dim_metadata": [
            {
                "format": _COMPRESSED_FORMAT,
                "array_segments": level.segments.astype(INT32),
                "array_indices": level.indices.astype(INT32),
            }
            if level.is_compressed
            else {"format": _DENSE_FORMAT, "dense_size": level.dense_size}
            for level in sparsity.levels
        ],
    }
