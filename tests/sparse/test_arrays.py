import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch

import leantensor as lt
import leantensor.ops
from leantensor.kernels.cpu.base.launch import events
from leantensor.sparse.table import support_table
from tests.support import MIB, traced_peak

X = lt.SparseTensor([[2, 1], [0, 0], [2, 1]], np.float32([1, 5, 2]), (3, 2))
ROWS = lt.IndexedSlices(np.float32([[0, 1], [5, 0], [0, 2]]), [2, 0, 2], (3, 2))
DENSE = np.float32([[5, 0], [0, 0], [0, 3]])


@pytest.mark.parametrize(
    "counts", [(0, 9), (7, 8), (8, 8), (9, 17), (40_000, 50), (70_001, 90_003)]
)
@pytest.mark.parametrize("size", [20, 200_000])
def test_merges_across_block_and_task_boundaries(counts, size):
    rng = np.random.default_rng(0)
    x, y = (
        lt.SparseTensor(rng.integers(0, size, (n, 1)), rng.integers(1, 9, n), [size])
        for n in counts
    )
    a, b = (np.bincount(z.indices[:, 0], z.values, size) for z in (x, y))
    assert np.array_equal((x - y).to_dense(), a - b)
    assert np.array_equal((x * y).to_dense(), a * b)
    assert np.array_equal((x * y).indices[:, 0], np.flatnonzero(a * b))


def test_shared_indices_skip_the_merge():
    twin = lt.IndexedSlices(ROWS.values * 2, ROWS.indices, ROWS.shape)
    events.clear()
    assert np.array_equal(
        (ROWS * twin + np.sqrt(ROWS * ROWS)).to_dense(), DENSE * DENSE * 2 + DENSE
    )
    assert not {name for name, _ in events} & {"_match", "_unite"}
    assert np.array_equal(ROWS.to_dense(), DENSE)


def test_cost_follows_the_entries_not_the_shape():
    side = 10**9
    x = lt.SparseTensor([[side - 1, 3], [7, side - 1]], [2.0, 3], (side, side))
    column = lt.SparseTensor([[7, 0]], [10.0], (side, 1))

    def work():
        return np.sqrt(x * column + x * x) / np.broadcast_to(2.0, (side, side))

    assert traced_peak(work) < MIB
    assert work().indices.tolist() == [[7, side - 1], [side - 1, 3]]
    assert work().values.tolist() == [39**0.5 / 2, 1]
    assert lt.ops.mean(x) == 5e-18
    assert lt.compare(x, x * 2).max_abs_index == (7, side - 1)
    with pytest.raises(MemoryError, match="would store"):
        x / 0


def test_shapes_past_int64_are_refused():
    with pytest.raises(ValueError, match=r"at most 2\*\*63 - 1"):
        lt.SparseTensor([[0, 0]], [1], (2**32, 2**32))
    with pytest.raises(ValueError, match=r"at most 2\*\*63 - 1"):
        lt.SparseTensor([[5, 0]], [1], (2**40, 1)) * lt.SparseTensor([[5]], [1], (2**40,))


def test_what_is_not_stored_is_zero_in_a_product():
    assert (lt.SparseTensor([[0, 0]], [2.0], (1, 2)) @ np.array([1, np.inf])).tolist() == [2]


def test_in_place_updates_of_a_dense_array():
    table = np.ones((10**5, 64), np.float32)
    rows = lt.IndexedSlices(np.ones((2, 64)), [4, 4], table.shape)
    assert traced_peak(lambda: table.__isub__(rows)) < MIB
    assert table[3:6, 0].tolist() == [1, -3, 1]
    small = np.full((3, 2), 2, np.float32)
    small *= X
    assert np.array_equal(small, DENSE * 2)


@pytest.mark.parametrize("x", [X, ROWS])
@pytest.mark.parametrize(
    "attempt",
    [
        np.asarray,
        np.isnan,
        np.cumsum,
        np.add.reduce,
        bool,
        lambda x: x == x,
        lambda x: x @ x,
        lambda x: x**2,
        lambda x: np.sin(x, where=True),
    ],
)
def test_nothing_densifies_by_accident(x, attempt):
    with pytest.raises(TypeError, match=r"to_dense\(\)"):
        attempt(x)


def test_immutable_and_copied_unless_asked():
    values, indices = np.ones(2), np.array([[0], [1]])
    copied, shared = (lt.SparseTensor(indices, values, (2,), copy=copy) for copy in (True, False))
    assert np.shares_memory(shared.values, values)
    assert np.shares_memory(shared.indices, indices)
    values[0] = indices[1, 0] = 0
    assert copied.to_dense().tolist() == [1, 1]
    for x in (copied, ROWS, pickle.loads(pickle.dumps(X + X))):
        assert not x.values.flags.writeable
        assert not x.indices.flags.writeable
        with pytest.raises(AttributeError):
            x.values = None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [lt.SparseTensor, lt.IndexedSlices])
def test_conversions(kind):
    tensor = torch.tensor(DENSE)
    for source in (tensor.to_sparse(), tensor.to_sparse(1), tensor.to_sparse_csc()):
        assert torch.equal(kind.from_torch(source).to_torch().to_dense(), tensor)
    for layout in ("coo", "csr", "lil"):
        converted = kind.from_scipy(scipy.sparse.coo_array(DENSE).asformat(layout))
        assert np.array_equal(converted.to_scipy().toarray(), DENSE)


def test_conversions_share_memory():
    for x in (X, ROWS):
        back = type(x).from_torch(x.to_torch())
        assert np.shares_memory(back.values, x.values)
        assert np.shares_memory(back.indices, x.indices)
    csr = scipy.sparse.csr_array(DENSE)
    assert np.shares_memory(lt.SparseTensor.from_scipy(csr).to_scipy().data, csr.data)


def test_comparison_is_by_value():
    for other in (X.coalesce(), ROWS, DENSE):
        lt.assert_close(X, other)
    with pytest.raises(AssertionError, match=r"2 / 6(.|\n)*5\.0 at index \(0, 0\)"):
        lt.assert_close(ROWS * 2, X)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: lt.SparseTensor([[0, 0], [1, 2]], [1, 2], (2, 2)),
            r"indices\[1\] is \[1, 2\]; on axis 1",
        ),
        (lambda: lt.SparseTensor([[0, 0]], [1, 2], (2, 2)), r"must be \(2, 2\)"),
        (lambda: lt.SparseTensor([], [], (-1,)), r"dense_shape is \(-1,\)"),
        (lambda: lt.IndexedSlices([[1], [2]], [0, -1], (2, 1)), r"indices\[1\] is -1"),
        (lambda: lt.IndexedSlices([[1, 2]], [0], (2, 1)), r"must be \(1, 1\)"),
        (lambda: X + np.ones(3), "broadcast"),
        (lambda: X @ np.ones(3), r"\(3, 2\) and \(3,\)"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_the_docs_show_the_table():
    assert support_table() in (Path(__file__).parents[2] / "docs" / "sparse.md").read_text()
