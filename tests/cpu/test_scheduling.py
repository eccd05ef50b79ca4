"""The division of pipelines into tasks, and the dispatcher's work stealing."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ulna
from tests import harness
from tests.graphs import RandomGraph
from tests.runtime import sample
from ulna.backends.cpu.runtime.command_buffer import CommandBufferBuilder, Header
from ulna.backends.cpu.runtime.dim_table import enumerate_segments
from ulna.backends.cpu.runtime.scheduler import PipelineField
from ulna.backends.cpu.runtime.work_partition import (
    Machine,
    Workloads,
    compute_task_ranges,
    select_task_grids,
)
from ulna.ir.nodes import Constant
from ulna.ir.types import INT64
from ulna.ops.linear import MatMul

THREAD_COUNTS = [2, 7, 16, 64]


def make_workloads(row_units, blocks, cycles, weight_cycles=0.0):
    fields = np.broadcast_arrays(*map(np.atleast_1d, (row_units, blocks, cycles, weight_cycles)))
    return Workloads(*fields, *np.full((2, len(fields[0])), 0.01))


@pytest.mark.parametrize("thread_count", [1, *THREAD_COUNTS, 255])
def test_tasks_cover_each_row_and_channel_block_once(thread_count):
    rng = np.random.default_rng(thread_count)
    row_units, blocks, tile_units = rng.integers(1, 40, (3, 50))
    call_counts = rng.integers(1, 3, 50)
    blocks[call_counts > 1] = 1
    workloads = make_workloads(row_units, blocks, 10 ** rng.uniform(3, 9, 50), rng.uniform(0, 1e4))
    grids = select_task_grids(workloads, tile_units, call_counts, Machine(thread_count))
    _, pipelines, tasks = enumerate_segments(grids.task_count)
    counts = [np.zeros(shape, int) for shape in zip(row_units, blocks, strict=True)]
    ranges = compute_task_ranges(grids, pipelines, tasks)
    for pipeline, row_start, row_end, block_start, block_end in zip(
        pipelines, *ranges, strict=True
    ):
        assert block_start < block_end
        counts[pipeline][row_start:row_end, block_start:block_end] += 1
    assert all((count == 1).all() for count in counts)
    assert grids.thread_count.max() <= thread_count


def test_layer_with_few_rows_and_few_blocks_uses_both_axes():
    grids = select_task_grids(make_workloads(7, 9, 1e7), np.array([7]), np.array([1]), Machine(64))
    assert grids.thread_count.tolist() == [63]


def test_slow_cores_justify_more_tasks():
    workloads = make_workloads(56, 1, 1e6, weight_cycles=1e4)
    fast_grids, mixed_grids = (
        select_task_grids(workloads, np.array([56]), np.array([1]), Machine(4, has_slow_cores))
        for has_slow_cores in (False, True)
    )
    assert fast_grids.task_count[0] == 4 < mixed_grids.task_count[0]


@pytest.mark.parametrize("thread_count", [1, 255])
def test_task_indices_fit_in_16_bits(thread_count):
    workloads = make_workloads(2**31 - 1, [1, 3, 1000], 1e13, 1e12)
    grids = select_task_grids(
        workloads, np.ones(3, INT64), np.array([2, 1, 1]), Machine(thread_count)
    )
    assert grids.task_count.max() < 2**16


@pytest.mark.parametrize("thread_count", THREAD_COUNTS)
def test_outputs_do_not_depend_on_the_thread_count(thread_count):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((96, 500), np.float32)
    matrix = rng.standard_normal((7, 96), np.float32)
    source = harness.FunctionSource(lambda x: MatMul()(x, Constant(weights)), [matrix])
    image = sample.make_image(150, 60)

    def run_models(threads):
        model = ulna.load(sample.make_model_bytes(), threads=threads)
        engine = harness.make_engine(source, harness.HOST_TARGET, threads)
        return [model(image), *harness.run_with_guard_pages(engine, [matrix])]

    with harness.force_threading():
        harness.assert_same(run_models(thread_count), run_models(1))


@pytest.mark.parametrize("seed", range(4))
def test_any_task_of_a_pipeline_can_start_cold(seed, monkeypatch):
    """With one thread per task, every task recomputes the rows that it needs from earlier ones."""
    source, cases = harness.make_random_cases(RandomGraph(seed, quantized=seed % 2))
    target = harness.make_pipelining_target(harness.HOST_TARGET)
    expected = [harness.make_engine(source, target, 3).run(image) for image, _ in cases]
    bind_dims = CommandBufferBuilder.bind_dims

    def bind_with_more_threads(*arguments):
        command_buffer = bind_dims(*arguments)
        header = command_buffer.data[: 8 * len(Header)].view(INT64)
        table = command_buffer.data[
            header[Header.PIPELINES_START] : header[Header.WORK_ITEMS_START]
        ]
        pipelines = table.view(INT64).reshape(-1, len(PipelineField))
        parallel = pipelines[:, PipelineField.THREAD_COUNT] > 1
        task_counts = pipelines[parallel, PipelineField.TASK_COUNT]
        pipelines[parallel, PipelineField.THREAD_COUNT] = np.minimum(task_counts, 64)
        header[Header.THREAD_COUNT] = 64
        arena_bytes = command_buffer.layout.scratch_start + 64 * header[Header.SCRATCH_STRIDE]
        return dataclasses.replace(command_buffer, arena_bytes=int(arena_bytes))

    monkeypatch.setattr(CommandBufferBuilder, "bind_dims", bind_with_more_threads)
    with harness.force_threading():
        engine = harness.make_engine(source, target, 3)
        for (image, _), expected_outputs in zip(cases, expected, strict=True):
            harness.assert_same(harness.run_with_guard_pages(engine, [image]), expected_outputs)


@pytest.mark.parametrize("caller_count", [3, 20])
def test_concurrent_callers_share_the_workers(caller_count):
    """Three callers each get a part of the workers. Twenty exceed the pool's job slots."""
    model = ulna.load(sample.make_model_bytes(), threads=16)
    images = [sample.make_image(120, 60, seed) for seed in range(caller_count)]
    expected_outputs = [*map(model, images)]

    def check_calls(image, expected):
        return all(np.array_equal(model(image), expected) for _ in range(20))

    with ThreadPoolExecutor(caller_count) as executor:
        assert all(executor.map(check_calls, images, expected_outputs))
