"""Running torch's operations in a forked child.

A fork leaves torch's worker threads behind, and a parallel operation would wait for them for ever.
"""

import os
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import torch

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

_IMPORTING_PROCESS = os.getpid()


def limit_threads_if_forked() -> None:
    """Makes torch use one thread from now on, if this process is a forked child."""
    if os.getpid() != _IMPORTING_PROCESS:
        torch.set_num_threads(1)


def call_with_one_thread_if_forked(
    function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
) -> _Result:
    """Returns ``function(*arguments)``. In a forked child, torch uses one thread for the call."""
    if os.getpid() == _IMPORTING_PROCESS:
        return function(*arguments)
    threads = torch.get_num_threads()
    if threads == 1:
        return function(*arguments)
    torch.set_num_threads(1)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(threads)
