"""`python -m tests.portability.without_names CALLS NAME...`: use a torch that lacks these names.

torch needs most of its private names itself, and a release would rename them in step. So they are
gone only for whoever looks them up by name, as `torch_internals` does.
"""

import pkgutil
import sys

import pytest
import torch
import torch._dynamo

NOT_NEEDED_BY_TORCH = ("TensorGuards", "_empty_strided_cpu")


def run_without(names, calls):
    resolve = pkgutil.resolve_name

    def lacking(name):
        if name.removeprefix("torch.") in names:
            raise AttributeError(name)
        return resolve(name)

    pkgutil.resolve_name = lacking
    for last in {x.rpartition(".")[2] for x in names}.intersection(NOT_NEEDED_BY_TORCH):
        delattr(torch._C._dynamo.guards, last)
    from leantensor.arrays.torch_internals import probed
    from tests.portability import public_calls

    for call in calls:
        getattr(public_calls, call)()
    assert not any(probed.get(x) for x in names)


def refused_without(name, calls):
    with pytest.raises(ImportError, match=f"needs torch.{name}, which torch .* lacks"):
        run_without([name], calls)


if __name__ == "__main__":
    run_without(sys.argv[2:], sys.argv[1].split(","))
