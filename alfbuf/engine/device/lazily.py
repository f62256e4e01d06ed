"""Attributes that are worked out when they are first read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class lazily(Generic[Value]):
    """As `functools.cached_property`, without the lock that this has in Python 3.11.

    All instances share that lock, and a child that is forked while a thread holds it would hang.
    """

    def __init__(self, work_out: Callable[[Any], Value]) -> None:
        self._work_out = work_out
        self.__doc__ = work_out.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        value = self._work_out(instance)
        vars(instance)[self._work_out.__name__] = value
        return value
