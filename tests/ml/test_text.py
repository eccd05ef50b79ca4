"""`Tokenizer` and `TfIdfVectorizer` against ONNX Runtime."""

import numpy as np
import pytest

import ulna
from tests.ml.support import assert_matches_onnxruntime, draw_item, run_ulna, select_backends
from tests.onnx import make

TEXTS = np.array([["The café, ab abc", ""], [" a.b;;c_d  12 ", "日本語 x\ny"]], object)


def make_tokenizer(texts, **attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    return make.make_single_node_model(
        "com.microsoft::Tokenizer", make.make_dynamic(texts), **attributes
    )


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[1], TEXTS[0, 1:]])
@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b", "mark": 1},
        {"tokenexp": r"\pL+", "mincharnum": 3},
        {"tokenexp": "a|ab|abc"},
        {"tokenexp": "[[:digit:]]*"},
        {"tokenexp": ".", "mark": 1},
        {"separators": [""]},
        {"separators": [" ", r"\.", ";"], "mark": 1},
        {"separators": [r"\s+|,"], "mincharnum": 2},
    ],
)
def test_tokenizer_matches_onnxruntime(texts, attributes):
    assert_matches_onnxruntime(make_tokenizer(texts, **attributes))


def test_tokenizer_does_not_backtrack():
    case = make_tokenizer(np.array(["a" * 200], object), tokenexp="(a+)+b")
    assert run_ulna(case)[0].shape == (1, 0)


def draw_vectorizer(generator):
    pool = []
    offsets = []
    for length in 1, 2, 3:
        offsets.append(len(pool))
        ngrams = np.unique(generator.integers(3, size=(3 * length, length)), axis=0)
        pool += generator.permutation(ngrams).ravel().tolist()
    ngram_count = sum(np.diff([*offsets, len(pool)]) // [1, 2, 3])
    minimum, maximum = sorted(generator.integers(1, 4, 2).tolist())
    return {
        "pool_int64s": pool,
        "ngram_counts": offsets,
        "ngram_indexes": generator.permutation(ngram_count).tolist(),
        "min_gram_length": minimum,
        "max_gram_length": maximum,
        "max_skip_count": draw_item(generator, [0, 1, 20]),
        "mode": draw_item(generator, ["TF", "IDF", "TFIDF"]),
        "weights": draw_item(generator, [None, generator.random(ngram_count).tolist()]),
    }


@pytest.mark.parametrize("seed", range(48))
def test_tf_idf_vectorizer_matches_onnxruntime(seed):
    generator = np.random.default_rng(seed)
    attributes = draw_vectorizer(generator)
    tokens = generator.integers(4, size=draw_item(generator, [(12,), (4, 15), (2, 1), (3, 0)]))
    if generator.integers(2):
        tokens = tokens.astype(str).astype(object)
        attributes["pool_strings"] = list(map(str, attributes.pop("pool_int64s")))
    case = make.make_single_node_model("TfIdfVectorizer", make.make_dynamic(tokens), **attributes)
    assert_matches_onnxruntime(case, select_backends(seed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ngram_counts": [0, 1000]}, "ngram_counts gives 1-grams"),
        ({"ngram_indexes": [0]}, "ngram_indexes has 1 values"),
        ({"ngram_indexes": [-1]}, "negative"),
        ({"weights": [1.0]}, "weights has 1 values"),
        ({"min_gram_length": 0}, "min_gram_length is 0"),
    ],
)
def test_malformed_vectorizer_is_rejected_at_load(change, message):
    attributes = draw_vectorizer(np.random.default_rng(0)) | change
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(
            make.make_single_node_model("TfIdfVectorizer", np.int64([1]), **attributes).content
        )


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "separators or tokenexp"),
        ({"tokenexp": "("}, "invalid"),
        ({"tokenexp": "a", "mincharnum": 0}, "mincharnum is 0"),
    ],
)
def test_malformed_tokenizer_is_rejected_at_load(attributes, message):
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(make_tokenizer(TEXTS, **attributes).content)
