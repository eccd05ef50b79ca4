"""Runs a function of nodes on any CPU target, with guard pages around every buffer."""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np

from ulna.backends.cpu import CpuBackend
from ulna.backends.cpu.runtime import executable, scheduler, work_partition
from ulna.backends.cpu.targets import registry
from ulna.backends.protocol import Options
from ulna.backends.reference import ReferenceBackend
from ulna.errors import InputError, ShapeError
from ulna.ir.graph import Graph
from ulna.ir.nodes import Input, Node
from ulna.ir.source import Signature
from ulna.ir.types import TensorSpec, TensorType
from ulna.platform.libraries import load_system_library
from ulna.runtime.engine import Engine
from ulna.runtime.settings import BackendList

NATIVE_TARGETS = {target.name: target for target in registry.list_host_targets()}
HOST_TARGET = registry.select_host_target()
TARGETS = {
    name: NATIVE_TARGETS.get(name) or target.make_portable(HOST_TARGET)
    for name, target in registry.TARGETS.items()
}
"""Every target: native if the host supports it, and otherwise its tiles in portable code."""

POISON_BYTE = 0xFF
"""Uninitialized floats read as NaN."""
PROT_NONE = 0
PAGE_NOACCESS = 1


@dataclass
class FunctionSource:
    """A model source whose graph is `build(*inputs)`, for inputs with the types of `arrays`."""

    build: Callable
    arrays: Sequence[np.ndarray]
    dynamic_axes: Sequence[Sequence[int]] = ()
    """The dynamic axes of the first inputs. The same axis of two inputs is one dimension."""

    @property
    def signature(self):
        specs = []
        for index, array in enumerate(self.arrays):
            shape = list(array.shape)
            if index < len(self.dynamic_axes):
                for axis in self.dynamic_axes[index]:
                    shape[axis] = f"axis{axis}"
            specs.append(TensorSpec(f"x{index}", tuple(shape), array.dtype))
        return Signature(tuple(specs), ())

    def read(self, inputs, output_names):
        outputs = self.build(*inputs)
        return [outputs] if isinstance(outputs, Node) else outputs


class GuardedCpuBackend(CpuBackend):
    """Places the packed weights directly before a guard page."""

    def prepare(self, plan):
        program = plan.compile()
        weights = copy_to_guarded_memory(program.weights, at_end=True)
        return executable.CpuExecutable(replace(program, weights=weights), self._arena_pool)


def make_engine(source, target=None, threads=1, precision="float32"):
    """Return an engine for the cpu backend on `target`, or else for the reference backend."""
    options = Options(threads, precision)
    cpu_backends = [GuardedCpuBackend(options, target)] if target else []
    return Engine(source, BackendList(options, [*cpu_backends, ReferenceBackend()], []))


def make_pipelining_target(target):
    """Return `target` with costs that favor long pipelines and small row tiles."""
    costs = replace(target.costs, cycles_per_work_item=-1, cycles_per_barrier=10**6)
    return replace(target, costs=costs)


@contextmanager
def force_threading():
    """Make the shapes that are bound in the `with` block use all threads and many tasks."""
    with (
        mock.patch.object(scheduler, "MIN_PARALLEL_CYCLES", 0),
        mock.patch.object(work_partition, "MIN_CYCLES_PER_THREAD", 1),
        mock.patch.object(work_partition, "MAX_TASK_OVERHEAD", 10**6),
    ):
        yield


def run_unoptimized(build, arrays):
    """Evaluate `build(*inputs)` on the reference backend, without any graph pass."""
    inputs = [
        Input(f"x{index}", TensorType(array.shape, array.dtype))
        for index, array in enumerate(arrays)
    ]
    graph = Graph(inputs, FunctionSource(build, arrays).read(inputs, ()))
    backend = ReferenceBackend()
    return backend.prepare(backend.configure(graph)).bind({})(*arrays)


