"""Which back end this process uses: linux.py or portable.py, which offer the same names.

Attributes:
    KERNELS: the value of ALFBUF_KERNELS, which picks the engines, or None.
    NAME: "linux" or "portable".
    backend: its module. None where the portable one lacks the C core, and only threads can lock.
"""

import importlib
import os
import sys
from typing import Any

from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.system.probe import C_CORE, HAS_FUTEX


def _choose() -> str:
    offered = ["linux", "portable"] if HAS_FUTEX else ["portable"]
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
backend: Any = (
    importlib.import_module(f"alfbuf.system.{NAME}") if NAME == "linux" or C_CORE else None
)


def why_not_shared() -> str | None:
    """Why processes cannot share memory here. None if they can."""
    if sys.platform == "win32":
        return "sharing between processes is not supported on Windows"
    if not backend:
        return "sharing between processes needs the C core here, which was not built at install"
    return None


def require_sharing() -> None:
    if reason := why_not_shared():
        raise UnsupportedError(f"{reason}; unshared buffers, and envs with num_workers=0, work")


def require_folders() -> None:
    if not backend:
        raise UnsupportedError("path= needs the C core here, which was not built at install")
