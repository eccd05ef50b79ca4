"""Contract tests of `InferenceSession`: loading, metadata, options and runs."""

import json
import pickle
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import ulna
from tests import data
from tests.compat.models import EXPECTED_OUTPUTS, FEED, ONNX_CONTENT, X, make_onnx_proto
from tests.onnx import make
from tests.onnx.make import make_node
from ulna.compat import onnxruntime as compat
from ulna.ops import random


def describe_args(args):
    return [(arg.name, arg.type, arg.shape) for arg in args]


@pytest.fixture
def session(ort):
    return ort.InferenceSession(ONNX_CONTENT)


@pytest.mark.parametrize(
    ("names", "output_indices"), [(None, [0, 1]), ([], [0, 1]), (["z", "y"], [1, 0]), (("z",), [1])]
)
def test_run_returns_the_requested_outputs_as_a_list(session, names, output_indices):
    outputs = session.run(names, FEED)

    assert type(outputs) is list
    assert_array_equal(outputs, [EXPECTED_OUTPUTS[index] for index in output_indices], strict=True)


def test_session_accepts_a_path_or_bytes(ort, tmp_path):
    path = tmp_path / "модель 1.onnx"
    path.write_bytes(ONNX_CONTENT)
    for source in path, str(path), ONNX_CONTENT:
        session = ort.InferenceSession(path_or_bytes=source)
        assert_array_equal(session.run(output_names=None, input_feed=FEED), EXPECTED_OUTPUTS)
        assert session._model_path == (None if source is ONNX_CONTENT else str(path))
    with pytest.raises(TypeError):
        ort.InferenceSession(3)


def test_run_converts_lists_strided_arrays_and_ort_values(ort, session):
    x_float64 = X.astype(np.float64)
    for x in X.tolist(), list(x_float64), np.asfortranarray(X), ort.OrtValue.ortvalue_from_numpy(X):
        assert_array_equal(session.run(None, FEED | {"x": x}), EXPECTED_OUTPUTS)
    assert session.run(["y"], FEED | {"x": [[2**24 + 1] * 3]})[0].dtype == np.float32


@pytest.mark.parametrize("bias", [np.float32([1]), np.ones((2, 3), np.float32)])
def test_scalar_input_accepts_any_shape(session, bias):
    assert_array_equal(session.run(None, FEED | {"bias": bias}), EXPECTED_OUTPUTS)


def test_list_is_a_tensor_for_an_input_of_unknown_rank(ort):
    case = make.make_single_node_model("Neg", make.DynamicInput(X, None))
    session = ort.InferenceSession(case.content)

    assert session.get_inputs()[0].shape == []
    assert_array_equal(session.run(None, {"x0": X.tolist()})[0], -X, strict=True)


def test_run_accepts_sequences_and_omitted_optionals(ort):
    tensor = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [2, 3])
    sequence = onnx.helper.make_sequence_type_proto(tensor)
    model = make.make_proto(
        [
            make_node("SequenceInsert", "sequence x", "extended"),
            make_node("OptionalHasElement", "optional", "has_element"),
        ],
        {"x": X},
        [
            onnx.helper.make_value_info("extended", sequence),
            make.make_value_info("has_element", bool, ()),
        ],
    )
    model.graph.input.append(onnx.helper.make_value_info("sequence", sequence))
    optional = onnx.helper.make_optional_type_proto(tensor)
    model.graph.input.append(onnx.helper.make_value_info("optional", optional))
    session = ort.InferenceSession(model.SerializeToString())

    extended, has_element = session.run(None, {"x": X, "sequence": [-X]})

    assert_array_equal(extended, [-X, X])
    assert not has_element
    assert describe_args(session.get_inputs()[1:]) == [
        ("sequence", "seq(tensor(float))", []),
        ("optional", "optional(tensor(float))", [2, 3]),
    ]


@pytest.mark.parametrize(
    ("names", "overrides"),
    [
        (["intermediate"], {}),
        (None, {"other": X}),
        (None, {"x": X.astype(np.float64)}),
        (None, {"x": X[0]}),
        (None, {"x": X.T}),
    ],
)
def test_invalid_name_dtype_or_shape_raises_invalid_argument(session, capi, names, overrides):
    with pytest.raises(capi.InvalidArgument):
        session.run(names, FEED | overrides)


def test_missing_input_raises_value_error(session):
    with pytest.raises(ValueError, match="bias"):
        session.run(None, {"x": X})


def test_load_errors_have_distinct_types(ort, capi, tmp_path):
    with pytest.raises(capi.NoSuchFile, match="absent"):
        ort.InferenceSession(tmp_path / "absent.onnx")
    for content in ONNX_CONTENT[:50], b"<!doctype html><title>Not found</title>":
        (tmp_path / "truncated.onnx").write_bytes(content)
        with pytest.raises(capi.InvalidProtobuf, match="truncated"):
            ort.InferenceSession(tmp_path / "truncated.onnx")
    with pytest.raises(capi.InvalidGraph):
        ort.InferenceSession(make.make_single_node_model("Add", X).content)
    with pytest.raises(capi.Fail, match="Unknown"):
        ort.InferenceSession(make.make_single_node_model("other::Unknown", X).content)
    assert issubclass(capi.RuntimeException, Exception)


