"""End a worker and all that it has started: when we say so, and when we ourselves are killed.

The worker cannot see to that, since a hung runtime may hold its interpreter's lock.
"""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress

if sys.platform == "win32":
    _KERNEL = ctypes.WinDLL("kernel32")
    _KERNEL.CreateJobObjectW.restype = _KERNEL.OpenProcess.restype = ctypes.c_void_p
    _EXTENDED_LIMITS, _KILL_ON_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x101

    class _Limits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set."""

        _fields_ = (
            ("times", ctypes.c_int64 * 2),
            ("flags", ctypes.c_uint32),
            ("working_set", ctypes.c_size_t * 2),
            ("processes", ctypes.c_uint32),
            ("affinity", ctypes.c_size_t),
            ("classes", ctypes.c_uint32 * 2),
            ("counters", ctypes.c_uint64 * 6),
            ("memory", ctypes.c_size_t * 4),
        )

    class Leash:
        """A job, which Windows ends when its last handle is closed."""

        def __init__(self, pid: int, folder: str) -> None:
            self._job = ctypes.c_void_p(_KERNEL.CreateJobObjectW(None, None))
            limits = _Limits(flags=_KILL_ON_CLOSE)
            _KERNEL.SetInformationJobObject(
                self._job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
            )
            process = ctypes.c_void_p(_KERNEL.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
            _KERNEL.AssignProcessToJobObject(self._job, process)
            _KERNEL.CloseHandle(process)

        def kill(self) -> None:
            _KERNEL.TerminateJobObject(self._job, 1)

        def close(self) -> None:
            _KERNEL.CloseHandle(self._job)

        def leave_to_parent(self) -> None:
            """Windows does not fork."""

else:

    class Leash:
        """A shell that waits on a pipe of ours, which closes however we end."""

        def __init__(self, pid: int, folder: str) -> None:
            self._group = pid
            self._shell = None
            script = 'read line; kill -s KILL -- "-$1"; rm -rf -- "$2"'
            with suppress(FileNotFoundError):  # A container may have no shell.
                self._shell = subprocess.Popen(
                    ["/bin/sh", "-c", script, "leantensor", str(pid), folder],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )

        def kill(self) -> None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, signal.SIGKILL)

        def close(self) -> None:
            if self._shell:
                self._shell.kill()
                self._shell.communicate()

        def leave_to_parent(self) -> None:
            if self._shell and self._shell.stdin:
                self._shell.stdin.close()
