"""`Hardmax` along an axis whose size depends on the data."""

import numpy as np
import pytest

from tests.onnx import make, oracle


@pytest.mark.parametrize("condition", [[False, False, False], [True, False, True]])
def test_hardmax_accepts_any_size_of_a_data_dependent_axis(condition):
    nodes = [
        make.make_node("Compress", "x condition", "selected", axis=1),
        make.make_node("Hardmax", "selected", "y"),
    ]
    operands = {"x": make.make_random_array(2, 3), "condition": np.array(condition)}
    oracle.assert_matches_onnxruntime(make.make_model(nodes, operands, ["y"]))