def test_inputs_and_outputs_report_name_type_and_shape(session):
    session.get_inputs()[0].shape[0] = 1

    assert describe_args(session.get_inputs()) == [
        ("x", "tensor(float)", ["batch", 3]),
        ("bias", "tensor(float)", []),
    ]
    assert describe_args(session.get_outputs()) == [
        ("y", "tensor(float)", ["batch", 3]),
        ("z", "tensor(float)", [session.get_outputs()[1].shape[0], 3]),
    ]


@pytest.mark.parametrize(
    ("dtype", "name"),
    [("float64", "double"), ("float16",) * 2, ("int64",) * 2, ("bool",) * 2, (object, "string")],
)
def test_type_names_and_dynamic_dims_are_reported_as_declared(ort, dtype, name):
    case = make.make_single_node_model(
        "Identity", make.make_dynamic(np.zeros((1, 1, 1, 1), dtype), "?", None, -1, "n")
    )
    session = ort.InferenceSession(case.content)

    assert describe_args(session.get_inputs()) == [
        ("x0", f"tensor({name})", ["?", None, None, "n"])
    ]
    assert session.get_outputs()[0].type == f"tensor({name})"


def test_metadata_is_preserved_exactly(ort, tmp_path):
    alphabet = "a\n \n\u3000\r\n字\x00\n"
    model = make_onnx_proto()
    model.producer_name = "exporter"
    model.doc_string = "description"
    model.model_version = 7
    onnx.helper.set_model_props(model, {"character": alphabet, "": ""})
    onnx.save(model, tmp_path / "model.onnx")
    for _ in "cache miss", "cache hit":
        metadata = ort.InferenceSession(tmp_path / "model.onnx").get_modelmeta()
        assert metadata.custom_metadata_map == {"character": alphabet, "": ""}
        assert (metadata.producer_name, metadata.description, metadata.version) == (
            "exporter",
            "description",
            7,
        )
        assert (metadata.graph_name, metadata.domain, metadata.graph_description) == (
            "graph",
            "",
            "",
        )


