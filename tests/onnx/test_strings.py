"""String ops and casts, compared with ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

import ulna
from tests.onnx import make, oracle
from tests.onnx.make import make_dynamic, make_node, make_single_node_model


def create_strings(*items):
    return np.array(items, object)


def assert_matches_on_cpu(case):
    oracle.assert_matches_onnxruntime(case, ["cpu"])


@pytest.mark.parametrize(
    "values",
    [
        np.float32([0, -0.0, 1, 0.1, 1e-7, 123456789, 1e30, np.nan, np.inf, -np.inf]),
        np.float64([[np.pi, 1e-300], [100, 1e8]]),
        np.float16([0.1, 65504, 3]),
        np.int64([-(2**63), 0, 2**63 - 1]),
        np.uint8([0, 65, 255]),
        np.array([True, False]),
        np.array(2.5, np.float32),
        np.zeros((2, 0), np.float32),
    ],
    ids=lambda values: f"{values.dtype}{values.shape}",
)
def test_cast_to_string(values):
    assert_matches_on_cpu(make_single_node_model("Cast", values, to=TensorProto.STRING))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i4", "i8", "u1", "u8", "?"])
def test_cast_from_string(dtype):
    texts = ["0", "-7", " +12", "100.5", "1e3", "300", "3 apples", "1_000", "0x1.8p3", "2e"]
    texts += ["INF", "-inf", "NaN", ".5", "1E-3"] if dtype[0] == "f" else [str(2**62 + 1)]
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    case = make_single_node_model("Cast", create_strings(*texts), to=code)

    (expected,) = oracle.run_onnxruntime(case)

    np.testing.assert_array_equal(oracle.run_ulna(case, "cpu")[0], expected, strict=True)


@pytest.mark.parametrize("text", ["", "apple", "٣", str(2**63)])
def test_cast_from_invalid_string_names_it(text):
    with pytest.raises(ulna.InputError, match=repr(text)):
        oracle.run_ulna(make_single_node_model("Cast", create_strings(text), to=TensorProto.INT64))


@pytest.mark.parametrize("locale", ["C.utf8", "C"])
@pytest.mark.parametrize("action", ["LOWER", "UPPER", "NONE"])
def test_string_normalizer(action, locale):
    words = create_strings("Café", "the", "THE", "the end", "", "Straße", "İ", "ΟΔΟΣ", "ǅᾀ", "É")
    configurations = itertools.product([{}, {"stopwords": ["The", "the", "é"]}], [0, 1])
    for (stopwords, is_case_sensitive), x in itertools.product(
        configurations, [words, words[None], words[1:2]]
    ):
        attributes = {"case_change_action": action, "is_case_sensitive": is_case_sensitive}
        case = make_single_node_model(
            "StringNormalizer",
            make_dynamic(x, *x.shape[:-1], None),
            locale=locale,
            **attributes,
            **stopwords,
        )
        assert_matches_on_cpu(case)


def test_string_normalizer_keeps_accents_in_the_default_locale():
    case = make_single_node_model(
        "StringNormalizer", create_strings("CAFÉ", "Ñu"), case_change_action="LOWER"
    )
    assert oracle.run_ulna(case)[0].tolist() == ["café", "ñu"]


@pytest.mark.parametrize("delimiter", ["", " ", ",", "ab"])
@pytest.mark.parametrize("limit", [{}, {"maxsplit": 0}, {"maxsplit": 1}, {"maxsplit": -1}])
def test_string_split(delimiter, limit):
    texts = create_strings("  a  b\tc d ", "", " ", ",é,,x,", "abcabab", "x\0").reshape(2, 3)
    for x in texts, texts[:0], texts[0, :1].reshape(()):
        assert_matches_on_cpu(
            make_single_node_model("StringSplit", x, outputs=2, delimiter=delimiter, **limit)
        )


def test_string_concat_broadcasts_and_keeps_its_order():
    left = create_strings("é", "", "x\0")[:, None]
    right = create_strings("1", "ß ")
    nodes = [make_node("StringConcat", "a b", "c"), make_node("StringConcat", "b c", "y")]
    case = make.make_model(
        nodes, {"a": make_dynamic(left, None, 1), "b": make.make_constant(right)}, ["y"]
    )
    assert_matches_on_cpu(case)
    assert_matches_on_cpu(
        make_single_node_model("StringConcat", left[0].reshape(()), right[:1].reshape(()))
    )


SUBJECTS = create_strings("", "aB", "aa", "é", "٣", "3", "a\n", "\v", "aé", "a{,2}", "a.b", "a+b")


@pytest.mark.parametrize(
    "pattern",
    [r"\d", r"\w+", r"\s", r"a\b.", r"\pL+", "[[:alpha:]]+", "a$\n", "a{,2}", "a(?i)b", r"\Qa.b\E"],
)
def test_regex_full_match_has_re2_syntax(pattern):
    assert_matches_on_cpu(make_single_node_model("RegexFullMatch", SUBJECTS, pattern=pattern))


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "[]", r"(a)\1", "a\\", "*"])
def test_invalid_pattern_is_rejected_at_load(pattern):
    with pytest.raises(ulna.ModelError, match="pattern"):
        ulna.load(make_single_node_model("RegexFullMatch", SUBJECTS, pattern=pattern).content)
