"""The backend's behavior outside kernels: adapters, fallbacks, limits, threads and failures."""

import dataclasses
import gc
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import ulna
from tests import harness
from tests.gpu.harness import (
    SMALL_GPU,
    collect_fallback_reasons,
    compare_with_reference,
    make_engine,
)
from ulna import nn
from ulna.backends.gpu.compiler.assembly import assign_slots
from ulna.backends.gpu.kernels.views import Buffer
from ulna.backends.gpu.runtime import binding, discovery
from ulna.backends.gpu.target import REQUIRED_LIMITS, STORAGE_BUFFER_LIMIT
from ulna.ir.nodes import Constant
from ulna.ir.types import FLOAT32
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add, Function, Neg
from ulna.ops.linear import Dense
from ulna.ops.reduction import Reduce
from ulna.runtime.executor import bind_specialization

draw_array = harness.make_integer_sampler()
WEIGHTS = draw_array(4, 3, 3, 4)
UNSUPPORTED_OP = Function("tan")
"""Neither `gpu` nor `cpu` has a kernel for it."""


def compile_network(backend="gpu"):
    image = ulna.Input("image", (1, None, None, 4), "float32")
    features = nn.conv2d(image, WEIGHTS, stride=2, padding="same", activation="relu")
    output = nn.depthwise_conv2d(features, WEIGHTS[:1], stride=2, padding="same")
    return ulna.compile(output, backend=backend)


def get_device(model):
    return model.engine.backend_list.backends[0].device


def build_dense(x):
    return Dense()(x, Constant(WEIGHTS[:, 0, 0]), Constant(WEIGHTS[0, 0, 0]))


def partition_with_cpu(build):
    """Return the steps, and the backend of each partition, for the backends `gpu` and `cpu`."""
    source = harness.FunctionSource(build, [draw_array(2, 4)])
    engine = make_engine(source, with_cpu=True)
    expected = harness.make_engine(source).run(*source.arrays)
    harness.assert_same(engine.run(*source.arrays), expected, 1e-5)
    specialization, _ = engine.get_specialization(source.arrays)
    steps = specialization.steps
    return steps, [steps[partition.first_step].backend for partition in specialization.partitions]


def test_the_device_has_the_requested_api_and_the_minimum_limits(adapter):
    assert adapter.api == os.environ.get("ULNA_GPU", adapter.api)
    if adapter.api == "gles" and adapter.software:
        assert "OpenGL ES 3.1" in adapter.driver
    expected_limits = REQUIRED_LIMITS | {STORAGE_BUFFER_LIMIT: adapter.target.max_storage_buffers}
    assert expected_limits.items() <= get_device(compile_network()).handle.limits.items()


def test_a_new_size_compiles_no_shader_and_a_call_is_one_submission():
    model = compile_network()
    reference = compile_network("reference")
    handle = get_device(model).handle
    sizes = [9, 9, 9, 40, 3, 9, 9, 3, 9]
    with (
        mock.patch.object(handle, "create_shader_module") as create_shader_module,
        mock.patch.object(handle.queue, "submit", wraps=handle.queue.submit) as submit,
    ):
        for size in sizes:
            image = draw_array(1, size, size + 2, 4)
            np.testing.assert_array_equal(model(image), reference(image))
    assert create_shader_module.call_count == 0
    assert submit.call_count == len(sizes)


def test_work_beyond_the_watchdog_budget_is_split_into_submissions():
    def build(x):
        return build_dense(RELU(build_dense(RELU(build_dense(x)))))

    target = dataclasses.replace(SMALL_GPU, max_submission_operations=100_000)
    source = harness.FunctionSource(build, [draw_array(2, 4)], [(0,)])
    engine = make_engine(source, target)
    engine.get_specialization(source.arrays)
    queue = engine.backend_list.backends[0].device.handle.queue
    for row_count, expected_submission_count in (2, 1), (50_000, 3):
        x = draw_array(row_count, 4)
        with mock.patch.object(queue, "submit", wraps=queue.submit) as submit:
            harness.assert_same(engine.run(x), harness.make_engine(source).run(x))
        assert submit.call_count == expected_submission_count


