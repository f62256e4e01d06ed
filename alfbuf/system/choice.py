"""The choices that environment variables make for this process: its back end and its engines.

Attributes:
    KERNELS: the value of ALFBUF_KERNELS, which picks the engines, or None.
    NAME: the back end, "linux" or "portable". ALFBUF_SYSTEM can ask for one.
    backend: the module of that name.
    C_BACKEND: the back end's C functions, in a capsule that the C engine imports.
"""

import os
import sys
from typing import Protocol

import numpy as np
import numpy.typing as npt

from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.system import _native


class Backend(Protocol):
    """The functions that both linux.py and portable.py offer."""

    def describe_holder(self, holder: int, /) -> str:
        """Names the process of a mutex's holder for a message, given what `holder_of` returned."""

    def nameless_file(self) -> int:
        """Returns the descriptor of a new, empty file in memory, whose length is set only once."""

    def growing_file(self) -> int:
        """Returns the descriptor of a new, empty file with no name, whose length may change."""

    def free_pages(self, address: int, size: int, is_shared: bool) -> bool:
        """Gives whole pages back to the system, so they read as zeros. Returns whether it could."""

    def prepare_to_share(self) -> None:
        """Lets other processes notice if this one dies. Call it before using shared memory."""

    def write_back(self, mapped: npt.NDArray[np.uint8]) -> None:
        """Makes sure that the next fsync of a file covers what was written through `mapped`."""


def _backend_name() -> str:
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


def _import_backend(name: str) -> Backend:
    """Imports only the chosen module, because linux.py cannot be imported on every system."""
    if name == "linux":
        from alfbuf.system import linux

        return linux
    from alfbuf.system import portable

    return portable


KERNELS = _kernels()
NAME = _backend_name()
backend = _import_backend(NAME)
C_BACKEND = _native.choose_backend(NAME)


def why_not_shared() -> str | None:
    """Returns the reason why processes cannot share memory here, or None if they can."""
    if sys.platform == "win32":
        return "sharing between processes is not supported on Windows"
    return None


def require_sharing() -> None:
    """Raises an `UnsupportedError` if processes cannot share memory here."""
    reason = why_not_shared()
    if reason:
        raise UnsupportedError(f"{reason}; unshared buffers, and envs with num_workers=0, work")
