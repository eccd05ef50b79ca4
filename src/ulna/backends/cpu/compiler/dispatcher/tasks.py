"""Generates the functions that run a pipeline's tasks, and balance them by work stealing.

Each thread first claims the tasks of its own cell, so it stays on the same rows from one pipeline
to the next. It runs them from the front of its queue. An idle thread claims the cell of a thread
that has not started, or steals from the back of a queue.

A pipeline cannot end while a thread holds one of its tasks. Only then does a worker read anything
but the pool state, so the caller waits for tasks but never for workers.
"""

from dataclasses import dataclass
from typing import Final

from ulna.backends.cpu.compiler.dispatcher.builder import (
    DispatcherBuilder,
    load_base_address,
    load_header,
)
from ulna.backends.cpu.runtime.command_buffer import (
    TRACE_RECORD_BYTES,
    WORD_BYTES,
    WORK_ITEM_BYTES,
    Header,
)
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.backends.cpu.runtime.scheduler import PipelineField, WorkItemField
from ulna.backends.cpu.runtime.thread_pool import (
    THREAD_SLOT_BYTES,
    DescriptorField,
    JobState,
    TaskQueue,
)
from ulna.codegen.llvm.builder import Variable
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.types import INT32, INT64

RUN_TASKS: Final = "run_tasks"
CLAIM_TASKS: Final = "claim_tasks"
GENERATION_SHIFT: Final = 32
"""The position of the generation's low bits in `JobState.DESCRIPTOR` and `TaskQueue.RANGE`."""
_TASK_BITS: Final = 16
_TASK_MASK: Final = (1 << _TASK_BITS) - 1


def emit_run_tasks(builder_class: type[DispatcherBuilder], target: Target) -> DispatcherBuilder:
    """Emit a function that calls `kernel(arguments, base_addresses, scratch, ranges)` for tasks.

    It takes `(function_table, base_addresses, pipeline, first_task, end_task, thread_index,
    is_cold)`. `is_cold` is set only for a single task.
    """
    builder = builder_class(target, ["ptr"] * 3 + ["i64"] * 4)
    function_table, base_addresses, pipeline = map(builder.get_pointer_parameter, range(3))
    first_task, end_task, thread_index, is_cold = map(builder.get_integer_parameter, range(3, 7))
    commands = load_base_address(base_addresses, MemorySpace.COMMAND_BUFFER)
    scratch = load_base_address(base_addresses, MemorySpace.ARENA)
    scratch += load_header(commands, Header.SCRATCH_START)
    scratch += load_header(commands, Header.SCRATCH_STRIDE) * thread_index
    work_items = commands + load_header(commands, Header.WORK_ITEMS_START)
    start_field = (is_cold != 0).select(WorkItemField.COLD_ROW_START, WorkItemField.ROW_START)
    first_item = load_pipeline_field(pipeline, PipelineField.FIRST_ITEM)
    task_count = load_pipeline_field(pipeline, PipelineField.TASK_COUNT)
    ranges = builder.allocate_slot("<4 x i32>")
    for task in builder.emit_for(first_task, end_task):
        for call in builder.emit_for(0, load_pipeline_field(pipeline, PipelineField.CALL_COUNT)):
            item_index = first_item + task_count * call + task
            item = work_items + item_index * WORK_ITEM_BYTES
            row_start = _load_item_field(item, start_field)
            with builder.emit_if(row_start < _load_item_field(item, WorkItemField.ROW_END)):
                ranges.store((item + INT32.itemsize * WorkItemField.ROW_START).load(INT32, 4))
                ranges.store(row_start)
                record = commands + _load_item_field(item, WorkItemField.CALL).convert(INT64)
                kernel = (function_table + record.load() * WORD_BYTES).load_pointer()
                _emit_trace_fields(builder, commands, item_index, thread_index)
                builder.emit_call(kernel.name, record + WORD_BYTES, base_addresses, scratch, ranges)
                _emit_trace_fields(builder, commands, item_index, None)
    return builder


def _emit_trace_fields(
    builder: DispatcherBuilder, commands: Pointer, item_index: Value, thread_index: Value | None
) -> None:
    """If the call is traced, record `thread_index` and the start time, or else the end time."""
    trace_start = load_header(commands, Header.TRACE_START)
    with builder.emit_if(trace_start != 0):
        record = commands + trace_start + item_index * TRACE_RECORD_BYTES
        if thread_index is not None:
            record.store(thread_index)
        time_field = 2 if thread_index is None else 1
        (record + WORD_BYTES * time_field).store(builder.thread_control.read_cycle_counter())


