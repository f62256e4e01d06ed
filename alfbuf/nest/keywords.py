"""ALF's names for the arguments of the functions on nests."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def also_takes(
    **ours: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """A decorator: ``also_takes(func="fn")`` lets a caller write ``func=`` for ``fn=``."""

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> _Result:
            renamed = {ours.get(name, name): value for name, value in kwargs.items()}
            if len(renamed) < len(kwargs):
                raise TypeError(f"{function.__name__}() got one argument twice among {[*kwargs]}")
            return function(*args, **renamed)

        return call

    return decorate
