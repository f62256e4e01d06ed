"""Keeping torch.compile out of the buffers, at no cost to a call."""

import inspect
from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=type)


def eager(cls: T) -> T:
    """Makes compiled code break its graph at the class's methods, and run them as they are."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, property):
            setattr(cls, name, member.getter(_never_compiled(member.fget)))
        elif inspect.isfunction(member):
            setattr(cls, name, _never_compiled(member))
    return cls


def _never_compiled(function: Any) -> Any:
    """`torch.compiler.disable` imports the compiler, which takes a second, and wraps each call in
    more work than an add needs. So it serves only if torch's private way has gone.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, skip)
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    function._torchdynamo_disable = True
    return function
