"""Arithmetic on dynamic dimensions gives the static model's shapes, from one compilation."""

import numpy as np
import pytest
from onnx import TensorProto

import ulna
from tests.onnx import oracle
from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_model,
    make_node,
    make_random_array,
    make_single_node_model,
)
from ulna.formats.onnx.source import OnnxSource

FLOAT_TYPES = {
    np.float16: TensorProto.FLOAT16,
    np.float32: TensorProto.FLOAT,
    np.float64: TensorProto.DOUBLE,
}
FORMULAS = {
    "ratio": [("Div", 100), ("Mul", 100)],
    "aspect": [("Div", 640), ("Mul", 480)],
    "floor": [("Mul", 0.7), ("Floor", None)],
    "ceil": [("Mul", 1.1), ("Ceil", None)],
    "round": [("Div", 6), ("Add", 0.5), ("Round", None)],
    "sqrt": [("Sqrt", None), ("Pow", 2)],
    "exact": [("Mul", 0.75), ("Sub", 0.5), ("Div", 2), ("Ceil", None)],
    "clamp": [("Mul", 0.3), ("Max", 2.5), ("Min", 20.5)],
}


@pytest.fixture
def graph_imports(monkeypatch):
    """A list with one entry for each time that an ONNX graph is imported."""
    calls = []
    read = OnnxSource.read

    def record_read(self, *arguments):
        calls.append(self)
        return read(self, *arguments)

    monkeypatch.setattr(OnnxSource, "read", record_read)
    return calls


def build_size_model(formula, dtype, x):
    nodes = [
        make_node("Shape", "x", "size"),
        make_node("Cast", "size", "v0", to=FLOAT_TYPES[dtype]),
    ]
    operands = {"x": x}
    for index, (op_type, value) in enumerate(FORMULAS[formula]):
        inputs = f"v{index}"
        if value is not None:
            operands[f"c{index}"] = make_constant(value, dtype)
            inputs += f" c{index}"
        nodes.append(make_node(op_type, inputs, f"v{index + 1}"))
    nodes.append(make_node("Cast", f"v{len(FORMULAS[formula])}", "new_size", to=TensorProto.INT64))
    return make_model([*nodes, make_node("ConstantOfShape", "new_size", "y")], operands, ["y"])


def assert_matches_for_shapes(case, shapes, backend="reference"):
    model = ulna.load(case.content, backend=backend)
    session = oracle.create_session(case.content)
    for shape in shapes:
        feed = dict.fromkeys(case.feed, make_random_array(*shape))
        oracle.assert_agrees(list(model.run(feed).values()), session.run(None, feed))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("formula", FORMULAS)
def test_float_arithmetic_matches_onnxruntime(formula, dtype, graph_imports):
    case = build_size_model(formula, dtype, make_dynamic(make_random_array(1)))
    assert_matches_for_shapes(case, [(length,) for length in range(1, 130)])
    assert len(graph_imports) == 1


@pytest.mark.parametrize("formula", FORMULAS)
def test_float16_arithmetic_matches_the_static_model(formula):
    dynamic = ulna.load(
        build_size_model(formula, np.float16, make_dynamic(make_random_array(1))).content
    )
    for x in map(make_random_array, (10, 29, 84, 2049, 2051)):
        (expected,) = oracle.run_ulna(build_size_model(formula, np.float16, x))
        assert dynamic.run({"x": x})["y"].shape == expected.shape


def test_dimension_cast_to_float32_is_rounded():
    nodes = [
        make_node("Shape", "x", "size", start=1),
        make_node("Cast", "size", "rounded", to=TensorProto.FLOAT),
        make_node("Cast", "rounded", "width", to=TensorProto.INT64),
        make_node("Concat", "zero width", "shape", axis=0),
        make_node("ConstantOfShape", "shape", "y"),
    ]
    case = make_model(
        nodes, {"x": make_dynamic(make_random_array(0, 1)), "zero": make_constant([0])}, ["y"]
    )
    assert_matches_for_shapes(case, [(0, 2**24), (0, 2**24 + 1), (0, 2**24 + 3)])


