"""Generates the dispatcher's entry point, and the loop of the worker threads.

A call that can use several threads registers a job. At each pipeline it takes its share of the
workers, which depends on the number of active jobs, and publishes a new generation to them.
"""

from typing import Final

from ulna.backends.cpu.compiler.dispatcher import tasks
from ulna.backends.cpu.compiler.dispatcher.builder import (
    DispatcherBuilder,
    load_base_address,
    load_header,
)
from ulna.backends.cpu.compiler.dispatcher.tasks import (
    CLAIM_TASKS,
    GENERATION_SHIFT,
    RUN_TASKS,
    extract_descriptor_field,
    load_pipeline_field,
)
from ulna.backends.cpu.runtime.command_buffer import PIPELINE_BYTES, Header
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.backends.cpu.runtime.scheduler import PipelineField
from ulna.backends.cpu.runtime.thread_pool import (
    MAX_JOBS,
    MAX_THREADS,
    THREAD_SLOT_BYTES,
    DescriptorField,
    JobState,
    PoolState,
    WorkerState,
)
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Index, Pointer, Value
from ulna.ir.types import BOOL

DISPATCH: Final = "dispatch"
RUN_WORKER: Final = "run_worker"
_POLLS_PER_YIELD: Final = 64
_MAX_POLLS_BEFORE_SLEEP: Final = 256 * _POLLS_PER_YIELD
_NO_JOB: Final = MAX_JOBS
_UNASSIGNED: Final = -1


def emit_functions(
    builder_class: type[DispatcherBuilder], target: Target
) -> dict[str, DispatcherBuilder]:
    """Emit `void dispatch(function_table, base_addresses)` and all that it calls, by symbol.

    `dispatch` has the C calling convention. It leaves the error status at the start of the arena.
    """
    return {
        DISPATCH: _emit_dispatch(builder_class(target, ["ptr", "ptr"])),
        RUN_WORKER: _emit_worker(builder_class(target, ["ptr"])),
        CLAIM_TASKS: tasks.emit_claim_tasks(builder_class, target),
        RUN_TASKS: tasks.emit_run_tasks(builder_class, target),
    }


def _emit_worker(builder: DispatcherBuilder) -> DispatcherBuilder:
    """Emit `void run_worker(worker_state)`, which polls for tasks and sleeps when idle, forever."""
    state = builder.get_pointer_parameter(0)
    worker_index = (state + WorkerState.WORKER_INDEX).load()
    builder.thread_control.flush_denormals()
    last_descriptor = builder.make_variable(builder.make_index(0))
    poll_count = builder.make_variable(builder.make_index(0))
    with builder.emit_while(lambda: builder.make_constant(True, BOOL)):
        job = _get_job(builder, builder.emit_load_acquire(state + WorkerState.JOB_INDEX))
        generation = builder.emit_load_acquire(job + JobState.GENERATION)
        descriptor = builder.emit_load_acquire(job + JobState.DESCRIPTOR)
        is_consistent = (descriptor ^ generation << GENERATION_SHIFT) >> GENERATION_SHIFT == 0
        thread_index = (
            worker_index + 1 - extract_descriptor_field(descriptor, DescriptorField.FIRST_WORKER)
        )
        thread_count = extract_descriptor_field(descriptor, DescriptorField.THREAD_COUNT)
        is_participant = (thread_index > 0) & (thread_index < thread_count)
        with builder.emit_if(
            is_consistent & is_participant & (descriptor != last_descriptor.value)
        ):
            builder.emit_local_call(CLAIM_TASKS, job, generation, descriptor, thread_index, 0)
            last_descriptor.value = descriptor
            poll_count.value = builder.make_index(0)
        builder.thread_control.emit_pause()
        poll_count.value += 1
        with builder.emit_if(poll_count.value % _POLLS_PER_YIELD == 0):
            builder.emit_host_call("sched_yield", return_type="i32")
        with builder.emit_if(poll_count.value > _MAX_POLLS_BEFORE_SLEEP):
            # A lost wake-up only keeps this worker out of one pipeline.
            builder.emit_store_release(state + WorkerState.IS_SLEEPING, 1)
            builder.emit_wait_for_semaphore(state + WorkerState.SEMAPHORE)
            poll_count.value = builder.make_index(0)
    return builder