def test_outputs_that_exceed_a_shared_download_buffer_get_another(monkeypatch):
    monkeypatch.setattr(binding, "_MAX_SHARED_DOWNLOAD_BYTES", 100)
    compare_with_reference(
        lambda x: [RELU(x), Neg()(x), build_dense(x)],
        *([draw_array(row_count, 4)] for row_count in (2, 3, 9, 2)),
        dynamic_axes=[(0,)],
    )


def test_concurrent_calls_return_independent_results():
    models = [compile_network(), pickle.loads(pickle.dumps(compile_network()))]
    reference = compile_network("reference")
    images = [draw_array(1, 3 + index % 13, 20 - index % 7, 4) for index in range(64)]
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(lambda index: models[index % 2](images[index]), range(64)))
    for model in models:
        model.close()
    for image, result in zip(images, results, strict=True):
        np.testing.assert_array_equal(result, reference(image))
        assert result.flags.owndata


def test_closing_a_model_releases_its_buffers():
    wgpu = pytest.importorskip("wgpu")

    def count_buffers():
        gc.collect()
        return wgpu.diagnostics.object_counts.get_dict()["Buffer"]["count"]

    initial_count = count_buffers()
    model = compile_network()
    for _ in range(3):
        model(draw_array(1, 5, 5, 4))
    assert count_buffers() > initial_count
    model.close()
    assert count_buffers() == initial_count


def test_a_slot_is_reused_after_the_last_use_of_its_buffer():
    a, b, c, d = (Buffer(FLOAT32, vec4_count) for vec4_count in (1, 8, 2, 8))
    slots = assign_slots([[a], [a, b], [b, c], [c, d], [d]])
    assert slots[a] == slots[c] != slots[b] == slots[d]


@pytest.mark.parametrize("use_timestamps", [True, False])
def test_trace_events_cover_each_task_in_order(use_timestamps):
    model = compile_network()
    image = draw_array(1, 30, 30, 4)
    device = get_device(model)
    specialization, dim_bindings = model.engine.get_specialization([image])
    events = []
    with mock.patch.object(device, "has_timestamps", device.has_timestamps and use_timestamps):
        start = time.perf_counter()
        (result,) = bind_specialization(specialization, dim_bindings, events)(image)
        end = time.perf_counter()
    np.testing.assert_array_equal(result, model(image))
    assert [event.task for event in events] == [step.id for step in model.steps]
    timestamps = [start, *(value for event in events for value in (event.start, event.end)), end]
    assert timestamps == sorted(timestamps)


def test_cheap_layers_between_unsupported_ones_stay_on_the_host():
    steps, backends = partition_with_cpu(
        lambda x: build_dense(UNSUPPORTED_OP(RELU(UNSUPPORTED_OP(build_dense(x)))))
    )
    assert backends == ["gpu", "reference", "cpu", "reference", "gpu"]
    assert "gpu: shaders have no 'tan'" in steps[1].reason
    assert steps[2].reason.startswith("gpu: the node has too little work")


def test_independent_host_work_precedes_the_only_device_partition():
    _, backends = partition_with_cpu(
        lambda x: Add()(build_dense(x), build_dense(UNSUPPORTED_OP(RELU(UNSUPPORTED_OP(x)))))
    )
    assert backends.index("gpu") == len(backends) - 1


def test_cheap_layers_join_a_device_partition_but_do_not_add_one():
    _, backends = partition_with_cpu(lambda x: RELU(UNSUPPORTED_OP(RELU(build_dense(RELU(x))))))
    assert backends == ["gpu", "reference", "cpu"]
    _, backends = partition_with_cpu(RELU)
    assert backends == ["gpu"]


def test_an_oversized_tensor_falls_back_if_static_and_raises_if_dynamic():
    target = dataclasses.replace(SMALL_GPU, max_buffer_bytes=1024)
    message = "a tensor's size in bytes is 1,040, which exceeds the device's limit of 1,024"
    assert collect_fallback_reasons(RELU, [draw_array(65, 4)], target) == {f"gpu: {message}"}
    engine = make_engine(harness.FunctionSource(RELU, [draw_array(65, 4)], [(0,)]), target)
    with pytest.raises(ulna.BackendError, match=message):
        engine.run(draw_array(65, 4))
    assert engine.run(draw_array(64, 4))[0].min() == 0


