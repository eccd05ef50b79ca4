"""Presents a stateless `Engine` as a LiteRT subgraph, whose indexed tensors hold values."""

import math
import operator
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, Final

import numpy as np

from ulna._limits import limits
from ulna.backends.protocol import RunFunction
from ulna.compat.errors import CompatRuntimeError, CompatValueError, translate_errors
from ulna.compat.litert.context import ModelContext
from ulna.compat.litert.model_info import TensorDetails, TensorInfo, read_constant
from ulna.compiler.specialization import Step
from ulna.errors import ShapeError, UlnaError
from ulna.ir.dims import DimBindings, DimEvaluator, collect_symbols
from ulna.ir.types import Array, OpaqueType, TensorType
from ulna.runtime.engine import Engine
from ulna.runtime.input_validation import to_contiguous_array
from ulna.runtime.origin import FileOrigin

_MAX_INDIVIDUAL_INTERMEDIATES: Final = 8
"""Once a program reads more intermediate tensors, one specialization outputs all of them."""

type _DeclaredShape = tuple[int | None, ...]
"""A shape with `None` for each dynamic dimension."""


class Subgraph:
    """Subgraph `index` of a file. Each except the first is imported through `signature_key`."""

    def __init__(self, context: ModelContext, index: int, signature_key: str | None) -> None:
        self._context = context
        self._values = context.values
        self._index = index
        self._signature_key = signature_key
        self._info = context.info.subgraphs[index]
        tensors, inputs, outputs, _ = self._info
        self._inputs = {tensors[index].unique_name: index for index in inputs}
        self._outputs = [(tensors[index].unique_name, index) for index in outputs]
        if signature_key is not None:
            signature = context.info.signatures[signature_key]
            self._inputs = signature.inputs
            self._outputs = list(signature.outputs.items())
        self._input_shapes = {index: tensors[index].shape for index in inputs}
        self._shape_overrides: dict[str, _DeclaredShape] = {}
        self._engine: Engine | None = None
        self._intermediates: list[int] = []
        """The indices of the intermediate tensors that each call also outputs."""
        self._viewed_keys: set[Hashable] = set()
        self._run: RunFunction | None = None
        self._operand_keys: list[Hashable] = []
        self._result_keys: list[Hashable] = []
        self._last_operands: list[Array] | None = None
        self.steps: Sequence[Step] = ()
        """The steps that the last call of `allocate_tensors` selected."""

    def get_tensor_details(self, index: int) -> TensorDetails:
        tensor = self._get_tensor_info(index)
        value = self._values.get((self._index, index))
        shape = self._input_shapes.get(index, tensor.shape if value is None else value.shape)
        return tensor.make_details(index, shape)

    def resize_input(self, index: int, shape: tuple[int, ...], *, strict: bool = False) -> None:
        """A static dimension becomes dynamic when it changes, so later sizes compile nothing."""
        if index not in self._input_shapes:
            raise CompatRuntimeError(
                f"tensor {index} is not one of the inputs {list(self._input_shapes)}"
            )
        if shape == self._input_shapes[index]:
            return
        shape_signature = self._get_tensor_info(index).shape_signature
        file_shape = tuple(size if size >= 0 else None for size in shape_signature)
        if min(shape, default=0) < 0 or (
            strict and _generalize_shape(file_shape, shape) != file_shape
        ):
            raise CompatRuntimeError(
                f"input {index} has the shape signature {shape_signature},"
                f" and cannot be resized to {shape}"
            )
        for name in (name for name, input_index in self._inputs.items() if input_index == index):
            declared_shape = self._shape_overrides.get(name, file_shape)
            generalized_shape = _generalize_shape(declared_shape, shape)
            if generalized_shape != declared_shape:
                self._shape_overrides[name] = generalized_shape
                self._engine = None
        self._input_shapes[index] = shape
        self._release_tensors()

    def allocate_tensors(self) -> None:
        """Compile for the current input shapes, and zero the tensors, unless that is done."""
        if self._run:
            return
        with translate_errors(CompatRuntimeError, f"cannot run {self._context.file.name}"):
            self._engine = self._engine or self._create_engine()
            for index, shape in self._input_shapes.items():
                self._values[self._index, index] = _make_zeros(shape, self._get_tensor_info(index))
            signature = self._engine.signature
            for key, initial_value in zip(signature.variables, signature.state, strict=True):
                self._values.setdefault(key, initial_value.copy())
            self.reset_variables()
            self._operand_keys = [(self._index, index) for index in self._inputs.values()]
            self._operand_keys += signature.variables
            operands = [self._values[key] for key in self._operand_keys]
            specialization, dim_bindings = self._engine.get_specialization(operands)
            self.steps = specialization.steps
            output_types = zip(self._outputs, specialization.output_types, strict=False)
            for (_, index), output_type in output_types:
                tensor = self._get_tensor_info(index)
                shape = _compute_output_shape(output_type, dim_bindings, tensor)
                self._values.setdefault((self._index, index), _make_zeros(shape, tensor))
            self._bind_outputs(operands, self._intermediates)

    def reset_variables(self) -> None:
        """Reset the subgraph's variable tensors, but not resource variables, as LiteRT does."""
        if self._engine:
            signature = self._engine.signature
            for key, initial_value in zip(signature.variables, signature.state, strict=True):
                if self._is_local_key(key):
                    self._store_value(key, initial_value.copy())

    def invoke(self) -> None:
        if self._run is None:
            raise CompatRuntimeError("call allocate_tensors() first, and again after each resize")
        values = self._values
        viewed_keys = self._viewed_keys
        operands = [
            values[key].copy() if key in viewed_keys else values[key] for key in self._operand_keys
        ]
        try:
            results = self._run(*operands)
        except UlnaError as error:
            raise CompatRuntimeError(str(error)) from error
        self._last_operands = operands
        for key, result in zip(self._result_keys, results, strict=True):
            self._store_value(key, result)

    def set_tensor(self, index: int, value: Any) -> None:
        """Store a copy of `value`, which must have the tensor's current shape and dtype."""
        key = self._index, index
        array = np.array(value, order="C")
        current = self._values.get(key)
        if current is None:
            reason = "the tensor is not an input" if self._run else "call allocate_tensors() first"
            raise CompatValueError(f"cannot set {self._describe_tensor(index)}: {reason}")
        if current.dtype.hasobject:
            from ulna.ops.byte_strings import encode_strings  # Most models have no strings.

            with translate_errors(CompatValueError, f"cannot set {self._describe_tensor(index)}"):
                array = encode_strings(array)
        elif array.dtype != current.dtype:
            array = to_contiguous_array(array)  # The dtypes may differ only in byte order.
        if array.dtype != current.dtype or array.shape != current.shape:
            raise CompatValueError(
                f"cannot set {self._describe_tensor(index)}: the value must be"
                f" {TensorType(current.shape, current.dtype)},"
                f" but is {TensorType(array.shape, array.dtype)}"
            )
        self._store_value(key, array)

    def get_tensor(self, index: int) -> Array:
        """Return the value of any tensor, without a copy."""
        value = self._values.get((self._index, index))
        if value is not None:
            return value
        with translate_errors(CompatValueError, f"cannot get {self._describe_tensor(index)}"):
            if self._get_tensor_info(index).is_constant:
                return read_constant(self._context.content, self._index, index)
            return self._recompute_intermediate(operator.index(index))

    def get_view(self, index: int) -> Array:
        """Return a view that reflects later calls and assignments, until a resize."""
        key = self._index, index
        value = self.get_tensor(index)
        if key in self._values and key not in self._viewed_keys:
            value = value.copy()  # `_last_operands` may reference the original array.
            self._values[key] = value
            self._viewed_keys.add(key)
        return value.view()

    def _get_tensor_info(self, index: int) -> TensorInfo:
        tensors = self._info.tensors
        if not 0 <= index < len(tensors):
            raise CompatValueError(
                f"tensor index {index} is out of range: the subgraph has {len(tensors)} tensors"
            )
        return tensors[index]

    def _describe_tensor(self, index: int) -> str:
        return f"tensor {index}, {self._get_tensor_info(index).name!r}"

    def _is_local_key(self, key: Hashable) -> bool:
        return isinstance(key, tuple) and key[0] == self._index

    def _store_value(self, key: Hashable, array: Array) -> None:
        if key in self._viewed_keys and self._values[key].shape == array.shape:
            self._values[key][...] = array
        else:
            self._values[key] = array

    def _release_tensors(self) -> None:
        self._run = None
        self._last_operands = None
        self._viewed_keys.clear()
        for key in list(filter(self._is_local_key, self._values)):
            del self._values[key]

    def _create_engine(self) -> Engine:
        origin = FileOrigin(
            self._context.file,
            signature=self._signature_key,
            shapes=dict(self._shape_overrides),
            shares_variables=self._context.info.shares_variables,
        )
        engine = Engine(origin, self._context.backend_list)
        with suppress(ShapeError):  # The model may accept the current sizes, but not all sizes.
            engine.get_generic_specialization()
        return engine

    def _bind_outputs(self, operands: Sequence[Array], intermediates: list[int]) -> RunFunction:
        """Make later calls compute the tensors `intermediates` in addition to the outputs."""
        assert self._engine
        outputs = self._outputs + [
            (self._get_tensor_info(index).unique_name, index) for index in intermediates
        ]
        output_names = tuple(name for name, _ in outputs) if intermediates else None
        self._run = self._engine.get_run_function(operands, output_names)
        self._intermediates = intermediates
        self._result_keys = [(self._index, index) for _, index in outputs]
        self._result_keys += self._engine.signature.variables
        return self._run

    def _recompute_intermediate(self, index: int) -> Array:
        """Return the value that tensor `index` had in the last call, by repeating that call."""
        operands = self._last_operands
        if operands is None:
            raise CompatValueError("the tensor has no value before allocate_tensors() and invoke()")
        intermediates = [*self._intermediates, index]
        if len(intermediates) > _MAX_INDIVIDUAL_INTERMEDIATES:
            output_indices = {output_index for _, output_index in self._outputs}
            intermediates = sorted({*intermediates, *self._info.computed} - output_indices)
        results = self._bind_outputs(operands, intermediates)(*operands)
        for key, result in zip(self._result_keys, results, strict=True):
            self._values.setdefault(key, result)
        return self._values[self._index, index]


