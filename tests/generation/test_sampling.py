"""The distribution of sampled tokens."""

import numpy as np
import pytest

import ulna
from ulna.generation.sampling import Sampler

PROBABILITIES = np.array([0.1, 0.4, 0.2, 0.3])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0, None, 1, [0, 1, 0, 0]),
        (1e-320, None, 1, [0, 1, 0, 0]),
        (1, 9, 1, [1, 4, 2, 3]),
        (0.5, None, 1, [1, 16, 4, 9]),
        (1, 2, 1, [0, 4, 0, 3]),
        (1, None, 0.75, [0, 4, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 3]),
        (1, None, 1e-9, [0, 1, 0, 0]),
    ],
)
def test_frequencies_follow_the_options(temperature, top_k, top_p, weights):
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    logits = np.log(PROBABILITIES).astype(np.float32)
    counts = np.bincount([sampler.select_token(logits) for _ in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, np.divide(weights, sum(weights)), atol=0.03)
    np.testing.assert_array_equal(counts > 0, np.greater(weights, 0))


def test_nan_logits_are_an_error():
    with pytest.raises(ulna.ModelError, match="the logit nan for token 1"):
        Sampler(0, None, 1, None).select_token(np.array([1, np.nan], np.float32))