IMAGE = make_dynamic(make_random_array(1, 2, 8, 8), 1, 2, "h", "w")
IMAGE_SHAPES = [(1, 2, height, width) for height in (5, 10, 21) for width in range(4, 30, 3)]


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio_policy_compiles_once(policy, backend, graph_imports):
    options = {"mode": "linear", "axes": [2, 3], "keep_aspect_ratio_policy": policy}
    case = make_single_node_model("Resize", IMAGE, None, None, make_constant([13, 17]), **options)
    assert_matches_for_shapes(case, IMAGE_SHAPES, backend)
    assert len(graph_imports) == 1


def build_computed_scales_model():
    nodes = [
        make_node("Shape", "x", "size", start=2),
        make_node("Cast", "size", "lengths", to=TensorProto.FLOAT),
        make_node("ReduceMax", "lengths", "longest"),
        make_node("Div", "target longest", "scale"),
        make_node("Concat", "ones scale scale", "scales", axis=0),
        make_node("Resize", "x _ scales", "y", mode="linear"),
    ]
    constants = {
        "target": make_constant([37], np.float32),
        "ones": make_constant([1, 1], np.float32),
    }
    return make_model(nodes, {"x": IMAGE, **constants}, ["y"])


def test_computed_scales_compile_once(backend, graph_imports):
    assert_matches_for_shapes(build_computed_scales_model(), IMAGE_SHAPES, backend)
    assert len(graph_imports) == 1


def test_computed_scales_are_stored_in_the_disk_cache(tmp_path, graph_imports):
    path = tmp_path / "model.onnx"
    case = build_computed_scales_model()
    path.write_bytes(case.content)
    first, second = (ulna.load(path).run(case.feed)["y"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(graph_imports) == 1


def test_resize_to_an_empty_axis(backend):
    case = make_single_node_model(
        "Resize", IMAGE, None, make_constant([1, 1, 0.3, 0.7], np.float32), mode="linear"
    )
    assert_matches_for_shapes(case, [(1, 2, 10, 10), (1, 2, 3, 10), (1, 2, 20, 30)], backend)


@pytest.mark.parametrize(
    ("shape", "template_shape"), [((0, 4), (0, 0)), ((3, 4), (0, 4)), ((3, 4), (6, 2))]
)
def test_reshape_copies_a_computed_zero(shape, template_shape):
    nodes = [make_node("Shape", "template", "shape"), make_node("Reshape", "x shape", "y")]
    operands = {
        "x": make_dynamic(make_random_array(*shape)),
        "template": make_dynamic(make_random_array(*template_shape)),
    }
    oracle.assert_matches_onnxruntime(make_model(nodes, operands, ["y"]))


@pytest.mark.parametrize(
    "shapes",
    [[(2, 4), (0, 0)], [(0, 3), (2, 4), (1, 4)], [(0, 3), (0, 2)], [(0, 4), (2, 4)]],
    ids=str,
)
def test_concat_ignores_the_other_dimensions_of_an_empty_input(shapes):
    case = make_single_node_model(
        "Concat", *(make_dynamic(make_random_array(*shape)) for shape in shapes), axis=0
    )
    oracle.assert_matches_onnxruntime(case)


def test_concat_rejects_mismatched_nonempty_inputs():
    case = make_single_node_model(
        "Concat",
        make_dynamic(make_random_array(2, 4)),
        make_dynamic(make_random_array(1, 3)),
        axis=0,
    )
    with pytest.raises(ulna.InputError, match="cannot be concatenated"):
        oracle.run_ulna(case)


def test_guard_of_a_rewrite_is_checked(backend):
    """Folding the Pad into the convolution is valid only for a nonempty image."""
    nodes = [make_node("Pad", "x pads", "padded"), make_node("Conv", "padded w bias", "y")]
    constants = {
        "pads": make_constant([0, 0, 2, 0, 0, 2]),
        "w": make_constant(make_random_array(3, 2, 3)),
        "bias": make_constant(make_random_array(3)),
    }
    case = make_model(
        nodes, {"x": make_dynamic(make_random_array(1, 2, 5), 1, 2, None), **constants}, ["y"]
    )
    model = ulna.load(case.content, backend=backend)
    expected = np.repeat(constants["bias"].value[None, :, None], 2, axis=2)
    oracle.assert_agrees(model(make_random_array(1, 2, 0)), expected)