def create_subgraphs(context: ModelContext) -> list[Subgraph]:
    """Return a `Subgraph` for each one in the file. Nothing is compiled yet."""
    signature_keys = {
        signature.subgraph_index: key
        for key, signature in context.info.signatures.items()
        if signature.subgraph_index
    }
    indices = range(len(context.info.subgraphs))
    return [Subgraph(context, index, signature_keys.get(index)) for index in indices]


def _generalize_shape(declared_shape: _DeclaredShape, shape: tuple[int, ...]) -> _DeclaredShape:
    """Return `declared_shape` with a dynamic dimension wherever `shape` differs from it."""
    if len(declared_shape) != len(shape):
        return (None,) * len(shape)
    dims = zip(declared_shape, shape, strict=True)
    return tuple(size if declared_size == size else None for declared_size, size in dims)


def _compute_output_shape(
    output_type: TensorType, dim_bindings: DimBindings, tensor: TensorInfo
) -> tuple[int, ...]:
    """An output whose shape depends on the data has the file's shape until the first call."""
    symbols = collect_symbols(output_type.shape)
    is_bound = all(symbol.name in dim_bindings for symbol in symbols)
    if isinstance(output_type, OpaqueType) or not is_bound:
        return tensor.shape
    return DimEvaluator(dim_bindings).evaluate_shape(output_type.shape)


def _make_zeros(shape: tuple[int, ...], tensor: TensorInfo) -> Array:
    """Return an array of zeros, or of empty strings."""
    shape = tuple(max(int(size), 0) for size in shape)
    byte_count = math.prod(shape) * tensor.dtype.itemsize
    limits.enforce("memory", byte_count, f"the size of {tensor.name!r} in bytes")
    return np.full(shape, b"", object) if tensor.is_string else np.zeros(shape, tensor.dtype)
