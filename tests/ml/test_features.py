"""Encoders, numeric transforms and maps against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import ulna
from tests.ml.support import (
    assert_matches_onnxruntime,
    assert_same_output,
    make_case,
    run_ulna,
)
from tests.onnx import make, oracle
from tests.onnx.oracle import run_onnxruntime
from ulna.compat import onnxruntime as compat

FLOATS = np.float32([[1.5, -2, 0], [0, 0, 0], [-1, -4, -3], [7, 2.9, -0.0]])
MISSING = np.float32([[1, np.nan, 0], [np.nan, np.inf, 2]])
INTEGERS = np.int64([[2, 0, -1], [7, 2**40 + 1, 1]])
STRINGS = np.array([["b", "", "é"], ["a", "unknown", "b"]], object)
CATEGORIES = {"cats_strings": ["a", "b", "é", "a"], "cats_int64s": [7, 2, 2**40, 2]}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Scaler", [FLOATS], {"offset": [1.0, 2.0, 3.0], "scale": [0.5, -1.0, 0.0]}),
        ("Scaler", [INTEGERS], {"offset": [0.5], "scale": [3.0]}),
        ("Scaler", [np.float64([1e9 + 1.25])], {"offset": [1e9], "scale": [2.0]}),
        ("Imputer", [MISSING], {"imputed_value_floats": [5.0], "replaced_value_float": np.nan}),
        ("Imputer", [MISSING], {"imputed_value_floats": [4.0, 5.0, 6.0]}),
        ("Imputer", [INTEGERS], {"imputed_value_int64s": [4, 5, 6], "replaced_value_int64": -1}),
        ("Normalizer", [FLOATS], {}),
        ("Normalizer", [MISSING], {"norm": "MAX"}),
        ("Normalizer", [INTEGERS], {"norm": "L1"}),
        ("Normalizer", [FLOATS], {"norm": "L2"}),
        ("Normalizer", [np.float64([3, -4])], {"norm": "L2"}),
        ("Binarizer", [FLOATS], {"threshold": 1.5}),
        ("ArrayFeatureExtractor", [FLOATS, np.int64([[2, 0], [0, 1]])], {}),
        ("ArrayFeatureExtractor", [INTEGERS[0], np.int64([1, 2])], {}),
        ("ArrayFeatureExtractor", [STRINGS, np.array(2)], {}),
        ("FeatureVectorizer", [FLOATS, FLOATS, FLOATS], {"inputdimensions": [2, 3, 5]}),
        ("FeatureVectorizer", [INTEGERS[0], INTEGERS[np.newaxis]], {"inputdimensions": [3, 4]}),
        ("CategoryMapper", [STRINGS], CATEGORIES),
        ("CategoryMapper", [INTEGERS], CATEGORIES | {"default_string": "other"}),
        ("OneHotEncoder", [STRINGS], {"cats_strings": CATEGORIES["cats_strings"]}),
        ("OneHotEncoder", [INTEGERS], {"cats_int64s": CATEGORIES["cats_int64s"]}),
        ("OneHotEncoder", [FLOATS], {"cats_int64s": [2, 0, -4]}),
        ("OneHotEncoder", [MISSING], {"cats_int64s": [2, 0, 1]}),
        ("LabelEncoder", [STRINGS], {"version": 1, "classes_strings": ["a", "b", "a"]}),
        ("LabelEncoder", [INTEGERS], {"version": 1, "classes_strings": ["a", "b"]}),
    ],
)
def test_transform_matches_onnxruntime(op_type, inputs, attributes):
    assert_matches_onnxruntime(make_case(op_type, *inputs, **attributes), ("reference", "cpu"))


@pytest.mark.parametrize("version", [2, 4])
@pytest.mark.parametrize(
    ("x", "keys"),
    [
        (STRINGS, {"keys_strings": ["b", "", "b"]}),
        (INTEGERS, {"keys_int64s": [2**40, 2, 2]}),
        (FLOATS, {"keys_floats": [0.0, 2.9, -4.0]}),
    ],
)
@pytest.mark.parametrize(
    "values",
    [
        {"values_strings": ["x", "y", "z"]},
        {"values_int64s": [4, 5, 6], "default_int64": 9},
        {"values_floats": [0.5, np.nan, 2.0]},
    ],
)
def test_label_encoder_matches_onnxruntime(version, x, keys, values):
    assert_matches_onnxruntime(make_case("LabelEncoder", x, version=version, **keys, **values))


def test_label_encoder_takes_tensors_and_a_nan_key():
    case = make_case(
        "LabelEncoder",
        MISSING.astype(np.float64),
        version=4,
        keys_tensor=np.float64([np.nan, 1, np.inf]),
        values_tensor=np.float64([0.1, 0.2, 0.3]),
        default_tensor=np.float64([-5]),
    )
    assert_matches_onnxruntime(case, tolerance=0)


def test_unknown_category_is_an_error_without_zeros():
    case = make_case("OneHotEncoder", STRINGS, cats_strings=["a", "b", "", "é"], zeros=0)
    with pytest.raises(ulna.InputError, match="category 'unknown'"):
        run_ulna(case)


@pytest.mark.parametrize("index", [-1, 3])
def test_feature_index_outside_the_row_is_an_error(index):
    with pytest.raises(ulna.InputError, match="index"):
        run_ulna(make_case("ArrayFeatureExtractor", FLOATS, np.int64([0, index])))


@pytest.mark.parametrize(
    ("op_type", "x", "attributes", "message"),
    [
        ("Scaler", FLOATS, {"offset": [1.0, 2.0]}, "offset has 2 values"),
        ("Imputer", FLOATS, {"imputed_value_int64s": [1]}, "imputed_value_floats has 0 values"),
        ("OneHotEncoder", STRINGS, {"cats_int64s": [1]}, "the keys are numbers"),
        ("CategoryMapper", STRINGS, {"cats_strings": ["a"]}, "cats_int64s has 0 values"),
        ("LabelEncoder", INTEGERS, {"keys_int64s": [1], "values_int64s": [1, 2]}, "has 2 values"),
        ("FeatureVectorizer", FLOATS, {"inputdimensions": [1, 2]}, "inputdimensions has 2"),
        ("ZipMap", FLOATS, {"classlabels_int64s": [1, 2]}, "2 class labels"),
        ("DictVectorizer", FLOATS, {"int64_vocabulary": [1]}, "must be a map"),
    ],
)
def test_malformed_transform_is_rejected_at_load(op_type, x, attributes, message):
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(make_case(op_type, x, **attributes).content)


@pytest.mark.parametrize("x", [FLOATS, FLOATS[0], FLOATS[:0]])
@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [5, -1, 3]}, {"classlabels_strings": ["b", "é", "B"]}]
)
def test_zip_map_has_the_order_and_python_types_of_onnxruntime(x, labels):
    case = make_case("ZipMap", x, **labels)
    expected = repr(run_onnxruntime(case))
    assert repr(run_ulna(case)) == expected
    assert repr(compat.InferenceSession(case.content).run(None, case.feed)) == expected


def make_map_case(op_type, mapping, value_type, **attributes):
    key_type = TensorProto.STRING if "string_vocabulary" in attributes else TensorProto.INT64
    map_type = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(value_type, []))
    model = make.make_proto(
        [make.make_node(f"ai.onnx.ml::{op_type}", "x", "y", **attributes)], {}, ["y"]
    )
    model.graph.input.append(helper.make_value_info("x", map_type))
    return make.Case(model.SerializeToString(), {"x": mapping})


@pytest.mark.parametrize(
    ("mapping", "value_type", "attributes"),
    [
        ({"b": 1.5, "z": 2.0}, TensorProto.FLOAT, {"string_vocabulary": ["a", "b", "b"]}),
        ({3: 1.5, 1: 2.0}, TensorProto.FLOAT, {"int64_vocabulary": [3, 2, 1]}),
    ],
)
def test_dict_vectorizer_matches_onnxruntime(mapping, value_type, attributes):
    case = make_map_case("DictVectorizer", mapping, value_type, **attributes)
    assert_matches_onnxruntime(case, ["cpu"])
    session = compat.InferenceSession(case.content)
    expected_session = oracle.create_session(case.content)
    assert session.get_inputs()[0].type == expected_session.get_inputs()[0].type
    assert_same_output(session.run(None, case.feed)[0], run_onnxruntime(case)[0])


@pytest.mark.parametrize("mapping", [{1: 2.0}, {"a": "text"}, [{"a": 1.0}], None])
def test_map_of_the_wrong_type_is_an_error(mapping):
    case = make_map_case("DictVectorizer", mapping, TensorProto.FLOAT, string_vocabulary=["a"])
    with pytest.raises(ulna.InputError, match="map"):
        run_ulna(case)


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("map_form", ["DENSE", "SPARSE"])
def test_cast_map_matches_onnxruntime(cast_to, map_form):
    attributes = {"cast_to": cast_to, "map_form": map_form, "max_map": 4}
    case = make_map_case("CastMap", {3: -1.75, 0: 2.1, 9: 4.0}, TensorProto.FLOAT, **attributes)
    assert_matches_onnxruntime(case, ["cpu"])


@pytest.mark.parametrize(
    ("cast_to", "expected"),
    [("TO_FLOAT", [[-3.0, 12.0]]), ("TO_INT64", [[-3, 12]]), ("TO_STRING", [["-3", "12"]])],
)
def test_cast_map_converts_strings(cast_to, expected):
    case = make_map_case("CastMap", {5: "12", 2: "-3"}, TensorProto.STRING, cast_to=cast_to)
    assert run_ulna(case)[0].tolist() == expected
