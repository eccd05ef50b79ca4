"""The reference backend: an interpreter that evaluates each op's NumPy definition in order."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulna._limits import limits
from ulna.backends.protocol import Options, RunFunction, Task, TraceEvent, Value
from ulna.errors import LimitError, ModelError
from ulna.ir.dims import Dim, DimBindings, DimEvaluator, collect_symbols
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Node, Op, TupleGetItem
from ulna.ir.sequence import convert_to_list, convert_to_shared, copy_value
from ulna.ir.types import Array, OpaqueType, TensorType


class Instruction(NamedTuple):
    """Applies `op` to the values at the indices `operands`, and then releases `dead_values`."""

    op: Op
    operands: tuple[int, ...]
    dead_values: tuple[int, ...]
    task_index: int
    result_bytes: Dim
    has_opaque_operand: bool

    def bind_op(self, evaluator: DimEvaluator) -> Callable[..., Value]:
        """Return the op's function, which gets sequences in the representation that it accepts."""
        compute = self.op.resolve_dims(evaluator).evaluate
        if not self.has_opaque_operand:
            return compute
        convert = convert_to_shared if self.op.accepts_shared_sequences else convert_to_list
        return lambda *operands: compute(*map(convert, operands))


@dataclass(frozen=True)
class Interpreter:
    """Values are indexed in this order: constants, inputs, and the result of each instruction."""

    constants: tuple[Array, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    output_types: tuple[TensorType, ...]

    def bind(
        self, dim_bindings: DimBindings, trace_events: list[TraceEvent] | None = None
    ) -> RunFunction:
        evaluator = DimEvaluator(dim_bindings)
        output_shapes = [
            evaluator.evaluate_shape(output.shape)
            if _are_bound(output.shape, dim_bindings)
            else None
            for output in self.output_types
        ]
        for instruction in self.instructions:
            if _are_bound([instruction.result_bytes], dim_bindings):
                result_bytes = evaluator(instruction.result_bytes)
                limits.enforce("memory", result_bytes, "a tensor's size in bytes")
        schedule = [
            (step.bind_op(evaluator), step.operands, step.dead_values, step.task_index)
            for step in self.instructions
        ]

        def run(*inputs: Array) -> list[Array]:
            values: list[Value] = [*self.constants, *inputs]
            with np.errstate(all="ignore"):  # NaN and infinity are valid results.
                for compute, operands, dead_values, task_index in schedule:
                    start = time.perf_counter()
                    try:
                        values.append(compute(*[values[index] for index in operands]))
                    except MemoryError as error:
                        raise LimitError(f"step {task_index} ran out of memory: {error}") from error
                    except (TypeError, ValueError, OverflowError) as error:
                        # NumPy decides which dtypes and values it supports.
                        message = f"step {task_index} cannot take its operands: {error}"
                        raise ModelError(message) from error
                    for index in dead_values:
                        values[index] = None
                    if trace_events is not None:
                        trace_events.append(TraceEvent(task_index, 0, start, time.perf_counter()))
            # A result may be a view of an input, a constant or another output.
            outputs = [copy_value(values[index]) for index in self.outputs]
            _check_outputs(outputs, self.output_types, output_shapes)
            return outputs

        return run


@dataclass(frozen=True)
class ReferencePlan:
    """One task per node, which includes the `TupleGetItem` nodes that read its result."""

    graph: Graph

    @cached_property
    def tasks(self) -> Sequence[Task]:
        groups: dict[Node, list[Node]] = {}
        for node in self.graph.nodes:
            producer = node.inputs[0] if isinstance(node.op, TupleGetItem) else node
            groups.setdefault(producer, []).append(node)
        return [Task(nodes, nodes[0].op.label) for nodes in groups.values()]

    def __str__(self) -> str:
        from ulna.ir.printer import format_graph

        return format_graph(self.graph)


class ReferenceBackend:
    """Supports every node. Its results define the semantics that other backends must match."""

    name = "reference"
    fingerprint: str | None = ""

    def __init__(self, options: Options | None = None) -> None:
        """Ignore `options`: the interpreter is always single-threaded, and in full precision."""

    def validate(self, node: Node) -> None:
        return None

    def configure(self, graph: Graph) -> ReferencePlan:
        return ReferencePlan(graph)

    def prepare(self, plan: ReferencePlan) -> Interpreter:
        graph = plan.graph
        last_consumers = {operand: node for node in graph.nodes for operand in node.inputs}
        used_nodes = dict.fromkeys([*last_consumers, *graph.outputs])
        constants = [node for node in used_nodes if isinstance(node, Constant)]
        for output in graph.outputs:
            last_consumers.pop(output, None)
        value_indices = {
            node: index for index, node in enumerate([*constants, *graph.inputs, *graph.nodes])
        }
        task_indices = {node: index for index, task in enumerate(plan.tasks) for node in task.nodes}

        def make_instruction(node: Node) -> Instruction:
            dead_operands = (value for value in node.inputs if last_consumers.get(value) is node)
            return Instruction(
                op=node.op,
                operands=tuple(value_indices[operand] for operand in node.inputs),
                dead_values=tuple(value_indices[operand] for operand in dead_operands),
                task_index=task_indices[node],
                result_bytes=node.type.nbytes,
                has_opaque_operand=any(isinstance(value.type, OpaqueType) for value in node.inputs),
            )

        return Interpreter(
            constants=tuple(_detach_from_file(constant.value) for constant in constants),
            instructions=tuple(map(make_instruction, graph.nodes)),
            outputs=tuple(value_indices[output] for output in graph.outputs),
            output_types=tuple(output.type for output in graph.outputs),
        )


def _are_bound(dims: Iterable[Dim], dim_bindings: DimBindings) -> bool:
    return all(symbol.name in dim_bindings for symbol in collect_symbols(dims))


def _check_outputs(
    outputs: Sequence[Value], types: Sequence[TensorType], shapes: Sequence[tuple[int, ...] | None]
) -> None:
    """Check each dtype and bound shape, because generated code may read the outputs unchecked."""
    for output, expected, shape in zip(outputs, types, shapes, strict=True):
        if isinstance(expected, OpaqueType):
            continue
        if not isinstance(output, np.ndarray | np.generic):
            actual = type(output).__name__
        elif output.dtype != expected.dtype or shape not in (None, output.shape):
            actual = f"{output.dtype}{list(output.shape)}"
        else:
            continue
        raise ModelError(
            f"a layer returned {actual}, where {expected.dtype}{list(shape or ())} was expected"
        )


def _detach_from_file(constant: Array) -> Array:
    """Copy a view, which would keep the model file in memory. Broadcast axes stay broadcast."""
    if constant.flags.owndata:
        return constant
    distinct = tuple(slice(None) if stride else slice(1) for stride in constant.strides)
    return np.broadcast_to(constant[*distinct, ...].copy(order="K"), constant.shape)
