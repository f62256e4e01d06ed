"""Lets the functions on nests also take their arguments under the names that ALF gives them."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def also_takes(
    **our_names: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Returns a decorator: ``also_takes(func="fn")`` lets a caller write ``func=`` for ``fn=``."""

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> _Result:
            renamed = {our_names.get(name, name): value for name, value in kwargs.items()}
            if len(renamed) < len(kwargs):
                raise TypeError(
                    f"{function.__name__}() got one argument twice among {list(kwargs)}"
                )
            return function(*args, **renamed)

        return call

    return decorate
