"""A job: the int64 words through which threads share the tasks of one launch.

Python can raise between any two of its instructions, and unwinding frees the arrays. So helpers
run tasks only while the caller is inside one native call, which nothing interrupts:

- `work(job)` runs tasks until none is left to claim;
- `lead(job)`, for the caller, opens the job, works, and waits until every task has finished;
- `assist(job)`, for a helper, works if the job opens soon, and otherwise leaves.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

NEXT, FINISHED, OPEN, TASKS, YIELD, ARGUMENTS = range(6)  # then one word for each argument


class EntryPoints(NamedTuple):
    work: Callable[[Any], None]
    lead: Callable[[Any], None]
    assist: Callable[[Any], None]


ENTRY_POINTS = tuple(f"leantensor_{name}" for name in EntryPoints._fields)

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
YIELD_ADDRESS = ctypes.cast(_yield, ctypes.c_void_p).value
