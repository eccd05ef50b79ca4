"""Readers of control-flow operators and of the operators on resource variables."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Final

import tflite

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.nested import NestedSource, infer_loop_types, is_constant, join_branch_types
from ulna.formats.tflite.context import ImportContext, NodeContext, Reader
from ulna.formats.tflite.model import Operator, Subgraph
from ulna.formats.tflite.subgraph import import_subgraph
from ulna.ir.guards import NotStaticError
from ulna.ir.nodes import Constant, Input, Node, unpack_tuple
from ulna.ir.source import Subgraph as IrSubgraph
from ulna.ir.types import TensorType
from ulna.ops.control import If, While, to_bool


class SubgraphSource(NestedSource):
    """A branch or a loop subgraph that embeds `constants`, which are keyed by input index.

    Its inputs are the other operands, followed by the variables. Its results are the subgraph's
    outputs whose index is not in `omitted_outputs`, followed by the next values of the variables.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        parent: ImportContext,
        constants: Mapping[int, Node],
        types: Sequence[TensorType],
        omitted_outputs: Collection[int] = (),
    ) -> None:
        self._subgraph = subgraph
        self._constants = constants
        self._file = parent.file
        self._variables = list(parent.state)
        self._output_tensors = [
            tensor for index, tensor in enumerate(subgraph.outputs) if index not in omitted_outputs
        ]
        result_count = len(self._output_tensors) + len(self._variables)
        super().__init__(types, [str(index) for index in range(result_count)])

    def read(self, inputs: Sequence[Input], output_names: Sequence[str]) -> list[Node]:
        operand_count = len(inputs) - len(self._variables)
        state = dict(zip(self._variables, inputs[operand_count:], strict=True))
        import_context = ImportContext(self._file, state)
        operands = _insert_constants(self._constants, inputs[:operand_count])
        outputs = import_subgraph(import_context, self._subgraph, operands, self._output_tensors)
        return import_context.finalize_outputs(outputs)


def read_if(context: NodeContext) -> list[Node]:
    """If the condition depends only on constants and shapes, the selected branch is inlined."""
    import_context = context.import_context
    then_branch, else_branch = _get_callees(context)
    condition, *operands = context.get_operands()
    with suppress(NotStaticError):
        branch = then_branch if to_bool(context.get_constant(0)) else else_branch
        return import_subgraph(import_context, branch, operands, branch.outputs)
    constants = {
        index: operand
        for index, operand in enumerate(operands)
        if is_constant(operand, import_context.folder)
    }
    arguments = _collect_arguments(operands, constants, import_context)
    argument_types = [argument.type for argument in arguments]
    sources = [
        SubgraphSource(subgraph, import_context, constants, argument_types)
        for subgraph in (then_branch, else_branch)
    ]
    op = If(join_branch_types(sources), *map(IrSubgraph, sources))
    return _store_variables(unpack_tuple(op(condition, *arguments)), import_context)


def read_while(context: NodeContext) -> list[Node]:
    """A loop with a small static trip count is unrolled."""
    import_context = context.import_context
    condition, body = _get_callees(context)
    operands = context.get_operands()
    if len(condition.outputs) != 1 or not len(body.inputs) == len(body.outputs) == len(operands):
        raise ModelError(
            f"the condition has {len(condition.outputs)} outputs, and the body has"
            f" {len(body.inputs)} inputs and {len(body.outputs)} outputs; a loop with"
            f" {len(operands)} operands requires 1, {len(operands)} and {len(operands)}"
        )
    if (results := _try_unroll_loop(import_context, condition, body, operands)) is not None:
        return results
    # Converters pass weights as loop-carried values that the body returns unchanged.
    constants = {
        index: operand
        for index, operand in enumerate(operands)
        if body.inputs[index] is body.outputs[index] and is_constant(operand, import_context.folder)
    }

    def make_body_source(types: Sequence[TensorType]) -> SubgraphSource:
        return SubgraphSource(body, import_context, constants, types, omitted_outputs=constants)

    arguments = _collect_arguments(operands, constants, import_context)
    argument_types = [argument.type for argument in arguments]
    body_source, carried_types, _ = infer_loop_types(make_body_source, argument_types)
    condition_source = SubgraphSource(condition, import_context, constants, carried_types)
    condition_source.infer_result_types()  # Report errors at load, and not at the first call.
    op = While(tuple(carried_types), IrSubgraph(condition_source), IrSubgraph(body_source))
    results = _store_variables(unpack_tuple(op(*arguments)), import_context)
    return _insert_constants(constants, results)