def test_a_loop_that_a_driver_may_truncate_falls_back():
    ones = np.ones((1, 4_400_000), FLOAT32)
    operands = Constant(ones), Constant([0], FLOAT32)
    (reason,) = collect_fallback_reasons(lambda x: Dense()(x, *operands), [ones])
    assert "a shader's iteration count" in reason


def test_an_integer_mean_that_may_overflow_falls_back():
    (reason,) = collect_fallback_reasons(Reduce("mean", (0,)), [np.full(70_000, -32768, np.int16)])
    assert "the bound of an integer sum" in reason


def test_a_software_adapter_is_used_only_on_request(adapter, monkeypatch):
    software_adapter = dataclasses.replace(adapter, software=True)
    open_devices = {software_adapter: get_device(compile_network())}
    monkeypatch.setattr(discovery.INSTANCE, "list_adapters", lambda _: [software_adapter])
    monkeypatch.setattr("ulna.backends.gpu.runtime.device._open_devices", open_devices)
    monkeypatch.delenv("ULNA_GPU", raising=False)
    for step in compile_network(["gpu", "cpu"]).steps:
        assert step.backend == "cpu"
        assert step.reason.endswith("runs in software")
    assert compile_network().steps[0].backend == "gpu"
    monkeypatch.setenv("ULNA_GPU", adapter.api)
    assert compile_network(["gpu", "cpu"]).steps[0].backend == "gpu"


def test_a_missing_adapter_raises_unless_another_backend_is_named(monkeypatch):
    monkeypatch.setattr(discovery.INSTANCE, "list_adapters", lambda _: [])
    with pytest.raises(ulna.BackendError, match="no GPU with compute shaders was found"):
        compile_network()
    assert compile_network(["gpu", "cpu"]).steps[0].reason.startswith("gpu: no GPU")


def test_an_unknown_api_raises(monkeypatch):
    monkeypatch.setenv("ULNA_GPU", "cuda")
    with pytest.raises(ulna.BackendError, match="one of vulkan, metal, dx12, gles, not 'cuda'"):
        compile_network()


def test_the_error_for_missing_wgpu_names_the_extra(monkeypatch):
    monkeypatch.setattr(discovery, "INSTANCE", type(discovery.INSTANCE)())
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(ulna.BackendError, match=r"ulna\[gpu\]"):
        compile_network()


def test_a_lost_device_raises_and_the_next_model_opens_a_new_one():
    model = compile_network()
    image = draw_array(1, 5, 5, 4)
    expected = model(image)
    get_device(model).handle.destroy()
    for _ in range(2):
        with pytest.raises(ulna.BackendError, match="was lost"):
            model(image)
    np.testing.assert_array_equal(compile_network()(image), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the platform has no fork")
def test_a_forked_child_gets_an_error_and_exits(adapter):
    script = """
import os, sys, numpy as np, ulna
x = ulna.Input("x", (4,), "float32")
model = ulna.compile(x + x, backend="gpu")
ones = np.ones(4, "float32")
model(ones)
if os.fork() == 0:
    try:
        model(ones)
    except ulna.BackendError as error:
        print(error)
    model.close()
    print("child", ulna.compile(x + x, backend=["gpu", "reference"])(ones), flush=True)
    # Mesa's OpenGL registers an exit handler that may crash in a child.
    (sys.exit if os.environ["ULNA_GPU"] == "vulkan" else os._exit)(0)
print("parent", os.wait()[1], model(ones))
"""
    environment = os.environ | {"ULNA_GPU": adapter.api}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert process.returncode == 0, process.stderr
    assert "forked from one that had opened it" in process.stdout
    assert process.stdout.endswith("child [2. 2. 2. 2.]\nparent 0 [2. 2. 2. 2.]\n")
