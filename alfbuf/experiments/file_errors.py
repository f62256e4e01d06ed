"""Turning a failure to read or write a run's file into one of alfbuf's errors, on one line."""

import contextlib
import errno
import pickle
from collections.abc import Iterator
from pathlib import Path

from alfbuf.errors import AlfbufError, FormatError, NoSpaceError, StateError
from alfbuf.experiments.messages import first_line, one_line, printable

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_CAUSE_LENGTH = 300


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into `NoSpaceError` on a full disk, or else `StateError`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # After a failed write, torch.save raises an error of its own as it closes the archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(error, AlfbufError) or not isinstance(cause, OSError):
            raise
        error_class = NoSpaceError if cause.errno in _NO_SPACE_ERRNOS else StateError
        raise error_class(f"cannot write {path}: {cause.strerror or cause}") from None


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Raises `FormatError` if `file` is missing, or if the block fails to read or to use it."""
    if not file.is_file():
        raise FormatError(f"{file.parent} has no {file.name}")
    try:
        yield
    except (StateError, NoSpaceError):
        raise
    except (pickle.UnpicklingError, EOFError, OSError) as error:
        raise FormatError(f"cannot read {file}: {printable(first_line(error))}") from None
    except Exception as error:  # zipfile, pickle, csv and gin each have many errors of their own.
        cause = printable(one_line(error)[:_MAX_CAUSE_LENGTH]) or type(error).__name__
        raise FormatError(f"{file} is damaged, or is not this run's: {cause}") from None