def test_tuning_options_are_accepted(ort):
    options = ort.SessionOptions()
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 2
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 2)
    ort.set_default_logger_severity(3)
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]

    session = ort.InferenceSession(
        ONNX_CONTENT, options, providers, disabled_optimizers=["NchwcTransformer"]
    )

    assert_array_equal(session.run(None, FEED, ort.RunOptions()), EXPECTED_OUTPUTS)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
    stored_options = session.get_session_options()
    assert (stored_options.execution_mode.name, int(stored_options.graph_optimization_level)) == (
        "ORT_PARALLEL",
        1,
    )
    assert stored_options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_optimized_model_file_can_be_loaded(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(ONNX_CONTENT, options)
    session = ort.InferenceSession(tmp_path / "optimized.onnx")
    assert_array_equal(session.run(None, FEED), EXPECTED_OUTPUTS)


def test_unavailable_provider_warns_and_falls_back_to_cpu(ort):
    assert "CPUExecutionProvider" in ort.get_available_providers()
    assert ort.get_device() == "CPU"
    assert [int(field) for field in ort.__version__.split(".")] >= [1, 20]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(
            ONNX_CONTENT,
            providers=["CUDAExecutionProvider", "CPUExecutionProvider"],
            provider_options=[{"device_id": 0}, {}],
        )
    assert session.get_providers() == session._providers == ["CPUExecutionProvider"]
    session.set_providers(["CPUExecutionProvider"])
    assert session._provider_options == {"CPUExecutionProvider": {}}
    with pytest.raises(ValueError, match="provider"):
        ort.InferenceSession(ONNX_CONTENT, providers=[3], enable_fallback=False)


def test_subclass_can_pickle_itself_as_its_path(ort, tmp_path, monkeypatch):
    class PicklableSession(ort.InferenceSession):
        __qualname__ = "PicklableSession"

        def __init__(self, path):
            super().__init__(path)
            self._model = self.model_path = path

        def __getstate__(self):
            return self.model_path

        __setstate__ = __init__

    monkeypatch.setitem(globals(), "PicklableSession", PicklableSession)
    monkeypatch.setattr(PicklableSession, "__module__", __name__)
    (tmp_path / "model.onnx").write_bytes(ONNX_CONTENT)

    session = pickle.loads(pickle.dumps(PicklableSession(tmp_path / "model.onnx")))

    assert isinstance(session, ort.capi.onnxruntime_inference_collection.InferenceSession)
    assert_array_equal(session.run(None, FEED), EXPECTED_OUTPUTS)


def test_terminate_option_rejects_the_run(ort, session, capi):
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(capi.Fail, match="terminate"):
        session.run(None, FEED, options)


def test_run_async_calls_back_on_another_thread(ort):
    callbacks = queue.Queue()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(ONNX_CONTENT, options)

    def record_callback(*arguments):
        callbacks.put((*arguments, threading.get_ident()))

    def run_and_wait(feed):
        session.run_async(["z"], feed, record_callback, "user data")
        return callbacks.get(timeout=30)

    outputs, user_data, error, thread_id = run_and_wait(FEED)
    assert_array_equal(outputs, EXPECTED_OUTPUTS[1:])
    assert (user_data, error) == ("user data", "")
    assert thread_id != threading.get_ident()
    outputs, _, error, _ = run_and_wait(FEED | {"x": X.T})
    assert outputs == []
    assert "x" in error


@pytest.mark.parametrize("name", ["mnist.onnx", "silero_vad.onnx", "yunet_s_dynamic.onnx"])
def test_real_model_matches_onnxruntime(name):
    session = compat.InferenceSession(data.get_path(name))
    original = onnxruntime.InferenceSession(data.get_path(name))
    feed = data.make_feed(name, ulna.load(data.get_path(name)).inputs)

    assert describe_args(session.get_inputs()) == describe_args(original.get_inputs())
    for actual, expected in zip(session.get_outputs(), original.get_outputs(), strict=True):
        assert (actual.name, actual.type) == (expected.name, expected.type)
        for actual_dim, expected_dim in zip(actual.shape, expected.shape, strict=True):
            assert expected_dim in (actual_dim, None)  # Ulna may infer more sizes.
    if "sr" in feed:
        feed["sr"] = feed["sr"][None]  # Many programs pass this scalar with rank 1.
    for actual, expected in zip(session.run(None, feed), original.run(None, feed), strict=True):
        data.assert_close(actual, expected)


def test_overrides_select_the_backend(specializations, monkeypatch):
    monkeypatch.setitem(ulna.compat.overrides, "backend", "reference")
    assert_array_equal(compat.InferenceSession(ONNX_CONTENT).run(None, FEED), EXPECTED_OUTPUTS)
    assert {step.backend for step in specializations[0].steps} == {"reference"}


def test_unsupported_features_raise_errors_that_name_them():
    with pytest.raises(ulna.UnsupportedError, match="register_op"):
        compat.SessionOptions().register_custom_ops_library("libops.so")
    with pytest.raises(AttributeError, match="does not support SparseTensor"):
        compat.SparseTensor  # noqa: B018


def test_suffix_of_a_compiled_model_is_ignored(tmp_path):
    path = tmp_path / "model.ulna"
    path.write_bytes(ONNX_CONTENT)
    assert_array_equal(compat.InferenceSession(path).run(None, FEED), EXPECTED_OUTPUTS)


@pytest.mark.parametrize(
    ("labels", "key_type"),
    [({"classlabels_int64s": [1, 2, 3]}, "int64"), ({"classlabels_strings": [*"abc"]}, "string")],
)
def test_untyped_zip_map_output_is_a_sequence_of_maps(ort, labels, key_type):
    case = make.make_single_node_model("ai.onnx.ml::ZipMap", X, **labels)
    (output,) = ort.InferenceSession(case.content).get_outputs()
    assert output.type == f"seq(map({key_type},tensor(float)))"


def test_version_functions_agree(ort):
    assert ort.get_version_string() == ort.__version__
    assert ort.get_build_info().startswith("ORT Build Info:")


def test_set_seed_makes_random_operators_reproducible(ort, monkeypatch):
    monkeypatch.setattr(random, "_process_stream", random.RandomStream(None))
    case = make.make_single_node_model("RandomUniformLike", X)

    def draw_sample(seed):
        ort.set_seed(seed)
        return ort.InferenceSession(case.content).run(None, case.feed)[0]

    assert_array_equal(draw_sample(1), draw_sample(1))
    assert not np.array_equal(draw_sample(1), draw_sample(2))


def test_profiling_writes_a_trace_of_each_run(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "trace")
    session = ort.InferenceSession(ONNX_CONTENT, options)
    for row_count in 2, 2, 1:
        outputs = session.run(None, FEED | {"x": X[:row_count]})
        assert_array_equal(outputs, [output[:row_count] for output in EXPECTED_OUTPUTS])

    path = Path(session.end_profiling())

    assert list(tmp_path.glob("trace_*.json")) == [path]
    events = json.loads(path.read_text())
    assert [event["name"] for event in events].count("model_run") == 3
    node_events = [event for event in events if event["cat"] == "Node"]
    assert len(node_events) >= 3
    for event in node_events:
        assert event["name"].endswith("_kernel_time")
        assert event["args"]["op_name"] in {"Relu", "Add", "Neg"}
        assert event.keys() >= {"pid", "tid", "ts", "dur", "ph"}
    assert session.get_profiling_start_time_ns() > 0
    assert session.end_profiling() == ""
