"""The processor that kernels are compiled for."""

import os
import sys
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding


class Host(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith(("x86", "i686"))

    @property
    def converts_float16(self) -> bool:
        """Without an instruction for it, LLVM would call a library that may not be loaded."""
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))


@cache
def host() -> Host:
    """This machine, unless Numba's environment variables name another processor."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu = os.environ.get("NUMBA_CPU_NAME")
    if cpu:
        return Host(binding.get_process_triple(), cpu, os.environ.get("NUMBA_CPU_FEATURES", ""))
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return Host(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def target_machine() -> Any:
    triple, cpu, features = host()
    # On Windows LLVM's loader aborts on the relocations of small, position-independent code.
    is_small = host().is_x86 and sys.platform != "win32"
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=cpu,
        features=features,
        opt=3,
        reloc="pic" if is_small else "static" if host().is_x86 else "default",
        codemodel="small" if is_small else "jitdefault",
        jit=True,
    )
