"""Which arrays share addresses, against a comparison of every pair."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from leantensor.kernels.cpu.overlaps import Spans

SPANS = st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 40)), min_size=1, max_size=30)


def meet(a, b):
    return a[0] < b[0] + b[1] and b[0] < a[0] + a[1]


@settings(max_examples=300)
@given(SPANS, SPANS, st.integers(1, 9), st.sampled_from([-16, 16]))
def test_overlaps(read, written, rows, step):
    spans = Spans([(0, size) for _, size in read + written], len(read), {0: step})
    addresses = np.array([start for start, _ in read + written])
    more = step * (rows - 1)
    read[0] = (read[0][0] + min(more, 0), read[0][1] + abs(more))
    assert spans.find_overlaps(addresses, np.array([[0, rows]])) == (
        any(meet(*pair) for pair in itertools.combinations(written, 2)),
        [number for number, x in enumerate(read) if any(meet(x, y) for y in written)],
    )
