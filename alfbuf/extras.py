"""The error for an optional dependency that is not installed."""

import contextlib
from collections.abc import Iterator

from alfbuf.errors import MissingExtraError


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import in the `with` block into an error that says to install `extra`."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f'{error}. This needs an extra: in a clone of alfbuf, run pip install ".[{extra}]"'
        ) from error
