"""Compiles every specialization that a `.ulna` file needs, since none can be added later."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import numpy as np

from ulna._diagnostics import log_warning
from ulna.compiler.specialization import Specialization, are_guards_satisfied
from ulna.errors import LimitError, ModelError, ShapeError, UnsupportedError
from ulna.ir.dims import Call, Expr, OpCall, format_input_value_name
from ulna.ir.source import Signature
from ulna.ir.types import DType, TensorSpec
from ulna.runtime.compiled_file import CompiledModel
from ulna.runtime.input_validation import override_shapes
from ulna.runtime.origin import FileOrigin, Shapes, open_origin
from ulna.runtime.precompiled import are_shapes_compatible
from ulna.runtime.settings import BackendList
from ulna.runtime.specializer import Specializer
from ulna.tools.aot.storage import list_nested_specializations, validate_storable

MAX_BRANCH_COMBINATIONS: Final = 64


def compile_model(
    origin: FileOrigin, shape_sets: Sequence[Shapes], backend_list: BackendList
) -> CompiledModel:
    """Compile for each of `shape_sets`, and then for the declared shapes if they include those."""
    if not shape_sets:
        specializer = Specializer(origin, backend_list, 0)
        specializations = _compile_branches(specializer)
        return CompiledModel(specializer.signature, specializations)
    signature = open_origin(origin).signature
    input_sets = [override_shapes(signature.inputs, shapes) for shapes in shape_sets]
    specializations = []
    for shapes in shape_sets:
        specializer = Specializer(origin._replace(shapes=shapes), backend_list, 0)
        specializations += _compile_branches(specializer)
    if signature.inputs in input_sets:
        return CompiledModel(signature, specializations)
    if all(_is_within_declared_shapes(inputs, signature.inputs) for inputs in input_sets):
        try:
            specializations += _compile_branches(Specializer(origin, backend_list, 0))
        except (ShapeError, UnsupportedError) as error:
            log_warning("only the requested shapes are compiled: %s", str(error).splitlines()[0])
        else:
            return CompiledModel(signature, specializations)
    return CompiledModel(_merge_shapes(signature, input_sets, specializations), specializations)


def _compile_branches(specializer: Specializer) -> list[Specialization]:
    """Compile a specialization for each combination of the branches that input values select."""
    specializations: list[Specialization] = []
    worklist: list[Mapping[int, int]] = [{}]
    while worklist:
        input_values = worklist.pop()
        if any(_accepts_values(specialization, input_values) for specialization in specializations):
            continue
        if len(specializations) == MAX_BRANCH_COMBINATIONS:
            raise LimitError(
                f"input values select more than {MAX_BRANCH_COMBINATIONS} combinations of branches"
            )
        try:
            specialization = specializer.compile_generic(input_values)
        except ModelError:
            if not specializations:
                raise
            continue  # The branch rejects these shapes, so `load` could not run it either.
        validate_storable(specialization)
        _warn_about_deferred_subgraphs(specialization)
        specializations.append(specialization)
        worklist += _vary_input_values(specialization, input_values)
    return specializations[::-1]  # The last one describes the model, as it does after `load`.


def _accepts_values(specialization: Specialization, input_values: Mapping[int, int]) -> bool:
    """Test the guards that depend on nothing but input values, which default to 1."""
    bindings = {
        format_input_value_name(index): input_values.get(index, 1)
        for index in specialization.selectors
    }
    return are_guards_satisfied(specialization.guards, bindings)


def _vary_input_values(
    specialization: Specialization, input_values: Mapping[int, int]
) -> Iterator[Mapping[int, int]]:
    """Yield copies of `input_values` in which one value is at or next to a constant of a guard."""
    for guard in specialization.guards:
        constants = {0, *_collect_constants(guard.value)}
        candidates = {
            sign * constant + delta
            for constant in constants
            for sign in (-1, 1)
            for delta in (-1, 0, 1)
        }
        for symbol in sorted(guard.value.symbols, key=str):
            if (index := symbol.input_index) is not None:
                value_range = _get_value_range(specialization.inputs[index].dtype)
                for value in sorted(candidates):
                    if value in value_range:
                        yield {**input_values, index: value}


def _collect_constants(value: object) -> Iterator[int]:
    match value:
        case Expr(terms):
            for atoms, coefficient in terms:
                yield coefficient
                for atom in atoms:
                    yield from _collect_constants(atom)
        case Call(_, left, right):
            yield from (*_collect_constants(left), *_collect_constants(right))
        case OpCall(_, operands):
            for operand in operands:
                yield from _collect_constants(operand)
        case int() | float() if np.isfinite(float(value)):
            yield int(value)


def _get_value_range(dtype: DType) -> range:
    if dtype.kind == "b":
        return range(2)
    limits = np.iinfo(dtype)
    return range(limits.min, limits.max + 1)


def _warn_about_deferred_subgraphs(specialization: Specialization) -> None:
    nested = list_nested_specializations(specialization)
    if any(subgraph.specialization is None for item in nested for subgraph in item.subgraphs):
        log_warning(
            "a branch or a loop body cannot be compiled for inputs of type %s; a call that reaches"
            " it raises InputError",
            ", ".join(map(str, specialization.inputs)),
        )


def _is_within_declared_shapes(
    inputs: Sequence[TensorSpec], declared_inputs: Sequence[TensorSpec]
) -> bool:
    return all(
        declared.opaque or are_shapes_compatible(spec.shape, declared.shape)
        for spec, declared in zip(inputs, declared_inputs, strict=True)
    )


def _merge_shapes(
    signature: Signature,
    input_sets: Sequence[Sequence[TensorSpec]],
    specializations: Sequence[Specialization],
) -> Signature:
    """Return `signature` with the shapes of `specializations`, dynamic wherever they differ."""
    inputs = tuple(
        _merge_spec(spec, [inputs[index].shape for inputs in input_sets])
        for index, spec in enumerate(input_sets[0])
    )
    outputs = tuple(
        _merge_spec(spec, [item.output_types[index].shape for item in specializations])
        for index, spec in enumerate(signature.outputs)
    )
    return dataclasses.replace(signature, inputs=inputs, outputs=outputs)


def _merge_spec(spec: TensorSpec, shapes: Sequence[Sequence[object]]) -> TensorSpec:
    if len(set(map(len, shapes))) > 1:
        return dataclasses.replace(spec, shape=(), opaque=True)
    shape = tuple(
        dims[0] if isinstance(dims[0], int) and len(set(dims)) == 1 else f"{spec.name}_{axis}"
        for axis, dims in enumerate(zip(*shapes, strict=True))
    )
    return dataclasses.replace(spec, shape=shape)
