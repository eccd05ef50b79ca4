"""Contract tests of LiteRT's `Interpreter`."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as original
from numpy.testing import assert_array_equal, assert_equal

from tests import data
from tests.compat.models import OFFSETS, X, make_tflite_content
from tests.onnx import make as make_onnx
from tests.tflite import make
from tests.tflite.make import Input, Subgraph, make_op
from tests.tflite.samples import (
    TANH,
    make_assignment,
    make_initializer,
    make_lstm_operands,
    make_sequence_input,
    make_sparse_constant,
    make_variable_read,
)
from tests.tflite.tensors import draw_uniform
from ulna.compat.litert import interpreter as compat

INPUT, INTERMEDIATE, CONSTANT, OUTPUT = range(4)
"""The tensor indices of `make_tflite_content`."""
REJECTED_BY_LITERT = "person_detect.tflite"


def create_interpreter(litert, content, **options):
    interpreter = litert.Interpreter(model_content=content, **options)
    interpreter.allocate_tensors()
    return interpreter


def create_debug_interpreter(litert, content):
    resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return create_interpreter(
        litert,
        content,
        experimental_op_resolver_type=resolver,
        experimental_preserve_all_tensors=True,
    )


def run_inference(interpreter, x):
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def resize_and_run(interpreter, x, **options):
    interpreter.resize_tensor_input(INPUT, x.shape, **options)
    interpreter.allocate_tensors()
    return run_inference(interpreter, x)


def test_tensors_are_copied_in_and_out(litert, tmp_path):
    (tmp_path / "модель.tflite").write_bytes(make_tflite_content())
    x = X.copy()
    interpreter = litert.Interpreter(tmp_path / "модель.tflite", num_threads=2)
    interpreter.allocate_tensors()
    interpreter.set_tensor(np.int32(INPUT), x)
    x[:] = 0
    interpreter.allocate_tensors()  # A repeated call must preserve the inputs.
    interpreter.invoke()

    first = interpreter.get_tensor(OUTPUT)
    interpreter.get_tensor(OUTPUT)[:] = 0

    assert_array_equal(interpreter.get_tensor(OUTPUT), OFFSETS - X, strict=True)
    assert_array_equal(run_inference(interpreter, np.asfortranarray(-X)), OFFSETS + X)
    assert_array_equal(run_inference(interpreter, list(2 * X)), OFFSETS - 2 * X)
    assert_array_equal(first, OFFSETS - X)


def test_views_reflect_later_calls(litert):
    interpreter = create_interpreter(litert, make_tflite_content(dynamic_axes=[0]))
    get_input_view = interpreter.tensor(INPUT)
    get_output_view = interpreter.tensor(OUTPUT)
    for factor in 1, 2:
        get_input_view()[:] = factor * X
        interpreter.invoke()
        assert_array_equal(get_output_view(), OFFSETS - factor * X)
    run_inference(interpreter, X)
    assert_array_equal([get_input_view(), get_output_view()], [X, OFFSETS - X])

    resize_and_run(interpreter, X[:1])
    get_input_view()[0] = X[1]
    interpreter.invoke()
    assert_array_equal(get_output_view(), OFFSETS - X[1:])


def test_view_remains_valid_across_invoke():
    interpreter = create_interpreter(compat, make_tflite_content())
    input_view = interpreter.tensor(INPUT)()
    output_view = interpreter.tensor(OUTPUT)()
    run_inference(interpreter, X)
    assert_array_equal([input_view, output_view], [X, OFFSETS - X])


def test_only_details_and_constants_are_available_before_allocation(litert):
    interpreter = litert.Interpreter(model_content=make_tflite_content())

    assert_array_equal(interpreter.get_tensor(CONSTANT), OFFSETS)
    assert [x["index"] for x in interpreter.get_tensor_details()] == [0, 1, 2, 3]
    with pytest.raises(RuntimeError):
        interpreter.invoke()
    with pytest.raises(ValueError, match="allocate_tensors"):
        interpreter.set_tensor(INPUT, X)
    with pytest.raises(ValueError, match="allocate_tensors"):
        interpreter.get_tensor(OUTPUT)


@pytest.mark.parametrize(
    ("index", "value"),
    [(0, X.astype(float)), (0, X.tolist()), (0, X[0]), (0, X.T), (9, X), (-1, X)],
)
def test_set_tensor_rejects_invalid_index_dtype_or_shape(litert, index, value):
    with pytest.raises(ValueError, match="tensor"):
        create_interpreter(litert, make_tflite_content()).set_tensor(index, value)


def test_invalid_files_and_options_are_rejected(litert, tmp_path):
    for options in [
        {},
        {"model_path": tmp_path / "absent.tflite"},
        {"model_path": "both", "model_content": make_tflite_content()},
        {"model_content": b"<!doctype html><title>Not found</title>"},
        {"model_content": make_tflite_content()[:100]},
        {"model_content": make_onnx.make_single_node_model("Neg", X).content},
        {"model_content": make_tflite_content(), "num_threads": 0},
    ]:
        with pytest.raises(ValueError, match=r"(?i)model|absent|threads"):
            litert.Interpreter(**options)
    with pytest.raises(RuntimeError, match="Unknown"):
        create_interpreter(litert, make.make_file(make_op("Unknown", Input(X), custom=b"")))


@pytest.mark.parametrize("dynamic_axes", [(), (0,)])
def test_resize_changes_input_and_output_shapes(litert, dynamic_axes):
    interpreter = create_interpreter(litert, make_tflite_content(dynamic_axes))
    interpreter.resize_tensor_input(INPUT, [5, 3])
    (details,) = interpreter.get_input_details()
    assert_equal(
        [details["shape"], details["shape_signature"]], [[5, 3], [-1 if dynamic_axes else 5, 3]]
    )
    with pytest.raises(RuntimeError):
        interpreter.invoke()
    interpreter.allocate_tensors()
    assert_equal(interpreter.get_output_details()[0]["shape"], [5, 3])

    for x in draw_uniform(5, 3), draw_uniform(1, 3), draw_uniform(2, 4, 3), X:
        assert_array_equal(resize_and_run(interpreter, x), OFFSETS - x, strict=True)
    with pytest.raises(RuntimeError):
        resize_and_run(interpreter, draw_uniform(2, 4))
    assert_array_equal(resize_and_run(interpreter, X), OFFSETS - X)


def test_strict_resize_rejects_changes_to_static_dims(litert):
    interpreter = create_interpreter(litert, make_tflite_content(dynamic_axes=[0]))
    assert_array_equal(resize_and_run(interpreter, X[:1], strict=True), OFFSETS - X[:1])
    for shape in [2, 1], [3]:
        with pytest.raises(RuntimeError):
            interpreter.resize_tensor_input(INPUT, shape, strict=True)


@pytest.mark.parametrize(("dynamic_axes", "expected"), [((), 2), ((0,), 1)])
def test_further_sizes_need_no_compilation(specializations, dynamic_axes, expected):
    interpreter = create_interpreter(compat, make_tflite_content(dynamic_axes))
    for batch in 7, 1, 2, *range(20, 40):
        x = draw_uniform(batch, 3)
        assert_array_equal(resize_and_run(interpreter, x), OFFSETS - x)
    assert len(specializations) == expected


def test_resize_works_for_a_model_that_accepts_only_some_sizes(litert):
    interpreter = create_interpreter(litert, make.make_file(make_op("RESHAPE", Input(X), [6])))
    assert_array_equal(resize_and_run(interpreter, X.T), X.T.ravel())


@pytest.mark.parametrize("through_view", [False, True])
def test_intermediate_tensor_has_the_value_of_the_last_call(litert, through_view):
    interpreter = create_debug_interpreter(litert, make_tflite_content())
    interpreter.tensor(INPUT)()[:] = X
    interpreter.invoke()
    if through_view:
        interpreter.tensor(INPUT)()[:] = 0
    else:
        interpreter.set_tensor(INPUT, 0 * X)

    assert_array_equal(interpreter.get_tensor(INTERMEDIATE), -X)
    assert_array_equal(run_inference(interpreter, 2 * X), OFFSETS - 2 * X)
    assert_array_equal(interpreter.get_tensor(INTERMEDIATE), -2 * X)
    resize_and_run(interpreter, X[:1])
    assert_array_equal(interpreter.get_tensor(INTERMEDIATE), -X[:1])


def test_intermediate_tensors_need_a_bounded_number_of_compilations(specializations):
    x = Input(X)
    for _ in range(30):
        x = make_op("ADD", x, x)
    interpreter = create_interpreter(compat, make.make_file(x))
    with pytest.raises(ValueError, match="invoke"):
        interpreter.get_tensor(1)
    for factor in 1, 2, 3:
        run_inference(interpreter, factor * X)
        assert_array_equal(interpreter.get_tensor(1), 2 * factor * X)
    assert len(specializations) == 2

    for index in range(31):
        assert_array_equal(interpreter.get_tensor(index), 3 * X * 2**index)
    assert len(specializations) == 10


def test_signature_runners_resize_and_validate_their_inputs(litert):
    left = Input(X)
    right = Input(X)
    primary = Subgraph([make_op("NEG", Input(X))])
    difference = make_op("SUB", left, right)
    sum_tensor = make_op("ADD", left, right)
    signatures = {
        "pair": (
            Subgraph([difference, sum_tensor]),
            {"b": right, "a": left},
            {"sum": sum_tensor, "difference": difference},
        ),
        "negate": (primary, {"x": primary.inputs[0]}, {"y": primary.outputs[0]}),
    }
    interpreter = litert.Interpreter(model_content=make.make_file(primary, signatures=signatures))
    pair, negate = map(interpreter.get_signature_runner, signatures)

    assert interpreter.get_signature_list() == {
        "negate": {"inputs": ["x"], "outputs": ["y"]},
        "pair": {"inputs": ["a", "b"], "outputs": ["difference", "sum"]},
    }
    for a in X, draw_uniform(4, 3):
        assert_equal(pair(a=a, b=OFFSETS), {"difference": a - OFFSETS, "sum": a + OFFSETS})
        assert_equal(negate(x=a), {"y": -a})
    assert_equal(pair.get_input_details()["a"]["shape"], [4, 3])
    assert pair.get_output_details()["sum"]["index"] == 3
    for invalid_inputs in {"a": X}, {"a": X, "c": X}, {"a": X, "b": X.astype(float)}:
        with pytest.raises(ValueError, match=r"(?i)signature|tensor"):
            pair(**invalid_inputs)
    for key in None, "other":
        with pytest.raises(ValueError, match=r"(?i)signature"):
            interpreter.get_signature_runner(key)


def test_key_is_optional_for_a_single_signature(litert):
    runner = litert.Interpreter(model_content=make_tflite_content()).get_signature_runner()
    assert_equal(runner(x=X), {"y": OFFSETS - X})


def test_variable_tensors_can_be_saved_reset_and_restored(litert):
    weights, states, _ = make_lstm_operands()
    x = make_sequence_input(time_major=False)
    subgraph = Subgraph([make_op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *weights, *states, **TANH)])
    interpreter = create_interpreter(litert, make.make_file(subgraph))
    indices = map(subgraph.tensors.index, states)

    first = run_inference(interpreter, x.value)
    saved_states = {index: interpreter.get_tensor(index) for index in indices}
    second = run_inference(interpreter, x.value)

    assert not np.allclose(first, second)
    interpreter.reset_all_variables()
    assert_array_equal(run_inference(interpreter, x.value), first)
    interpreter.reset_all_variables()
    for index, state in saved_states.items():
        interpreter.set_tensor(index, state)
    assert_array_equal(run_inference(interpreter, x.value), second)


def test_reading_an_intermediate_tensor_preserves_variables(litert):
    initializer = make_initializer()
    sum_tensor = make_op("ADD", make_variable_read("accumulator"), Input(X))
    update = make_assignment("accumulator", sum_tensor)
    subgraph = Subgraph([make_op("NEG", sum_tensor)], effects=(initializer, update))
    interpreter = create_debug_interpreter(litert, make.make_file(subgraph))
    expected = draw_uniform(2, 3, seed=1)
    for _ in range(3):
        expected = expected + X
        assert_array_equal(run_inference(interpreter, X), -expected)
        assert_array_equal(interpreter.get_tensor(subgraph.tensors.index(sum_tensor)), expected)
        interpreter.reset_all_variables()  # This does not reset resource variables.


def test_signatures_share_variables(litert):
    initializer = make_initializer()
    x = Input(X)
    reader = Subgraph([make_op("ADD", make_variable_read("accumulator"), x)], effects=[initializer])
    increment = Input(X)
    writer = Subgraph(
        [make_op("NEG", increment)],
        effects=[
            make_assignment(
                "accumulator", make_op("ADD", make_variable_read("accumulator"), increment)
            )
        ],
    )
    signatures = {
        key: (subgraph, {"x": subgraph.inputs[0]}, {"y": subgraph.outputs[0]})
        for key, subgraph in {"read": reader, "add": writer}.items()
    }
    interpreter = litert.Interpreter(model_content=make.make_file(reader, signatures=signatures))
    read, add = map(interpreter.get_signature_runner, signatures)

    before = read(x=0 * X)["y"]
    add(x=X)

    assert_array_equal([before, read(x=0 * X)["y"]], [draw_uniform(2, 3, seed=1), before + X])


@pytest.mark.parametrize("name", sorted({*data.list_models(".tflite")} - {REJECTED_BY_LITERT}))
def test_details_match_litert(name):
    interpreters = [module.Interpreter(data.get_path(name)) for module in (compat, original)]
    for method in "input_details", "output_details", "tensor_details", "signature_list":
        actual, expected = (getattr(item, f"get_{method}")() for item in interpreters)
        assert repr(actual) == repr(expected)


def test_sparsity_details_match_litert():
    weights = draw_uniform(6, 8) * (draw_uniform(6, 8, seed=1) > 1.2)
    file = make.make_file(make_op("DENSIFY", make_sparse_constant(weights, (1, 4))))
    actual = compat.Interpreter(model_content=file).get_tensor_details()
    expected = original.Interpreter(model_content=file).get_tensor_details()
    assert_equal(actual, expected)


def test_embeddings_of_a_resized_batch_match_litert():
    path = data.get_path("mlperf_vww_96_float.tflite")
    results = []
    for litert in compat, original:
        interpreter = create_debug_interpreter(litert, path.read_bytes())
        scores = resize_and_run(interpreter, draw_uniform(3, 96, 96, 3, low=0, high=1))
        embedding_index = interpreter.get_output_details()[0]["index"] - 1
        results.append((scores, interpreter.get_tensor(embedding_index)))
    for actual, expected in zip(*results, strict=True):
        data.assert_close(actual, expected)


@pytest.mark.parametrize("strings", [np.array(["é", "b"]), np.array(["é".encode(), b"b"], object)])
def test_string_tensors_accept_text_and_return_bytes(litert, strings):
    x = Input(np.array([b"", b""], object))
    interpreter = create_interpreter(litert, make.make_file(make_op("GATHER", x, [1, 0, 1])))

    assert interpreter.get_input_details()[0]["dtype"] is np.bytes_
    assert run_inference(interpreter, strings).tolist() == [b"b", "é".encode(), b"b"]