def read_stablehlo_composite(context: NodeContext) -> list[Node]:
    (decomposition,) = _get_callees(context)
    operands = context.get_operands()
    return import_subgraph(context.import_context, decomposition, operands, decomposition.outputs)


def read_call_once(context: NodeContext) -> list[Node]:
    """The subgraph has already been evaluated, to compute the initial values of the variables."""
    return []


def read_var_handle(context: NodeContext) -> Node:
    """A handle is represented as a string constant that holds the resource's name."""
    return Constant(get_resource_name(context.operator))


def read_read_variable(context: NodeContext) -> Node:
    name = _resolve_handle(context)
    import_context = context.import_context
    if name in import_context.state:
        return import_context.state[name]
    if name not in import_context.file.constant_resources:
        raise ModelError(f"the variable {name} is read, but is never assigned a value")
    return Constant(import_context.file.constant_resources[name])


def read_assign_variable(context: NodeContext) -> list[Node]:
    name = _resolve_handle(context)
    import_context = context.import_context
    if name not in import_context.state and not import_context.is_initializer:
        raise UnsupportedError(f"the variable {name} is assigned, but has no initial value")
    import_context.state[name] = context.get_operand(1)
    return []


def get_resource_name(var_handle: Operator) -> str:
    """Return a name that is unique to the container and shared name of a `VAR_HANDLE`."""
    options = var_handle.get_options(tflite.VarHandleOptions)
    return repr((options.Container() or b"", options.SharedName() or b""))


def _resolve_handle(context: NodeContext) -> str:
    """Return the name of the resource that operand 0 refers to."""
    handle = context.get_operand(0)
    if handle.dtype.kind != "U":
        raise ModelError(f"input 0 must be the handle of a variable, but is {handle.type}")
    return str(context.get_constant(0).item())


def _try_unroll_loop(
    import_context: ImportContext, condition: Subgraph, body: Subgraph, values: list[Node]
) -> list[Node] | None:
    """Return the loop's results, or `None` if its trip count is dynamic or exceeds the budget."""
    initial_state = dict(import_context.state)
    while import_context.unroll_budget > len(body.operators):
        (predicate,) = import_subgraph(import_context, condition, values, condition.outputs)
        if not is_constant(predicate, import_context.folder):
            break
        if not to_bool(import_context.folder.fold_to_array(predicate)):
            return values
        import_context.unroll_budget -= 1  # A body without operators must exhaust the budget too.
        values = import_subgraph(import_context, body, values, body.outputs)
    import_context.state = initial_state
    return None


def _get_callees(context: NodeContext) -> list[Subgraph]:
    model = context.import_context.file.model
    return [model.get_subgraph(index) for index in context.operator.callee_indices]


def _collect_arguments(
    operands: Sequence[Node], constants: Mapping[int, Node], import_context: ImportContext
) -> list[Node]:
    """Return the run-time arguments of a `SubgraphSource`."""
    arguments = [operand for index, operand in enumerate(operands) if index not in constants]
    return [*arguments, *import_context.state.values()]


def _insert_constants(constants: Mapping[int, Node], values: Sequence[Node]) -> list[Node]:
    """Return `values` with each of `constants` inserted at its index."""
    remaining_values = iter(values)
    count = len(constants) + len(values)
    return [constants.get(index) or next(remaining_values) for index in range(count)]


def _store_variables(results: list[Node], import_context: ImportContext) -> list[Node]:
    """Assign the trailing `results` of a branch or loop to the variables, and return the others."""
    output_count = len(results) - len(import_context.state)
    import_context.state = dict(zip(import_context.state, results[output_count:], strict=True))
    return results[:output_count]


READERS: Final[Mapping[str, Reader]] = {
    "ASSIGN_VARIABLE": read_assign_variable,
    "CALL_ONCE": read_call_once,
    "IF": read_if,
    "READ_VARIABLE": read_read_variable,
    "STABLEHLO_COMPOSITE": read_stablehlo_composite,
    "VAR_HANDLE": read_var_handle,
    "WHILE": read_while,
}
