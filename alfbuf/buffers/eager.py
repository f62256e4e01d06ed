"""Keeping torch.compile out of the buffers, at no cost to a call."""

import inspect
from collections.abc import Callable
from typing import TypeVar

import torch

Class = TypeVar("Class", bound=type)


def eager(cls: Class) -> Class:
    """Makes compiled code break its graph at the class's methods, and run them as they are.

    Whatever those methods call is not compiled either.
    """
    for name, member in list(vars(cls).items()):
        if isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(_never_compiled(member.fget)))
        elif inspect.isfunction(member):
            setattr(cls, name, _never_compiled(member))
    return cls


def _never_compiled(function: Callable[..., object]) -> Callable[..., object]:
    """Tells torch's compiler to skip the function's code, and returns the function to use.

    The public `torch.compiler.disable` imports the compiler, which takes a second, and wraps each
    call in more work than an add needs. So it serves only if torch's private way has gone.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, skip)
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)  # type: ignore[no-any-return, no-untyped-call]
    vars(function)["_torchdynamo_disable"] = True
    return function