def emit_claim_tasks(builder_class: type[DispatcherBuilder], target: Target) -> DispatcherBuilder:
    """Emit `claim_tasks(job, generation, descriptor, thread_index, is_exhaustive)`.

    It runs all the tasks that it can get. Unless `is_exhaustive`, it probes only the threads at
    distances 0, 1, 2, 4 and so on, so that `n` threads do not make `n * n` probes.
    """
    builder = builder_class(target, ["ptr"] + ["i64"] * 4)
    generation, descriptor, thread_index, is_exhaustive = map(
        builder.get_integer_parameter, range(1, 5)
    )
    thief = _Thief(
        builder,
        job=builder.get_pointer_parameter(0),
        generation=generation,
        descriptor=descriptor,
        thread_index=thread_index,
        first_task=builder.make_variable(builder.make_index(0)),
        end_task=builder.make_variable(builder.make_index(0)),
    )
    thread_count = extract_descriptor_field(descriptor, DescriptorField.THREAD_COUNT)
    distance = builder.make_variable(builder.make_index(0))
    with builder.emit_while(lambda: distance.value < thread_count):
        victim = thread_index + distance.value
        victim -= (victim >= thread_count).select(thread_count, 0)
        thief.end_task.value = thief.first_task.value
        thief.emit_claim_cell(victim)
        with builder.emit_if(~thief.emit_has_tasks()):
            thief.emit_steal_tasks(victim)
        with builder.emit_if(~thief.emit_has_tasks()):
            is_linear = (is_exhaustive != 0) | (distance.value == 0)
            distance.value += is_linear.select(1, distance.value)
        with builder.emit_if(thief.emit_has_tasks()):
            thief.emit_run_queue()
    return builder


@dataclass(frozen=True)
class _Thief:
    """Emits the steps of `claim_tasks`. The thread holds the tasks `first_task` to `end_task`."""

    builder: DispatcherBuilder
    job: Pointer
    generation: Value
    descriptor: Value
    thread_index: Value
    first_task: Variable[Value]
    end_task: Variable[Value]

    def emit_has_tasks(self) -> Value:
        return self.first_task.value < self.end_task.value

    def emit_claim_cell(self, victim: Value) -> None:
        """Take the initial tasks of thread `victim`, unless they are already claimed."""
        builder = self.builder
        claim = self._get_queue(victim) + TaskQueue.CLAIMED_GENERATION
        claimed_generation = builder.emit_load_acquire(claim)
        with (
            builder.emit_if(claimed_generation < self.generation),
            builder.emit_if(
                builder.emit_compare_exchange(claim, claimed_generation, self.generation)
            ),
        ):
            pipeline = (self.job + JobState.PIPELINE).load_pointer()
            task_count = load_pipeline_field(pipeline, PipelineField.TASK_COUNT)
            thread_count = extract_descriptor_field(self.descriptor, DescriptorField.THREAD_COUNT)
            self.first_task.value = task_count * victim // thread_count
            self.end_task.value = task_count * (victim + 1) // thread_count

    def emit_steal_tasks(self, victim: Value) -> None:
        """Take the back of the queue of `victim`, so that both threads would finish together."""
        builder = self.builder
        queue = self._get_queue(victim) + TaskQueue.RANGE
        task_range = builder.emit_load_acquire(queue)
        first_task, end_task = _unpack_range(task_range)
        cold_start_cost = extract_descriptor_field(self.descriptor, DescriptorField.COLD_START_COST)
        count = (end_task - first_task + 1 - cold_start_cost) >> 1
        is_current = task_range >> GENERATION_SHIFT == self.descriptor >> GENERATION_SHIFT
        with (
            builder.emit_if(is_current & (count > 0)),
            builder.emit_if(builder.emit_compare_exchange(queue, task_range, task_range - count)),
        ):
            self.first_task.value = end_task - count
            self.end_task.value = end_task

    def emit_run_queue(self) -> None:
        """Run the first held task, and then those of the others that no thread steals."""
        builder = self.builder
        queue = self._get_queue(self.thread_index) + TaskQueue.RANGE
        first_task = self.first_task.value
        tag = self.generation << GENERATION_SHIFT
        builder.emit_store_release(
            queue, tag | (first_task + 1) << _TASK_BITS | self.end_task.value
        )
        self._emit_run_task(first_task, is_cold=1)
        next_task = builder.make_variable(first_task + 1)
        task_range = builder.make_variable(builder.make_index(0))

        def emit_is_queue_nonempty() -> Value:
            task_range.value = builder.emit_load_acquire(queue)
            return next_task.value < _unpack_range(task_range.value)[1]

        with builder.emit_while(emit_is_queue_nonempty):
            remaining_range = task_range.value + (1 << _TASK_BITS)
            is_popped = builder.emit_compare_exchange(queue, task_range.value, remaining_range)
            with builder.emit_if(is_popped):
                self._emit_run_task(next_task.value, is_cold=0)
                next_task.value += 1
        completed_count = next_task.value - first_task
        builder.emit_atomic_add(self.job + JobState.COMPLETED_TASK_COUNT, completed_count)

    def _emit_run_task(self, task: Value, is_cold: int) -> None:
        fields = JobState.FUNCTION_TABLE, JobState.BASE_ADDRESSES, JobState.PIPELINE
        pointers = [(self.job + field).load_pointer() for field in fields]
        self.builder.emit_local_call(
            RUN_TASKS, *pointers, task, task + 1, self.thread_index, is_cold
        )

    def _get_queue(self, thread_index: Value) -> Pointer:
        return self.job + JobState.QUEUES + thread_index * THREAD_SLOT_BYTES


def load_pipeline_field(pipeline: Pointer, field: PipelineField) -> Value:
    return (pipeline + WORD_BYTES * field).load()


def extract_descriptor_field(descriptor: Value, field: DescriptorField) -> Value:
    return descriptor >> int(field) & 0xFF


def _load_item_field(item: Pointer, field: Index) -> Value:
    return (item + field * INT32.itemsize).load(INT32)


def _unpack_range(task_range: Value) -> tuple[Value, Value]:
    return task_range >> _TASK_BITS & _TASK_MASK, task_range & _TASK_MASK
