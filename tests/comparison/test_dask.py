import dataclasses

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from tests.comparison.test_assert_close import message


def pair(shape, seed=0):
    rng = np.random.default_rng(seed)
    b = rng.integers(1, 9, shape).astype(np.float32)
    noise = rng.choice([0, 1, -1, np.nan, np.inf], shape, p=[0.9, 0.04, 0.04, 0.01, 0.01])
    return np.asarray(b + noise, np.float32), b


def assert_same_as_in_memory(lazy, plain):
    lt.assert_close(
        *(dataclasses.asdict(lt.compare(*x)) for x in (lazy, plain)), rtol=1e-12, atol=0
    )
    if not lt.compare(*plain):
        assert message(*lazy, check_type=False) == message(*plain)


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(1, 9)] * 3), max_size=2), st.integers(0, 99), st.booleans())
def test_unequal_chunks_give_the_same_counts_and_indices(axes, seed, both):
    shape, first, second = (tuple(axis[n] for axis in axes) for n in range(3))
    a, b = pair(shape, seed)
    assert_same_as_in_memory(
        (da.from_array(a, first), da.from_array(b, second) if both else b), (a, b)
    )


def test_on_a_cluster_only_summaries_come_back():
    a, b = pair((600, 500))
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        lazy = client.persist([da.from_array(a, (100, 500)), da.from_array(b, (250, 170))])
        assert_same_as_in_memory(lazy, (a, b))

        def ran_the_kernel():
            from leantensor.kernels.cpu.base.launch import events

            return bool(events["_summarise", "serial"])

        assert any(client.run(ran_the_kernel).values())


def test_empty_arrays_and_unknown_sizes():
    lt.assert_close(da.ones((0, 3)), da.ones((0, 3)))
    x = da.arange(9, chunks=4)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        lt.compare(x[x > 2], x[x > 2])
    lt.assert_close(x[x > 4].compute_chunk_sizes(), da.arange(5, 9))
