"""Pair the inputs and the outputs of a copy with those of its original."""

import re
from collections.abc import Callable, Sequence

from leantensor.arrays.dtypes import kind_of
from leantensor.auditor.numerics.deviation import furthest
from leantensor.program.values import TensorSpec, Values


def pair_inputs(ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec]) -> dict[str, str]:
    """The original's name for each input: by name, and then the first that fits."""
    pairs: dict[str, str] = {}
    tests: list[Callable[[TensorSpec, TensorSpec], bool]] = [
        lambda a, b: a.name == b.name and _fits(a, b),
        lambda a, b: _plain(a.name) == _plain(b.name) and _fits(a, b),
        lambda a, b: _fits(a, b, exactly=True),
        _fits,
    ]
    for test in tests:
        for a in (x for x in ours if x.name not in pairs):
            if found := [b.name for b in theirs if b.name not in pairs.values() and test(a, b)]:
                pairs[a.name] = found[0]
    return pairs


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name).lower()


def _fits(a: TensorSpec, b: TensorSpec, exactly: bool = False) -> bool:
    if a.dtype is not None and b.dtype is not None and kind_of(a.dtype) != kind_of(b.dtype):
        return False
    if a.shape is None or b.shape is None:
        return True
    sizes = zip(a.shape, b.shape, strict=False)
    fixed = (m == n for m, n in sizes if isinstance(m, int) and isinstance(n, int))
    return len(a.shape) == len(b.shape) and (not exactly or all(fixed))


def pair_outputs(
    ours: Sequence[str],
    theirs: Sequence[str],
    values: Callable[[], tuple[Values, Values]],
    *,
    has_names: bool = True,
) -> dict[str, str]:
    """By name, then in order. Where one was dropped or added, the `values` of both show which.

    Without `has_names`, they are paths in a result, such as `output.0` or `output.logits`.
    """
    pairs = {x: x for x in ours if x in theirs and (has_names or not x[-1].isdigit())}
    for a, b in ((a, b) for a in ours for b in theirs if not has_names):
        is_free = a not in pairs and b not in pairs.values()
        if is_free and _key(a) == _key(b) and _is_unique(a, ours) and _is_unique(b, theirs):
            pairs[a] = b
    left = [x for x in dict.fromkeys(ours) if x not in pairs]
    right = [x for x in dict.fromkeys(theirs) if x not in pairs.values()]
    if len(left) == len(right) or not (left and right):
        return pairs | dict(zip(left, right, strict=False))
    got, expected = values()
    errors = {(a, b): furthest(got.get(a), expected.get(b)).error for a in left for b in right}
    for a, b in sorted(errors, key=errors.__getitem__):
        if a not in pairs and b not in pairs.values():
            pairs[a] = b
    return pairs


def _key(path: str) -> str:
    return path.rpartition(".")[2]


def _is_unique(path: str, paths: Sequence[str]) -> bool:
    is_name = _key(path).isidentifier() and path != "output"
    return is_name and sum(_key(x) == _key(path) for x in paths) == 1
