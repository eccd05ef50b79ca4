"""Runs a function of nodes on the GPU, in buffers that are initially poisoned."""

from unittest import mock

import numpy as np

from tests import harness
from ulna.backends.cpu import CpuBackend
from ulna.backends.gpu import GpuBackend
from ulna.backends.gpu.runtime.device import Device
from ulna.backends.gpu.target import Target
from ulna.backends.protocol import Options
from ulna.backends.reference import ReferenceBackend
from ulna.runtime.engine import Engine
from ulna.runtime.settings import BackendList

MAX_BUFFER_BYTES = 1 << 27
"""The minimum that OpenGL ES 3.1 requires."""
SMALL_GPU = Target(MAX_BUFFER_BYTES, accumulator_count=8, min_invocation_count=1)
"""Any dispatch occupies this target, so even a small layer gets full tiles."""
LARGE_GPU = Target(MAX_BUFFER_BYTES, accumulator_count=16, min_invocation_count=16384)
"""No test occupies this target, so layers get small tiles and split sums."""


def make_engine(source, target=SMALL_GPU, precision="float32", with_cpu=False):
    options = Options(1, precision)
    cpu_backends = [CpuBackend(options)] if with_cpu else []
    backends = [GpuBackend(options, target), *cpu_backends, ReferenceBackend()]
    return Engine(source, BackendList(options, backends, []))


def get_steps(engine, arrays):
    specialization, _ = engine.get_specialization(arrays)
    return specialization.steps


def run_poisoned(engine, arrays):
    """Fill new buffers with NaN, which exposes reads of row padding and of unwritten elements."""
    create_buffer = Device.create_buffer

    def create_poisoned_buffer(device, size, usage):
        buffer = create_buffer(device, size, usage)
        if usage.startswith("STORAGE"):
            device.write_array(buffer, np.full(buffer.size, harness.POISON_BYTE, np.uint8))
        return buffer

    with mock.patch.object(Device, "create_buffer", create_poisoned_buffer):
        return engine.run(*arrays)


def compare_with_reference(
    build, *feeds, target=SMALL_GPU, dynamic_axes=(), tolerance=0, precision="float32"
):
    """Assert that `gpu` runs all of `build`, and matches the reference on each list of arrays.

    Return the steps.
    """
    source = harness.FunctionSource(build, feeds[0], dynamic_axes)
    engine = make_engine(source, target, precision)
    reference = harness.make_engine(source)
    steps = get_steps(engine, feeds[0])
    assert [step.reason for step in steps if step.backend != "gpu"] == []
    for arrays in feeds:
        harness.assert_same(run_poisoned(engine, arrays), reference.run(*arrays), tolerance)
    return steps


def collect_fallback_reasons(build, arrays, target=SMALL_GPU):
    """Assert that the results match the reference, and return why steps did not run on `gpu`."""
    source = harness.FunctionSource(build, arrays)
    engine = make_engine(source, target)
    harness.assert_same(engine.run(*arrays), harness.make_engine(source).run(*arrays), 1e-5)
    return {step.reason for step in get_steps(engine, arrays) if step.backend != "gpu"}
