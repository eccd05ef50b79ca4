"""Compiles a source to a specialization: import, optimize, partition, configure and prepare."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Final

from ulna._diagnostics import log_debug, write_dump
from ulna._progress import report_phase
from ulna.backends.protocol import Backend
from ulna.compiler import steps
from ulna.compiler.input_types import DEFAULT_SIZE_HINT, StaticDims, make_input_types
from ulna.compiler.partition import (
    Partition,
    collect_input_symbols,
    copy_placeholder_outputs,
    partition_graph,
)
from ulna.compiler.size_hints import calibrate_size_hints
from ulna.compiler.specialization import (
    CompiledPartition,
    CompiledSubgraph,
    Specialization,
    Step,
    are_guards_satisfied,
    infer_dim_bindings,
)
from ulna.errors import ShapeError
from ulna.ir.dims import DimBindings, collect_symbols, format_input_value_name
from ulna.ir.graph import Graph
from ulna.ir.guards import Guard, record_guards
from ulna.ir.nodes import Input, Node
from ulna.ir.rewrite import MissedRewrite
from ulna.ir.source import Signature, Source, Subgraph
from ulna.ir.types import TensorSpec, TensorType
from ulna.passes import optimize

_EXAMPLE_SIZES: Final = (DEFAULT_SIZE_HINT, 512, 64, 1)
"""Before any call, branches on dynamic dimensions follow the first size that the model accepts."""

type SubgraphCompiler = Callable[[Source], Specialization | None]


class Phase(StrEnum):
    """A timed compilation phase. The values are public, as the keys of `Profile.load_seconds`."""

    IMPORT = "read"
    OPTIMIZE = "optimise"
    PARTITION = "place"
    CONFIGURE = "configure"
    COMPILE = "compile"


_PHASE_DESCRIPTIONS: Final = {
    Phase.IMPORT: "importing the graph",
    Phase.OPTIMIZE: "optimizing the graph",
    Phase.PARTITION: "partitioning the graph",
    Phase.CONFIGURE: "selecting kernels",
    Phase.COMPILE: "generating code",
}


class Compilation:
    """Compiles the tensors `output_names` of `source`. Call an `import_` method, then `finish`."""

    def __init__(self, source: Source, signature: Signature, output_names: Sequence[str]) -> None:
        self.phase_seconds: dict[str, float] = {}
        self._source = source
        self._output_names = output_names
        state_specs = [
            TensorSpec(f"state {index}", variable.shape, variable.dtype)
            for index, variable in enumerate(signature.state)
        ]
        self._input_specs = [*signature.inputs, *state_specs]
        self._declared_example_sizes = signature.example_sizes
        self._example_sizes: DimBindings = {}

    def import_generic(
        self, input_values: Mapping[int, int] | None = None
    ) -> tuple[Graph, list[Guard]]:
        """Import the graph for all input shapes that the model declares.

        A branch on the value of an input follows `input_values` at that input's index, or else 1.
        """
        types = make_input_types(self._input_specs)
        symbols = collect_symbols(dim for input_type in types for dim in input_type.shape)
        selector_values = {
            format_input_value_name(index): (input_values or {}).get(index, 1)
            for index in range(len(types))
        }
        errors = []
        for size in _EXAMPLE_SIZES if symbols else _EXAMPLE_SIZES[:1]:
            sizes = {symbol.name: size if symbol.size_hint > 1 else 1 for symbol in symbols}
            sizes |= self._declared_example_sizes
            try:
                return self._import_graph(types, selector_values | sizes)
            except ShapeError as error:
                errors.append(error)
        raise errors[0]

    def import_for_inputs(self, values: Sequence[object]) -> tuple[Graph, list[Guard]]:
        """Import the graph for `values`, keeping as many dimensions dynamic as possible.

        The second attempt specializes dimensions of size 1, which broadcast where no other size
        does. The third is fully static, so shape inference either passes or reports actual sizes.
        """
        for static_dims in StaticDims.NONE, StaticDims.SIZE_ONE:
            types = make_input_types(self._input_specs, values, static_dims)
            dim_bindings = infer_dim_bindings(types, values) or {}
            try:
                graph, guards = self._import_graph(types, dim_bindings)
            except ShapeError:
                continue
            if are_guards_satisfied(guards, dim_bindings):
                return graph, guards
        return self.import_static(values)

    def import_static(self, values: Sequence[object]) -> tuple[Graph, list[Guard]]:
        """Import the graph for exactly the shapes of `values`."""
        types = make_input_types(self._input_specs, values, StaticDims.ALL)
        return self._import_graph(types, infer_dim_bindings(types, values) or {})

    def import_subgraph_source(
        self, types: Sequence[TensorType], example_sizes: DimBindings, source_index: int
    ) -> Source:
        """Recover the source of a specialization's subgraph by repeating the parent's import."""
        graph, _ = self._import_graph(types, example_sizes)
        source = _find_subgraphs(graph)[source_index].source
        assert source is not None
        return source

    def finish(
        self,
        graph: Graph,
        import_guards: Sequence[Guard],
        backends: Sequence[Backend],
        unavailable_reasons: Sequence[str],
        compile_subgraph: SubgraphCompiler,
    ) -> Specialization:
        """Compile `graph`, which must be the most recently imported graph.

        The result's guards are `import_guards` and those that passes and backends create.
        """
        source_indices = {subgraph: index for index, subgraph in enumerate(_find_subgraphs(graph))}
        calibrate_size_hints(graph)
        missed_rewrites: list[MissedRewrite] = []
        with record_guards({}) as rewrite_guards:
            with self._time_phase(Phase.OPTIMIZE):
                graph = copy_placeholder_outputs(
                    optimize(graph, missed_rewrites, has_kernel=partial(_has_kernel, backends))
                )
            with self._time_phase(Phase.COMPILE):
                subgraphs = _compile_subgraphs(graph, source_indices, compile_subgraph)
            with self._time_phase(Phase.PARTITION):
                partitions = partition_graph(graph, backends, unavailable_reasons)
            value_indices = _index_values(graph, partitions)
            compiled_partitions, model_steps = self._compile_partitions(
                graph, partitions, value_indices
            )
        return Specialization(
            inputs=tuple(node.type for node in graph.inputs),
            guards=tuple(dict.fromkeys([*import_guards, *rewrite_guards])),
            partitions=tuple(compiled_partitions),
            outputs=tuple(value_indices[node] for node in graph.outputs),
            output_types=tuple(node.type for node in graph.outputs),
            steps=tuple(model_steps),
            missed_rewrites=tuple(
                dict.fromkeys((miss.rule, miss.layer, miss.reason) for miss in missed_rewrites)
            ),
            subgraphs=tuple(subgraphs),
            example_sizes=dict(self._example_sizes),
        )

    def _compile_partitions(
        self, graph: Graph, partitions: Sequence[Partition], value_indices: Mapping[Node, int]
    ) -> tuple[list[CompiledPartition], list[Step]]:
        compiled_partitions = []
        model_steps: list[Step] = []
        bound_dims = {symbol.name for symbol in collect_input_symbols(graph)}
        producer_ids: dict[Node, frozenset[int]] = dict.fromkeys(graph.inputs, frozenset())
        for partition in partitions:
            backend = partition.backend
            first_id = len(model_steps)
            extracted_graph, reasons = partition.extract_graph()
            with self._time_phase(Phase.CONFIGURE):
                plan = backend.configure(extracted_graph)
            write_dump("plan.txt", plan.__str__)
            with self._time_phase(Phase.COMPILE):
                executable = backend.prepare(plan)
            compiled_partitions.append(
                CompiledPartition(
                    executable=executable,
                    first_step=first_id,
                    operands=tuple(value_indices[node] for node in partition.operands),
                    results=tuple(node.type for node in partition.results),
                    dynamic_dims=tuple(sorted(_collect_dim_names(extracted_graph) & bound_dims)),
                )
            )
            operand_producer_ids = [producer_ids[node] for node in partition.operands]
            plan_producer_ids = steps.find_producer_ids(plan, first_id, operand_producer_ids)
            for result, output in zip(partition.results, plan.graph.outputs, strict=True):
                producer_ids[result] = plan_producer_ids.get(output, frozenset())
                bound_dims.update(symbol.name for symbol in collect_symbols(result.shape))
            model_steps += steps.make_steps(
                plan, backend.name, first_id, reasons, plan_producer_ids
            )
        return compiled_partitions, model_steps

    def _import_graph(
        self, types: Sequence[TensorType], example_sizes: DimBindings
    ) -> tuple[Graph, list[Guard]]:
        inputs = [
            Input(spec.name, input_type)
            for spec, input_type in zip(self._input_specs, types, strict=True)
        ]
        self._example_sizes = example_sizes
        with self._time_phase(Phase.IMPORT), record_guards(example_sizes) as guards:
            return Graph(inputs, self._source.read(inputs, self._output_names)), list(guards)

    @contextmanager
    def _time_phase(self, phase: Phase) -> Iterator[None]:
        report_phase(_PHASE_DESCRIPTIONS[phase])
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.phase_seconds[phase.value] = self.phase_seconds.get(phase.value, 0) + seconds
        log_debug("phase %s took %.1f ms", phase.name.lower(), seconds * 1e3)


def _has_kernel(backends: Sequence[Backend], node: Node) -> bool:
    return any(
        backend.validate(node) is None for backend in backends if backend.name != "reference"
    )


def _find_subgraphs(graph: Graph) -> list[Subgraph]:
    """Return the branches and loop bodies of `graph`, in import order."""
    attributes = (attribute for node in graph.nodes for attribute in vars(node.op).values())
    subgraphs = {attribute for attribute in attributes if isinstance(attribute, Subgraph)}
    return sorted(subgraphs, key=lambda subgraph: subgraph.serial_number)


def _compile_subgraphs(
    graph: Graph, source_indices: Mapping[Subgraph, int], compile_subgraph: SubgraphCompiler
) -> list[CompiledSubgraph]:
    """Compile each subgraph and drop its source, which keeps the parsed model file in memory."""
    compiled_subgraphs = []
    for subgraph in _find_subgraphs(graph):
        assert subgraph.source is not None
        specialization = compile_subgraph(subgraph.source)
        subgraph.source = None
        compiled_subgraphs.append(
            CompiledSubgraph(subgraph, source_indices[subgraph], specialization)
        )
    return compiled_subgraphs


def _index_values(graph: Graph, partitions: Sequence[Partition]) -> dict[Node, int]:
    results = (node for partition in partitions for node in partition.results)
    return {node: index for index, node in enumerate([*graph.inputs, *results])}


def _collect_dim_names(graph: Graph) -> set[str]:
    dims = (
        dim
        for node in (*graph.inputs, *graph.nodes)
        for dim in (*node.shape, *node.op.get_dynamic_dims())
    )
    return {symbol.name for symbol in collect_symbols(dims)}
