"""Numbers that travel as a kernel's arguments, so that nothing is copied to the device for them.

Triton rounds a float argument to float32. It gives an integer 32 bits if that is enough, and
compiles a new variant if it is 1 or a multiple of 16, in a tuple even when told not to. So each
number goes as words: odd integers that need 64 bits.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

_MARK = 2**62 + 1
_PAYLOAD = tl.constexpr(2**61 - 1)


def pack_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    """For `size_of`. None may be negative."""
    return tuple(_MARK + 2 * size for size in sizes)


def pack_floats(numbers: Iterable[Any], dtype: torch.dtype) -> tuple[tuple[Any, ...], ...]:
    """For `float_of`. A tensor on the device is read when the kernel runs, as in a replay."""
    return tuple((x,) if torch.is_tensor(x) else _words(x, dtype) for x in numbers)


def _words(number: float, dtype: torch.dtype) -> tuple[int, ...]:
    with np.errstate(over="ignore"):
        bits = np.array([number], "<f8" if dtype == torch.float64 else "<f4").view("<u4")
    return pack_sizes(bits.tolist())


@triton.jit
def size_of(word: tl.tensor) -> Any:
    return (word >> 1) & _PAYLOAD


@triton.jit
def float_of(words: tl.tuple, DTYPE: tl.constexpr) -> Any:
    if words[0].dtype.is_ptr():
        number = tl.load(words[0]).to(DTYPE)
    elif len(words) == 2:
        number = (size_of(words[0]) | (size_of(words[1]) << 32)).to(tl.float64, bitcast=True)
    else:
        number = size_of(words[0]).to(tl.int32).to(tl.float32, bitcast=True)
    return number