def _emit_dispatch(builder: DispatcherBuilder) -> DispatcherBuilder:
    function_table, base_addresses = map(builder.get_pointer_parameter, range(2))
    commands = load_base_address(base_addresses, MemorySpace.COMMAND_BUFFER)
    load_base_address(base_addresses, MemorySpace.ARENA).store(builder.make_index(0))
    max_thread_count = load_header(commands, Header.THREAD_COUNT)
    job_index = _emit_register_job(builder, max_thread_count > 1)
    job = _get_job(builder, job_index)
    has_job = job_index != _NO_JOB
    with builder.emit_if(has_job):
        (job + JobState.FUNCTION_TABLE).store(function_table)
        (job + JobState.BASE_ADDRESSES).store(base_addresses)

    float_mode = builder.thread_control.flush_denormals()
    first_offset = load_header(commands, Header.PIPELINES_START)
    end_offset = load_header(commands, Header.WORK_ITEMS_START)
    for offset in builder.emit_for(first_offset, end_offset, PIPELINE_BYTES):
        pipeline = commands + offset
        is_serial = builder.make_variable(builder.make_constant(True, BOOL))
        useful_thread_count = load_pipeline_field(pipeline, PipelineField.THREAD_COUNT)
        with builder.emit_if(has_job & (useful_thread_count > 1)):
            first_worker, worker_count = _emit_worker_share(builder, job_index, max_thread_count)
            with builder.emit_if(worker_count > 0):
                thread_count = builder.emit_min(worker_count + 1, useful_thread_count)
                _emit_parallel_pipeline(builder, job_index, pipeline, first_worker, thread_count)
                is_serial.value = builder.make_constant(False, BOOL)
        with builder.emit_if(is_serial.value):
            task_count = load_pipeline_field(pipeline, PipelineField.TASK_COUNT)
            pointers = function_table, base_addresses, pipeline
            builder.emit_local_call(RUN_TASKS, *pointers, 0, task_count, 0, 0)
    builder.thread_control.write_float_mode(float_mode)

    with builder.emit_if(has_job):
        job_bit = builder.make_index(1) << job_index
        builder.emit_atomic_add(builder.get_pool() + PoolState.ACTIVE_JOBS, -job_bit)
    return builder


def _emit_register_job(builder: DispatcherBuilder, is_parallel: Value) -> Value:
    """Return the index of a job that was free, or `_NO_JOB` if none is free or needed."""
    active_jobs = builder.get_pool() + PoolState.ACTIVE_JOBS
    job_index = builder.make_variable(is_parallel.select(_UNASSIGNED, _NO_JOB))
    with builder.emit_while(lambda: job_index.value == _UNASSIGNED):
        mask = builder.emit_load_acquire(active_jobs)
        free_index = builder.emit_intrinsic("cttz", mask, ~mask, "i1 false")
        new_mask = (free_index == _NO_JOB).select(mask, mask | mask + 1)
        is_registered = builder.emit_compare_exchange(active_jobs, mask, new_mask)
        job_index.value = is_registered.select(free_index, _UNASSIGNED)
    return job_index.value


def _emit_worker_share(
    builder: DispatcherBuilder, job_index: Value, max_thread_count: Value
) -> tuple[Value, Value]:
    """Return the job's first worker and worker count. Each active caller occupies one core."""
    pool = builder.get_pool()
    mask = builder.emit_load_acquire(pool + PoolState.ACTIVE_JOBS)
    job_count = builder.emit_intrinsic("ctpop", mask, mask)
    earlier_jobs = mask & (builder.make_index(1) << job_index) - 1
    rank = builder.emit_intrinsic("ctpop", mask, earlier_jobs)
    core_count = builder.emit_min(
        builder.emit_load_acquire(pool + PoolState.CORE_COUNT), MAX_THREADS
    )
    capacity = builder.emit_max(core_count, max_thread_count)
    worker_count = builder.make_index(builder.emit_max(capacity - job_count, 0))
    first_worker = worker_count * rank // job_count
    return first_worker, worker_count * (rank + 1) // job_count - first_worker