def run_with_guard_pages(engine, arrays):
    """Run twice, with the buffers before and then after a guard page. The results must be equal.

    Each run gets poisoned outputs and a new poisoned arena, so it cannot read an earlier result.
    """
    specialization, _ = engine.get_specialization(arrays)
    results = []
    for at_end in (True, False):
        for partition in specialization.partitions:
            if isinstance(partition.executable, executable.CpuExecutable):
                partition.executable.arena_pool.arenas.clear()
        with guard_buffers(at_end):
            results.append(engine.run(*(copy_to_guarded_memory(x, at_end) for x in arrays)))
    assert_same(*results)
    return results[0]


def compare_with_reference(
    build, arrays, target=HOST_TARGET, threads=1, dynamic_axes=(), tolerance=0
):
    """Assert that the cpu backend runs all of `build` and matches the reference. Return steps."""
    source = FunctionSource(build, arrays, dynamic_axes)
    engine = make_engine(source, target, threads)
    specialization, _ = engine.get_specialization(arrays)
    assert [step.reason for step in specialization.steps if step.backend != "cpu"] == []
    actual = run_with_guard_pages(engine, arrays)
    assert_same(actual, make_engine(source).run(*arrays), tolerance)
    return specialization.steps


def make_random_cases(graph):
    """Return a source for the `RandomGraph`, and a list of `(image, expected outputs)`.

    A graph with dynamic axes gets a second, larger image, unless that shape is invalid for it.
    """
    image = graph.draw_image(graph.image_size)
    source = FunctionSource(graph, [image], (graph.dynamic_axes,))
    cases = [(image, make_engine(source).run(image))]
    if graph.dynamic_axes:
        batch, height, width = graph.image_size
        growth = 5 if len(graph.dynamic_axes) > 1 else 0
        larger_image = graph.draw_image((batch + 1, height + growth, width + growth))
        try:
            cases.append((larger_image, make_engine(source).run(larger_image)))
        except InputError:
            import pytest  # Emulated guests import this module, and have no pytest.

            with pytest.raises(ShapeError):
                run_unoptimized(graph, [larger_image])
    return source, cases


def assert_same(actual_outputs, expected_outputs, tolerance=0):
    """`tolerance` applies only to floats, and is relative to an output's largest finite value."""
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        if tolerance and expected.dtype.kind == "f":
            magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            bound = tolerance * magnitude
            np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def make_integer_sampler(seed=0, low=-8, high=8, dtype=np.float32):
    """Return a function that draws integer arrays, whose products sum exactly in any order."""
    rng = np.random.default_rng(seed)
    return lambda *shape: rng.integers(low, high, shape, endpoint=True).astype(dtype)


def allocate_with_guard_pages(size, at_end=True):
    """Return `size` poisoned bytes that end at a guard page, or else start after one."""
    accessible_bytes = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = np.frombuffer(mmap.mmap(-1, accessible_bytes + 2 * mmap.PAGESIZE), np.uint8)
    mapping[:] = POISON_BYTE
    accessible_end = mmap.PAGESIZE + accessible_bytes
    for guard_offset in (0, accessible_end):
        _forbid_access(mapping.ctypes.data + guard_offset)
    start = accessible_end - size if at_end else mmap.PAGESIZE
    return mapping[start : start + size]


def _forbid_access(page_address):
    page = ctypes.c_void_p(page_address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        old_protection = ctypes.byref(ctypes.c_uint32())
        assert load_system_library().VirtualProtect(*page, PAGE_NOACCESS, old_protection)
    else:
        assert load_system_library().mprotect(*page, PROT_NONE) == 0


def copy_to_guarded_memory(array, at_end):
    copy = _allocate_guarded_array(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


@contextmanager
def guard_buffers(at_end):
    """Poison and guard the arenas and outputs that the cpu backend allocates in the block."""
    allocate_arena = partial(allocate_with_guard_pages, at_end=at_end)
    with (
        mock.patch.object(executable, "allocate_aligned", allocate_arena),
        mock.patch.object(executable, "np", SimpleNamespace(empty=_allocate_guarded_array)),
    ):
        yield


def _allocate_guarded_array(shape, dtype, at_end=True):
    memory = allocate_with_guard_pages(math.prod(shape) * dtype.itemsize, at_end)
    return memory.view(dtype).reshape(shape)
