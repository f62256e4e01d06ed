"""Picks the engine of the buffers that a benchmark makes."""

import contextlib
from collections.abc import Iterator

from alfbuf.system import choice


@contextlib.contextmanager
def kernels(name: str | None) -> Iterator[None]:
    """Buffers made inside act as if ALFBUF_KERNELS were `name`, or were not set."""
    before = choice.KERNELS
    choice.KERNELS = name
    try:
        yield
    finally:
        choice.KERNELS = before
