"""What this system and this install offer to the back ends."""

import ctypes
import importlib.machinery
import platform
import sys
from pathlib import Path

FUTEX_SYSCALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}

HAS_FUTEX = (
    sys.platform == "linux"
    and platform.libc_ver()[0] == "glibc"
    and platform.machine() in FUTEX_SYSCALLS
    and hasattr(ctypes.CDLL(None), "memfd_create")
)

# portable.c is built into the engine's module, so that both see the same variables.
C_CORE = importlib.machinery.PathFinder.find_spec(
    "_host", [str(Path(__file__).parents[1] / "engine" / "native")]
)
