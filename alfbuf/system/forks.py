"""Running torch's operations in a forked child.

A fork leaves torch's worker threads behind, and a parallel operation would wait for them for ever.
"""

import os
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import torch

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

_IMPORTED_BY = os.getpid()


def give_up_lost_threads() -> None:
    """In a forked child, torch uses one thread from now on."""
    if os.getpid() != _IMPORTED_BY:
        torch.set_num_threads(1)


def call_without_lost_threads(
    function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
) -> _Result:
    """Calls `function`. In a forked child, torch uses one thread meanwhile."""
    if os.getpid() == _IMPORTED_BY or (threads := torch.get_num_threads()) == 1:
        return function(*arguments)
    torch.set_num_threads(1)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(threads)
