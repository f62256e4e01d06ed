"""A `cached_property` that takes no lock, as from Python 3.12 on.

That of Python 3.11 holds one lock for all instances while it computes. A child that is forked at
such a moment would hang as soon as it reads the property.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            # Of threads that compute it at once, all get the first one's value.
            return instance.__dict__.setdefault(self.attrname, self.func(instance))
