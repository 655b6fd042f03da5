"""Turning a saved view into a plain tensor."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from rewriter.store import Damaged
from rewriter.store.export import in_row_order


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.sampled_from([1, 2, 4, 8]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), max_size=4),
    st.integers(0, 5),
)
def test_any_view_comes_out_as_numpy_would_copy_it(item, axes, start):
    storage = np.arange(200, dtype=f"u{item}")
    shape, strides = [length for length, _ in axes], [stride for _, stride in axes]
    expected = as_strided(storage[start:], shape, [stride * item for stride in strides]).tobytes()
    assert in_row_order(memoryview(storage).cast("B"), item, shape, start * item, strides) == expected


def test_a_view_beyond_its_storage_is_refused():
    with pytest.raises(Damaged):
        in_row_order(memoryview(bytes(16)), 4, (2, 2), 4, (2, 1))
