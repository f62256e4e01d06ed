"""Context managers that make an error say which file or rows of a dataset caused it."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from alfbuf.errors import AlfbufError, FormatError, InvalidValueError

# What the formats' libraries raise for a damaged file.
_FILE_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
# What they or our code raise for contents of the wrong form.
_CONTENT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


@contextlib.contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong in reading `path` into a `FormatError`.

    Our own errors, and a lack of permission, are raised as they are.
    """
    try:
        yield
    except (AlfbufError, PermissionError):
        raise
    except _FILE_ERRORS + _CONTENT_ERRORS as error:
        reason = f"{type(error).__name__}: {error}"
        raise FormatError(
            f"{path} is truncated or damaged, or of another format: {reason!r:.300}"
        ) from error


@contextlib.contextmanager
def prefixing_errors(origin: str) -> Iterator[None]:
    """Puts `origin`, which says where some values came from, before an error about them."""
    try:
        yield
    except InvalidValueError as error:
        raise type(error)(f"{origin}: {error}") from None
