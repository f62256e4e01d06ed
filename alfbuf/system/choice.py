"""Which back end this process uses: linux.py or portable.py, which offer the same names.

Attributes:
    KERNELS: the value of ALFBUF_KERNELS, which picks the engines, or None.
    NAME: "linux" or "portable".
    backend: its module.
    C_BACKEND: its C functions, in a capsule that the engine's module imports.
"""

import importlib
import os
import sys
from typing import Any

from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.system import _native


def _choose() -> str:
    is_linux = sys.platform == "linux" and _native.HAS_LINUX_BACKEND
    offered = ["linux", "portable"] if is_linux else ["portable"]
    wanted = os.environ.get("ALFBUF_SYSTEM") or offered[0]
    if wanted not in offered:
        raise InvalidValueError(f"ALFBUF_SYSTEM must be one of {offered} here, got {wanted!r}")
    return wanted


def _kernels() -> str | None:
    wanted = os.environ.get("ALFBUF_KERNELS") or None
    if wanted not in (None, "c", "plain", "cuda"):
        raise InvalidValueError(f"ALFBUF_KERNELS must be 'c', 'plain' or 'cuda', got {wanted!r}")
    return wanted


KERNELS = _kernels()
NAME = _choose()
backend: Any = importlib.import_module(f"alfbuf.system.{NAME}")
C_BACKEND = _native.choose_backend(NAME)


def why_not_shared() -> str | None:
    """Why processes cannot share memory here. None if they can."""
    if sys.platform == "win32":
        return "sharing between processes is not supported on Windows"
    return None


def require_sharing() -> None:
    if reason := why_not_shared():
        raise UnsupportedError(f"{reason}; unshared buffers, and envs with num_workers=0, work")
