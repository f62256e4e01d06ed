"""The errors that alfbuf raises. Each is both an `AlfbufError` and the matching built-in error."""

import queue

__all__ = [
    "AlfbufError",
    "BlockingError",
    "BoundsError",
    "ConfigError",
    "DTypeError",
    "FieldError",
    "FormatError",
    "InvalidValueError",
    "MissingExtraError",
    "NoSpaceError",
    "NotEnoughDataError",
    "OutOfRangeError",
    "QueueClosedError",
    "QueueEmptyError",
    "QueueFullError",
    "ShapeError",
    "StateError",
    "StructureError",
    "UnsupportedError",
    "WaitTimeoutError",
    "WorkerError",
]


class AlfbufError(Exception):
    """The base of every error that alfbuf defines."""


class InvalidValueError(AlfbufError, ValueError):
    """An argument has a value that cannot be used."""


class StructureError(InvalidValueError, RuntimeError):
    """Two nests differ in their containers or keys."""


class ShapeError(InvalidValueError):
    """A field does not have the shape that its spec gives."""


class DTypeError(InvalidValueError, TypeError):
    """A field cannot become its spec's dtype without losing its meaning."""


class BoundsError(InvalidValueError, AssertionError):
    """A spec's minimum exceeds its maximum."""


class FieldError(InvalidValueError, KeyError):
    """A path names no field."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class OutOfRangeError(InvalidValueError, IndexError):
    """An env id, an index or a position lies outside what is stored."""


class FormatError(InvalidValueError, RuntimeError):
    """A file, folder or state_dict is damaged, foreign, too new, or made for another buffer."""


class ConfigError(InvalidValueError):
    """An experiment's config cannot be found, read or used."""


class NotEnoughDataError(AlfbufError, AssertionError):
    """The buffer does not hold what a read needs."""


class BlockingError(AlfbufError, AssertionError):
    """A call would have to wait, and no other thread or process could end the wait."""


class WaitTimeoutError(AlfbufError, TimeoutError):
    """A wait ran out of time."""


class NoSpaceError(AlfbufError, MemoryError):
    """There is less memory or disk space than was asked for."""


class StateError(AlfbufError, RuntimeError):
    """The object cannot do this in the state that it is in."""


class UnsupportedError(AlfbufError, RuntimeError):
    """This machine, or this kind of storage, cannot do what was asked."""


class WorkerError(AlfbufError, RuntimeError):
    """Another process raised an exception, or exited."""


class MissingExtraError(AlfbufError, ImportError):
    """An optional dependency is not installed."""


class QueueEmptyError(WaitTimeoutError, queue.Empty):
    """The queue got no item before the timeout."""


class QueueFullError(WaitTimeoutError, queue.Full):
    """The queue had no room for an item before the timeout."""


class QueueClosedError(AlfbufError, queue.Empty, queue.Full):
    """An item was put on a closed queue, or asked of one that is closed and empty."""
