"""The calls after the first, in which stale guards and frozen state show."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from leantensor.auditor.numerics.deviation import furthest
from leantensor.auditor.numerics.limits import NEGLIGIBLE_ERROR
from leantensor.torch.audits.eager.invocation import Invocation, Observed, of_call
from leantensor.torch.audits.values import Arguments, is_plain, tensors_in


def given_calls(calls: Sequence[Any] | None, first: Arguments) -> list[Arguments] | None:
    if calls is None:
        return None
    if not isinstance(calls, list | tuple):
        raise TypeError(f"calls is a {type(calls).__name__}; it must be a list of tuples like args")
    for at, call in enumerate(calls):
        if not isinstance(call, tuple):
            raise TypeError(f"calls[{at}] is a {type(call).__name__}; it must be a tuple like args")
    return [Arguments(x, first.kwargs) for x in calls]


def with_usual_calls(single: Invocation) -> tuple[Invocation, Observed]:
    """The same arguments again, and then with other floats. Also what eager gives for all."""
    later = [single.arguments, single.arguments.copied()]
    for x in tensors_in(tuple(later[1])):
        if x.is_floating_point() and is_plain(x):  # in place, so that no guard sees a difference
            x.data.new_empty(0).set_(x.untyped_storage()).mul_(0.75)
    for count in (2, 1):
        try:
            return (several := replace(single, later=later[:count])), several.run()
        except Exception:  # the code need not accept calls that its user never makes
            continue
    return single, Observed()


def stay_as_near(got: Observed, eager: Observed, first: Observed, count: int) -> bool:
    """Whether later calls are about as near to eager as the first, which is judged in full."""

    def error(name: str) -> float:
        return furthest(got.get(name), eager.get(name)).error

    limits = {name: 2 * error(name) + NEGLIGIBLE_ERROR for name in first}
    names = {of_call(at, name): x for name, x in limits.items() for at in range(1, count + 1)}
    is_alike = got.keys() == eager.keys() and got.sharing == eager.sharing
    return is_alike and all(error(x) <= names.get(x, 0) for x in eager if x not in first)
