"""A runtime may leave anything in the rows that only pad a prompt."""

import numpy as np
import pytest

from tests.graph.operators.microsoft.checking import assert_allowed, fused, judged
from tests.graph.operators.nodes import normal


@pytest.mark.parametrize("leftover", [np.nan, np.inf, 1e30])
def test_leftovers_in_padding_are_allowed_and_hide_no_fault(leftover):
    inputs = [normal(2, 3, 32, seed=seed) for seed in range(3)]
    inputs += [None, None, np.int32([2, 0]), np.array(3, np.int32)]
    operator = fused("GroupQueryAttention", inputs, outputs=3, num_heads=1, kv_num_heads=1)
    exact, got = operator.run_wide(inputs)[0], [x.copy() for x in operator.run(inputs)]
    got[0][1, 1:] = leftover
    assert_allowed(operator, inputs, exact, got, 3e-5)
    assert judged(operator, inputs, got).is_right

    got[0][1, 0] += 0.01
    assert not judged(operator, inputs, got).is_right
    with pytest.raises(AssertionError):
        assert_allowed(operator, inputs, exact, got, 3e-5)
