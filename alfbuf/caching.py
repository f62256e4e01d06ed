"""Computing a value only once.

This `cached_property` takes no lock, like the standard one from Python 3.12 on. In Python 3.11, the
standard one holds one lock for all instances while it computes a value. A child that is forked at
such a moment would hang as soon as it reads the property.
"""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            # If several threads compute the value at once, all get the one that is stored first.
            return instance.__dict__.setdefault(self.attrname, self.func(instance))


class Memo:
    """Remembers results by their keys, until it is cleared. Each key has a type of its own."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns the result of `make`, which is called only the first time for this `key`."""
        if key not in self._results:
            self._results[key] = make()
        result: T = self._results[key]
        return result

    def clear(self) -> None:
        self._results.clear()