def _emit_parallel_pipeline(
    builder: DispatcherBuilder,
    job_index: Value,
    pipeline: Pointer,
    first_worker: Value,
    thread_count: Index,
) -> None:
    """Publish `pipeline` to the workers, take part in it, and wait until its tasks are complete."""
    job = _get_job(builder, job_index)
    completed_count = job + JobState.COMPLETED_TASK_COUNT
    final_count = builder.emit_load_acquire(completed_count)
    final_count += load_pipeline_field(pipeline, PipelineField.TASK_COUNT)
    generation = builder.emit_load_acquire(job + JobState.GENERATION) + 1
    fields = {
        DescriptorField.THREAD_COUNT: builder.make_index(thread_count),
        DescriptorField.FIRST_WORKER: first_worker,
        DescriptorField.COLD_START_COST: load_pipeline_field(
            pipeline, PipelineField.COLD_START_COST
        ),
    }
    descriptor = generation << GENERATION_SHIFT
    for field, value in fields.items():
        descriptor |= value << int(field)
    (job + JobState.PIPELINE).store(pipeline)
    builder.emit_store_release(job + JobState.DESCRIPTOR, descriptor)
    builder.emit_store_release(job + JobState.GENERATION, generation)
    for worker_index in builder.emit_for(first_worker, first_worker + thread_count - 1):
        _emit_recruit_worker(builder, worker_index, job_index)

    builder.emit_local_call(CLAIM_TASKS, job, generation, descriptor, 0, 0)
    poll_count = builder.make_variable(builder.make_index(0))
    with builder.emit_while(lambda: builder.emit_load_acquire(completed_count) != final_count):
        builder.thread_control.emit_pause()
        poll_count.value += 1
        with builder.emit_if(poll_count.value % _POLLS_PER_YIELD == 0):
            # This claims the cells of absent workers that no other thread probes.
            builder.emit_local_call(CLAIM_TASKS, job, generation, descriptor, 0, 1)
            with builder.emit_if(builder.emit_load_acquire(completed_count) != final_count):
                builder.emit_host_call("sched_yield", return_type="i32")  # A worker may need it.


def _emit_recruit_worker(builder: DispatcherBuilder, worker_index: Index, job_index: Value) -> None:
    """Point a worker at the job, and start or wake it. For a polling worker this only reads."""
    state = builder.get_pool() + PoolState.WORKERS + worker_index * THREAD_SLOT_BYTES
    with builder.emit_if(builder.emit_load_acquire(state + WorkerState.JOB_INDEX) != job_index):
        builder.emit_store_release(state + WorkerState.JOB_INDEX, job_index)
    is_started = state + WorkerState.IS_STARTED
    with (
        builder.emit_if(builder.emit_load_acquire(is_started) == 0),
        builder.emit_if(builder.emit_compare_exchange(is_started, 0, 1)),
    ):
        (state + WorkerState.WORKER_INDEX).store(builder.make_index(worker_index))
        builder.emit_create_semaphore(state + WorkerState.SEMAPHORE)
        builder.emit_start_thread(RUN_WORKER, state)
    is_sleeping = state + WorkerState.IS_SLEEPING
    with (
        builder.emit_if(builder.emit_load_acquire(is_sleeping) != 0),
        builder.emit_if(builder.emit_compare_exchange(is_sleeping, 1, 0)),
    ):
        builder.emit_post_semaphore(state + WorkerState.SEMAPHORE)


def _get_job(builder: DispatcherBuilder, job_index: Value) -> Pointer:
    return builder.get_pool() + PoolState.JOBS + job_index * int(JobState.END)
