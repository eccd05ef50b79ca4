"""The CPU compiler: runs the passes from a graph to a `CpuPlan`, and from that to a `Program`."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ulna._diagnostics import write_dump
from ulna.backends.common.buffer_assignment import BufferAssignment, assign_buffers
from ulna.backends.common.fusion import fuse_epilogues
from ulna.backends.common.plan_printer import format_buffer_assignment
from ulna.backends.cpu.compiler import dispatcher_codegen, support
from ulna.backends.cpu.compiler.buffer_policy import CpuBufferPolicy, allocate_io_views
from ulna.backends.cpu.compiler.emission import emit_module, pack_weights
from ulna.backends.cpu.compiler.kernel_configuration import configure_kernels
from ulna.backends.cpu.compiler.kernel_selection import select_kernels
from ulna.backends.cpu.compiler.layout_propagation import propagate_layout_constraints
from ulna.backends.cpu.compiler.lowering import rules
from ulna.backends.cpu.compiler.pipelining import KernelSchedule, build_pipelines
from ulna.backends.cpu.compiler.plan_printer import format_plan
from ulna.backends.cpu.compiler.plan_verifier import verify_plan
from ulna.backends.cpu.kernels.views import Buffer, View
from ulna.backends.cpu.runtime.program import Donation, Program
from ulna.backends.protocol import Task
from ulna.codegen.llvm import jit
from ulna.codegen.llvm.target import Target
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ir.switches import is_verification_enabled


@dataclass(frozen=True)
class CpuCompiler:
    """Plans graphs for one `target` and up to `threads` threads."""

    target: Target
    threads: int
    use_float16_storage: bool

    def validate(self, node: Node) -> str | None:
        return support.get_unsupported_reason(node, self.target)

    def configure(self, graph: Graph) -> CpuPlan:
        """Run the planning passes on `graph`, all of whose nodes passed `validate`."""
        target = self.target
        use_float16 = self.use_float16_storage and target.has_float16_conversion

        graph = rules.lower_graph(graph, target)
        selection = select_kernels(graph, target)
        groups = fuse_epilogues(graph, accepts_epilogue=selection.__contains__)
        input_views, output_views = allocate_io_views(graph)
        constraints = propagate_layout_constraints(graph, selection, output_views, target)
        policy = CpuBufferPolicy(constraints, use_float16)
        assignment = assign_buffers(graph, groups, input_views, output_views, policy)
        write_dump("buffers.txt", lambda: format_buffer_assignment(assignment))
        kernels = configure_kernels(assignment, selection, target, use_float16_storage=use_float16)
        schedule = build_pipelines(kernels, target, self.threads)

        if is_verification_enabled():
            verify_plan(assignment, schedule)
        return CpuPlan(graph, target, self.threads, assignment, schedule)


@dataclass(frozen=True)
class CpuPlan:
    """The buffers, kernels and pipelines that compute a lowered `graph`."""

    graph: Graph
    target: Target
    threads: int
    assignment: BufferAssignment[View]
    schedule: KernelSchedule

    @property
    def tasks(self) -> list[Task]:
        """One task per kernel, copies included."""
        tasks = []
        writer_indices: dict[Buffer, list[int]] = defaultdict(list)
        for pipeline_index, pipeline in enumerate(self.schedule.pipelines):
            for kernel_index in self.schedule.get_kernel_indices(pipeline):
                kernel = self.schedule.kernels[kernel_index]
                sources = [
                    index for view, *_ in kernel.reads for index in writer_indices[view.buffer]
                ]
                for output in kernel.outputs:
                    writer_indices[output.buffer].append(kernel_index)
                nodes = kernel.group.nodes
                tasks.append(Task(nodes, kernel.name, kernel.tile, pipeline_index, sources))
        return tasks

    def emit_assembly(self) -> str:
        module = emit_module(self.graph, self.schedule, self.target)
        return jit.emit_assembly(module.functions, self.target)

    def compile(self) -> Program:
        """Generate the machine code and pack the weights."""
        with jit.ParallelCompiler(self.target) as compiler:
            module = emit_module(self.graph, self.schedule, self.target, compiler.add_function)
            compiler.start_batch()
            weights, buffers = pack_weights(module.buffers, self.schedule.ring_row_strides)
            dispatcher_code = dispatcher_codegen.compile_dispatcher(self.target)
            code = compiler.collect_objects()
        return Program(
            code=code,
            dispatcher_code=dispatcher_code,
            weights=weights,
            buffers=buffers,
            calls=list(module.calls),
            pipelines=list(self.schedule.pipelines),
            outputs=[output.type for output in self.graph.outputs],
            threads=self.threads,
            donations=self._find_donations(),
        )

    def _find_donations(self) -> list[Donation]:
        """Return the donatable inputs that have no other reader."""
        kernels = self.schedule.kernels
        read_counts = Counter(view.buffer for kernel in kernels for view, *_ in kernel.reads)
        input_indices = {view.buffer: index for index, view in enumerate(self.assignment.inputs)}
        output_indices = {view.buffer: index for index, view in enumerate(self.assignment.outputs)}
        return [
            Donation(
                input_indices[view.buffer], output_indices[kernel.output.buffer], view.type.size
            )
            for kernel in kernels
            if (view := kernel.donatable_input)
            and view.buffer in input_indices
            and read_counts[view.buffer] == 1
        ]

    def __str__(self) -> str:
        return format_plan(self.assignment, self.schedule)
