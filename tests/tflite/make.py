"""Builds small TFLite files for tests.

    x = make.Input(image)
    y = make.make_op("CONV_2D", x, weights, bias, strideH=1, strideW=1)
    content = make.make_file(y)

Options have the field names of LiteRT's schema classes. An array operand becomes a constant, a list
becomes an int32 constant, and `None` is an omitted input. By default a result stores no shape.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_serial_numbers = itertools.count()
_OPTIONS_PREFIXES = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY"], "Reducer"),
    **dict.fromkeys(["REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}
"""The operators whose options class is not named after the operator."""
_MAX_DEPRECATED_BUILTIN_CODE = 127


@dataclass(eq=False)
class Tensor:
    """`scale` and `zero_point` may be lists along `axis`. `fields` are set on the `TensorT`."""

    dtype: Any = None
    scale: Any = None
    zero_point: Any = 0
    axis: int = 0
    shape: Any = None
    name: str | None = None
    value: Any = None
    fields: dict = field(default_factory=dict)
    serial_number: int = field(default_factory=_serial_numbers.__next__)
    operator: Operator | None = None


class Constant(Tensor):
    """A tensor with `value` in a buffer. Python numbers and lists become int32."""

    def __init__(self, value, scale=None, zero_point=0, axis=0, **attributes):
        value = np.asarray(value, None if isinstance(value, np.ndarray | np.generic) else np.int32)
        attributes.setdefault("shape", value.shape)
        super().__init__(value.dtype, scale, zero_point, axis, value=value, **attributes)


class Input(Constant):
    """An input with the type of `example`, which is its `value` but is not stored in the file."""

    def __init__(self, example, scale=None, zero_point=0, dynamic_axes=(), **attributes):
        super().__init__(example, scale, zero_point, **attributes)
        if dynamic_axes:
            self.fields["shapeSignature"] = [
                -1 if axis in dynamic_axes else size for axis, size in enumerate(self.shape)
            ]


class Variable(Tensor):
    """A tensor that keeps its value across calls, such as the state of an LSTM."""

    def __init__(self, shape, dtype=np.float32, scale=None, zero_point=0):
        super().__init__(dtype, scale, zero_point, shape=shape, fields={"isVariable": True})


@dataclass(eq=False)
class Operator:
    """A builtin operator, or a custom one if `custom_options` is not `None`."""

    name: str
    inputs: list
    outputs: list
    options: dict
    custom_options: bytes | None
    intermediates: list = field(default_factory=list)
    serial_number: int = field(default_factory=_serial_numbers.__next__)


@dataclass(eq=False)
class Subgraph:
    """All that `outputs` and `effects`, which are operators without used results, depend on.

    An option may hold a `Subgraph` instead of its index.
    """

    outputs: list
    inputs: list | None = None
    effects: tuple = ()

    def __post_init__(self):
        reachable = _find_reachable([*self.outputs, *self.effects, *(self.inputs or ())])
        items = sorted(reachable, key=lambda item: item.serial_number)
        self.tensors = [item for item in items if isinstance(item, Tensor)]
        self.operators = [item for item in items if isinstance(item, Operator)]
        if self.inputs is None:
            self.inputs = [tensor for tensor in self.tensors if isinstance(tensor, Input)]


def make_op(code, /, *operands, out=None, custom=None, **options):
    """Return the output of a new operator, or a list of outputs if `out` is a list.

    `out` is a dtype, a `Tensor` or a list of those. It defaults to the first operand's type. With
    `out=[]`, the operator itself is returned. `custom` holds the options of a custom operator.
    """
    inputs = [
        operand if operand is None or isinstance(operand, Tensor) else Constant(operand)
        for operand in operands
    ]
    if out is None:
        out = Tensor(inputs[0].dtype, inputs[0].scale, inputs[0].zero_point)
    output_specs = out if isinstance(out, list) else [out]
    outputs = [spec if isinstance(spec, Tensor) else Tensor(spec) for spec in output_specs]
    operator = Operator(code, inputs, outputs, options, custom)
    for tensor in outputs:
        tensor.operator = operator
    if not outputs:
        return operator
    return outputs if isinstance(out, list) else outputs[0]


def make_subgraph(*outputs):
    """Return the subgraph that computes `outputs`, or the argument if it is a `Subgraph`."""
    return outputs[0] if isinstance(outputs[0], Subgraph) else Subgraph(list(outputs))


def make_model(*outputs, signatures=None):
    """Return a `ModelT` whose first subgraph is `make_subgraph(*outputs)`.

    `signatures` maps a key to a subgraph, its input tensors by name and its output tensors by name.
    """
    signatures = signatures or {}
    model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
    entry_points = [make_subgraph(*outputs), *(subgraph for subgraph, _, _ in signatures.values())]
    subgraphs = list(dict.fromkeys(entry_points))
    for subgraph in subgraphs:  # Encoding a subgraph appends its callees to `subgraphs`.
        model.subgraphs.append(_encode_subgraph(subgraph, model, subgraphs))
    model.signatureDefs = [
        schema.SignatureDefT(
            inputs=_encode_tensor_map(subgraph, named_inputs),
            outputs=_encode_tensor_map(subgraph, named_outputs),
            signatureKey=key,
            subgraphIndex=subgraphs.index(subgraph),
        )
        for key, (subgraph, named_inputs, named_outputs) in signatures.items()
    ]
    return model


def make_file(*outputs, signatures=None):
    return serialize_model(make_model(*outputs, signatures=signatures))


def serialize_model(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def parse_model(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def _find_reachable(roots):
    """Return the tensors and operators that `roots` depend on."""
    reachable = set()
    stack = list(roots)
    while stack:
        item = stack.pop()
        if item is None or item in reachable:
            continue
        reachable.add(item)
        if isinstance(item, Tensor):
            stack.append(item.operator)
        else:
            stack += [*item.inputs, *item.outputs, *item.intermediates]
    return reachable


def _encode_tensor_map(subgraph, named_tensors):
    return [
        schema.TensorMapT(name, subgraph.tensors.index(tensor))
        for name, tensor in named_tensors.items()
    ]


def _encode_subgraph(subgraph, model, subgraphs):
    indices = {tensor: index for index, tensor in enumerate(subgraph.tensors)} | {None: -1}
    return schema.SubGraphT(
        tensors=[_encode_tensor(tensor, indices[tensor], model) for tensor in subgraph.tensors],
        inputs=[indices[tensor] for tensor in subgraph.inputs],
        outputs=[indices[tensor] for tensor in subgraph.outputs],
        operators=[
            _encode_operator(operator, indices, model, subgraphs) for operator in subgraph.operators
        ],
    )


def _encode_tensor(tensor, index, model):
    is_type_name = isinstance(tensor.dtype, str)
    type_name = tensor.dtype if is_type_name else np.dtype(tensor.dtype).name.upper()
    type_name = type_name.replace("OBJECT", "STRING")
    table = schema.TensorT(
        shape=list(tensor.shape or ()),
        type=getattr(schema.TensorType, type_name),
        name=f"t{index}" if tensor.name is None else tensor.name,
        hasRank=tensor.shape is not None,
    )
    if tensor.scale is not None:
        scales = np.ravel(tensor.scale).astype(np.float32)
        zero_points = np.broadcast_to(tensor.zero_point, scales.shape).astype(np.int64)
        table.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=zero_points, quantizedDimension=tensor.axis
        )
    if tensor.value is not None and not isinstance(tensor, Input):
        table.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(np.frombuffer(_encode_value(tensor.value), np.uint8)))
    vars(table).update(tensor.fields)
    return table


def _encode_value(value):
    """An object array of `bytes` is encoded as a count, the offsets and the strings."""
    if not value.dtype.hasobject:
        return value.tobytes()
    offsets = itertools.accumulate(map(len, value.flat), initial=4 * (value.size + 2))
    return np.int32([value.size, *offsets]).tobytes() + b"".join(value.flat)


def _encode_operator(operator, tensor_indices, model, subgraphs):
    model.operatorCodes.append(_encode_operator_code(operator))
    table = schema.OperatorT(
        opcodeIndex=len(model.operatorCodes) - 1,
        inputs=[tensor_indices[tensor] for tensor in operator.inputs],
        outputs=[tensor_indices[tensor] for tensor in operator.outputs],
        intermediates=[tensor_indices[tensor] for tensor in operator.intermediates],
        customOptions=None if operator.custom_options is None else list(operator.custom_options),
    )
    options = dict(operator.options)
    for name, value in operator.options.items():
        if isinstance(value, Subgraph):
            if value not in subgraphs:
                subgraphs.append(value)
            options[name] = subgraphs.index(value)
    _set_builtin_options(table, operator.name, options)
    return table


def _encode_operator_code(operator):
    is_custom = operator.custom_options is not None
    builtin_code = getattr(schema.BuiltinOperator, "CUSTOM" if is_custom else operator.name)
    return schema.OperatorCodeT(
        deprecatedBuiltinCode=min(builtin_code, _MAX_DEPRECATED_BUILTIN_CODE),
        customCode=operator.name if is_custom else None,
        version=2 if operator.name == "BROADCAST_TO" else 1,  # LiteRT lacks its version 1.
        builtinCode=builtin_code,
    )


def _set_builtin_options(table, operator_name, options):
    """Store `options` in whichever of the two options unions has the operator's class."""
    prefix = _OPTIONS_PREFIXES.get(operator_name, operator_name).replace("_", "")
    for suffix in "", "2":
        for class_name, type_id in vars(getattr(schema, f"BuiltinOptions{suffix}")).items():
            if class_name.lower() == f"{prefix}Options".lower():
                options_class = getattr(schema, f"{class_name}T")
                setattr(table, f"builtinOptions{suffix}Type", type_id)
                setattr(table, f"builtinOptions{suffix}", options_class(**options))
                return
    assert not options, f"{operator_name} has no options class, but received {options}"
