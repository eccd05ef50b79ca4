"""Strided views address the same elements as NumPy's."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ulna.backends.common.strided_view import StridedView, compute_contiguous_strides
from ulna.ir.types import INT64


def compute_element_offsets(view):
    return view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_rearranged_view_matches_numpy(shape, data):
    expected = np.arange(np.prod(shape)).reshape(shape)
    view = StridedView(tuple(shape), compute_contiguous_strides(shape), 0, object(), INT64)

    order = data.draw(st.permutations(range(len(shape))))
    expected = expected.transpose(order)
    view = view.transpose(order)
    step = data.draw(st.sampled_from([1, 2, -1]))
    start = 0 if step > 0 else len(expected) - 1
    expected = expected[::step]
    view = view.slice(0, start, len(expected), step)
    np.testing.assert_array_equal(compute_element_offsets(view), expected)

    new_shape = tuple(data.draw(st.permutations(expected.shape)))
    reshaped = view.try_reshape(new_shape)
    expected_reshaped = expected.reshape(new_shape)
    assert (reshaped is not None) == np.shares_memory(expected_reshaped, expected)
    if reshaped:
        np.testing.assert_array_equal(compute_element_offsets(reshaped), expected_reshaped)
