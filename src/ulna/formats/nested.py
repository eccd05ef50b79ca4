"""Type inference for the subgraphs of control-flow ops: branches and loop bodies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set
from functools import reduce

import numpy as np

from ulna.errors import ModelError, ShapeError
from ulna.ir.dims import Dim, Symbol, collect_symbols, make_data_dependent_dim
from ulna.ir.graph import sort_topologically
from ulna.ir.guards import record_guards
from ulna.ir.nodes import Input, Node
from ulna.ir.source import Signature
from ulna.ir.types import OpaqueType, TensorSpec, TensorType
from ulna.ops.folding import ConstantFolder
from ulna.ops.sequences import join_types


class NestedSource(ABC):
    """A `Source` for a subgraph whose inputs have `types` and whose output names are `outputs`."""

    def __init__(self, types: Sequence[TensorType], outputs: Sequence[str]) -> None:
        self.types = types
        self.outputs = outputs

    @abstractmethod
    def read(self, inputs: Sequence[Input], output_names: Sequence[str]) -> Sequence[Node]:
        """Import the subgraph, as `Source.read` does."""

    @property
    def signature(self) -> Signature:
        inputs = tuple(_make_spec(node.name, node.type) for node in self._make_inputs())
        unknown_type = OpaqueType((), np.dtype(object))
        return Signature(inputs, tuple(_make_spec(name, unknown_type) for name in self.outputs))

    def infer_result_types(self) -> list[TensorType]:
        """Return types that hold for every call.

        The subgraph may never run, so its guards are not passed on to the enclosing graph.
        """
        with record_guards({}) as guards:
            results = self.read(self._make_inputs(), self.outputs)
        # Dimensions that were assumed to be equal may instead broadcast at run time.
        guarded_symbols = collect_symbols(guard.value for guard in guards if guard.relation == "==")
        input_symbols = collect_symbols(dim for type in self.types for dim in type.shape)
        return [_generalize_type(node.type, input_symbols - guarded_symbols) for node in results]

    def _make_inputs(self) -> list[Input]:
        return [Input(f"input{index}", type) for index, type in enumerate(self.types)]


def is_constant(node: Node, folder: ConstantFolder) -> bool:
    """Return whether `node` depends on no input data or shape, so that a subgraph can embed it."""
    return folder.is_foldable(node) and not any(
        collect_symbols([*ancestor.shape, *ancestor.op.get_dynamic_dims()])
        for ancestor in sort_topologically([node])
    )


def join_branch_types(branches: Sequence[NestedSource]) -> tuple[TensorType, ...]:
    """Return result types that cover every branch that can run on its operands' types."""
    branch_types = []
    errors = []
    for branch in branches:
        try:
            branch_types.append(branch.infer_result_types())
        except ShapeError as error:  # This is an error only if the branch is taken.
            errors.append(error)
    if not branch_types:
        raise errors[0]
    return tuple(reduce(join_types, types) for types in zip(*branch_types, strict=True))


def infer_loop_types[Body: NestedSource](
    make_body: Callable[[list[TensorType]], Body], carried_types: list[TensorType]
) -> tuple[Body, list[TensorType], list[TensorType]]:
    """Widen the loop-carried types until they reach a fixed point.

    Return the body for those types, the types, and the types of the body's other results.
    """
    widened_dims: set[Dim] = set()
    carried_count = len(carried_types)
    while True:
        body = make_body(carried_types)
        result_types = body.infer_result_types()
        if len(result_types) < carried_count:
            raise ModelError(
                f"the loop body has {len(result_types)} results, which is fewer than its"
                f" {carried_count} loop-carried values"
            )
        widened_types = [
            _widen_type(old_type, new_type, widened_dims)
            for old_type, new_type in zip(carried_types, result_types[:carried_count], strict=True)
        ]
        if widened_types == carried_types:
            return body, carried_types, result_types[carried_count:]
        carried_types = widened_types


def _generalize_type(type: TensorType, valid_symbols: Set[Symbol]) -> TensorType:
    """Replace each dimension that uses a symbol outside `valid_symbols` by a data-dependent one."""
    if isinstance(type, OpaqueType):
        return type
    shape = [
        dim if collect_symbols([dim]) <= valid_symbols else make_data_dependent_dim()
        for dim in type.shape
    ]
    return type.with_shape(*shape)


def _widen_type(old_type: TensorType, new_type: TensorType, widened_dims: set[Dim]) -> TensorType:
    """Join the types, but keep the dimensions in `widened_dims`, which already cover any size."""
    joined_type = join_types(old_type, new_type)
    if isinstance(joined_type, OpaqueType):
        return joined_type
    shape = [
        old_dim if old_dim in widened_dims else joined_dim
        for old_dim, joined_dim in zip(old_type.shape, joined_type.shape, strict=True)
    ]
    dim_pairs = zip(old_type.shape, shape, strict=True)
    widened_dims.update(dim for old_dim, dim in dim_pairs if dim != old_dim)
    return joined_type.with_shape(*shape)


def _make_spec(name: str, type: TensorType) -> TensorSpec:
    shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in type.shape)
    return TensorSpec(name, shape, type.dtype, opaque=isinstance(type, OpaqueType))
