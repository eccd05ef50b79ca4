"""`ulna.Predictor`, on batches in the format of Ray Data."""

import numpy as np
import pytest
from numpy.testing import assert_equal

import ulna
from tests.onnx import make
from tests.tools.stateful_model import load_accumulator_model

SAMPLES = make.make_random_array(5, 3)


def make_predictor(op, *shape, **attributes):
    model = ulna.load(
        make.make_single_node_model(op, make.make_dynamic(SAMPLES, *shape), **attributes).content
    )
    return ulna.Predictor(model, {"x0": "sample"})


@pytest.mark.parametrize("batch_size", [None, 1, 2, 8])
@pytest.mark.parametrize("count", [1, 5])
def test_row_count_is_independent_of_model_batch_size(batch_size, count):
    rows = {"id": np.arange(count), "sample": SAMPLES[:count].astype(float)}
    result = make_predictor("Neg", batch_size, 3)(rows)
    assert_equal(result, {"id": np.arange(count), "y0": -SAMPLES[:count]})


def test_ragged_samples_run_individually():
    samples = np.fromiter([SAMPLES[0], SAMPLES[1, :2]], object)
    assert_equal(
        list(make_predictor("Neg")({"sample": samples})["y0"]), [-SAMPLES[0], -SAMPLES[1, :2]]
    )


def test_unbatched_output_is_computed_per_sample():
    result = make_predictor("ReduceMax", None, 3, keepdims=0)({"sample": SAMPLES})
    assert_equal(result["y0"], SAMPLES.max(axis=1))
    with pytest.raises(ulna.InputError, match="a row for each"):
        make_predictor("ReduceMax", 2, 3, keepdims=0)({"sample": SAMPLES})


def test_variables_are_reset_for_each_row():
    (outputs,) = ulna.Predictor(load_accumulator_model())({"x": np.float32([1, 2])}).values()
    assert_equal(outputs, [-1, -2])


def test_mismatched_columns_are_rejected():
    with pytest.raises(ulna.InputError, match=r"\['image'\], but not \['sample'\]"):
        make_predictor("Neg")({"image": SAMPLES})
    with pytest.raises(ulna.InputError, match="'other'"):
        ulna.Predictor(load_accumulator_model(), {"other": "x"})


def test_output_never_overwrites_another_column():
    batch = {"sample": SAMPLES, "y0": np.arange(5), "y0_": np.ones(5)}
    expected = {"y0": np.arange(5), "y0_": np.ones(5), "y0__": -SAMPLES}
    assert_equal(make_predictor("Neg", None, 3)(batch), expected)
