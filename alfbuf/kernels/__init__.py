"""The inner loops, twice: a C core, and a plain twin in NumPy and torch that does the same.

Nothing here is public.
"""

import importlib.util
import os
import sys
from typing import TYPE_CHECKING

from alfbuf.errors import InvalidValueError, UnsupportedError

__all__ = [
    "NAME",
    "Monitor",
    "PrivateMonitor",
    "Writer",
    "episode_bounds",
    "gather",
    "locate",
    "look_ahead",
    "nearby_rows",
    "resolve",
    "survey",
    "tree_find",
    "tree_set",
]


def _choose() -> str:
    is_built = importlib.util.find_spec("alfbuf.kernels._core") is not None
    wanted = os.environ.get("ALFBUF_KERNELS") or ("c" if is_built else "plain")
    if wanted not in ("c", "plain"):
        raise InvalidValueError(f"ALFBUF_KERNELS must be 'c' or 'plain', got {wanted!r}")
    if wanted == "c" and not is_built:
        raise UnsupportedError("ALFBUF_KERNELS is 'c', but the C core was not built at install")
    return wanted


NAME = _choose()

if TYPE_CHECKING or NAME == "plain":
    from alfbuf.kernels.plain import (
        episode_bounds,
        gather,
        locate,
        look_ahead,
        nearby_rows,
        resolve,
        survey,
        tree_find,
        tree_set,
    )
    from alfbuf.kernels.plain_monitor import Monitor, PrivateMonitor
    from alfbuf.kernels.plain_writer import Writer
else:
    from alfbuf.kernels._core import (
        Monitor,
        Writer,
        episode_bounds,
        gather,
        locate,
        look_ahead,
        nearby_rows,
        resolve,
        survey,
        tree_find,
        tree_set,
    )

    if sys.version_info >= (3, 14):
        from alfbuf.kernels.guarded_monitor import Monitor

    PrivateMonitor = Monitor
