"""Contract tests of `OrtValue`, devices, I/O binding and initializer overrides."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from tests.compat.models import BIAS, EXPECTED_OUTPUTS, FEED, ONNX_CONTENT, X
from ulna.compat import onnxruntime as compat

ONES = np.ones(2, np.float32)


@pytest.fixture
def session(ort):
    return ort.InferenceSession(ONNX_CONTENT)


def make_initializer_model(ir_version=8):
    """Return `y = x * scale + offset`. Of the two initializers, only `scale` is also an input."""
    return onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["": 7]>
        graph (float[2] x, float[n] scale) => (float[2] y)
        <float[2] scale = {{2, 3}}, float[2] offset = {{10, 20}}>
        {{
            scaled = Mul(x, scale)
            y = Add(scaled, offset)
        }}
    """)


def test_io_binding_writes_bound_and_allocated_outputs(ort, session):
    binding = session.io_binding()
    x = ort.OrtValue.ortvalue_from_numpy(np.zeros_like(X))
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("bias", BIAS)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    z = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.bind_ortvalue_output("z", z)
    binding.bind_output("y")
    x.update_inplace(X)

    session.run_with_iobinding(binding)

    binding.synchronize_outputs()
    assert_array_equal(binding.copy_outputs_to_cpu(), EXPECTED_OUTPUTS[::-1])
    assert_array_equal([z.numpy(), binding.get_outputs()[1].numpy()], EXPECTED_OUTPUTS[::-1])
    assert (z.shape(), z.data_type(), z.device_name()) == ([2, 3], "tensor(float)", "cpu")


def test_io_binding_accepts_buffer_addresses(session):
    binding = session.io_binding()
    y = np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_input("bias", "cpu", 0, onnx.TensorProto.FLOAT, (), BIAS.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)

    session.run_with_iobinding(binding)

    assert_array_equal(y, EXPECTED_OUTPUTS[0])
    binding.bind_output("y", "cpu", 0, np.float32, (3, 2), y.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_ort_values_share_memory_and_can_be_fed(ort, session):
    feed = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in FEED.items()}
    assert feed["x"].data_ptr() == X.ctypes.data
    assert_array_equal(
        [x.numpy() for x in session.run_with_ort_values(None, feed)], EXPECTED_OUTPUTS
    )
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0)


def test_session_io_binding_takes_ort_devices(ort, capi, session):
    device = capi.OrtDevice(capi.OrtDevice.cpu(), capi.OrtDevice.default_memory(), 0)
    z = np.zeros_like(X)
    binding = ort.SessionIOBinding(session._sess)
    binding.bind_input("x", device, np.float32, X.shape, X.ctypes.data)
    binding.bind_input("bias", BIAS)
    binding.bind_output("y", device)
    binding.bind_output("z", device, np.float32, z.shape, z.ctypes.data)

    session._sess.run_with_iobinding(binding, None)

    assert_array_equal([binding.copy_outputs_to_cpu()[0], z], EXPECTED_OUTPUTS)


def test_ort_device_reports_its_type_and_id(ort, capi):
    assert ort.OrtDevice.make("cpu", 0).device_type() == capi.OrtDevice.cpu()
    device = ort.OrtDevice.make("cuda", 1)
    assert (device.device_type(), device.device_id()) == (capi.OrtDevice.cuda(), 1)
    with pytest.raises(Exception, match="abacus"):
        ort.OrtDevice.make("abacus", 0)


def test_memory_info_describes_a_cpu_allocator(ort):
    allocator_type = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    info = ort.OrtMemoryInfo("Cpu", allocator_type, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(info, ort.OrtArenaCfg(0, -1, -1, -1))

    value = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.int32, memory_info=info)

    assert (info.name, info.allocator_type, info.device_id) == ("Cpu", allocator_type, 0)
    assert (value.device_name(), value.shape()) == ("cpu", [2, 3])
    assert (value.element_type(), value.tensor_size_in_bytes()) == (onnx.TensorProto.INT32, 24)


@pytest.mark.parametrize("as_capsule", [False, True])
def test_dlpack_shares_memory_in_both_directions(ort, as_capsule):
    array = np.zeros_like(X)
    value = ort.OrtValue.from_dlpack(array.__dlpack__() if as_capsule else array)

    value.update_inplace(X)

    assert_array_equal(array, X)
    assert value.__dlpack_device__() == array.__dlpack_device__()
    assert np.from_dlpack(value).ctypes.data == array.ctypes.data
    assert ort.OrtValue.from_dlpack(value._ortvalue.to_dlpack()).data_ptr() == array.ctypes.data


def test_feed_overrides_an_initializer_for_one_run(ort, capi, tmp_path):
    onnx.save(make_initializer_model(), tmp_path / "model.onnx")
    for _ in "cache miss", "cache hit":
        session = ort.InferenceSession(tmp_path / "model.onnx")
        (initializer,) = session.get_overridable_initializers()

        assert (initializer.name, initializer.shape) == ("scale", ["n"])
        assert [arg.name for arg in session.get_inputs()] == ["x"]
        assert_array_equal(session.run(None, {"x": ONES, "scale": 5 * ONES}), [[15, 25]])
        assert_array_equal(session.run(None, {"x": ONES, "scale": ONES[:1]}), [[11, 21]])
        assert_array_equal(session.run(None, {"x": ONES}), [[12, 23]])
    with pytest.raises(capi.InvalidArgument):
        session.run(None, {"x": ONES, "offset": ONES})


def test_initializers_of_ir_version_3_are_not_overridable(ort):
    session = ort.InferenceSession(make_initializer_model(ir_version=3).SerializeToString())
    assert session.get_overridable_initializers() == []


def test_add_initializer_replaces_the_value_of_the_file(ort):
    value = ort.OrtValue.ortvalue_from_numpy(ONES)
    options = ort.SessionOptions()
    options.add_initializer("offset", value)
    options.add_initializer("absent", value)

    session = ort.InferenceSession(make_initializer_model().SerializeToString(), options)

    assert_array_equal(session.run(None, {"x": ONES}), [[3, 4]])


def test_external_initializers_replace_a_missing_data_file(ort, capi):
    model = make_initializer_model()
    value = ort.OrtValue.ortvalue_from_numpy(ONES)
    options = ort.SessionOptions()
    options.add_external_initializers(["offset"], [value])
    with pytest.raises(capi.Fail, match="external"):
        ort.InferenceSession(model.SerializeToString(), options)
    offset = model.graph.initializer[1]
    offset.ClearField("float_data")
    offset.data_location = onnx.TensorProto.EXTERNAL
    offset.external_data.add(key="location", value="absent.bin")

    session = ort.InferenceSession(model.SerializeToString(), options)

    assert_array_equal(session.run(None, {"x": ONES}), [[3, 4]])


def test_added_initializers_are_not_written_to_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(make_initializer_model(), tmp_path / "model.onnx")
    options = compat.SessionOptions()
    options.add_initializer("offset", compat.OrtValue.ortvalue_from_numpy(ONES))

    session = compat.InferenceSession(tmp_path / "model.onnx", options)

    assert_array_equal(session.run(None, {"x": ONES}), [[3, 4]])
    assert not list(tmp_path.glob("cache/*"))
