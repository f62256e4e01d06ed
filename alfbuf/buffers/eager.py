"""Keeping torch.compile out of the buffers, at no cost to a call."""

import inspect
from typing import TypeVar

from torch._C._dynamo import eval_frame

T = TypeVar("T", bound=type)

_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def eager(cls: T) -> T:
    """Makes compiled code break its graph at the class's methods, and run them as they are.

    `torch.compiler.disable` does the same, but imports the compiler, which takes a second, and
    wraps each call in more work than an add needs.
    """
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            eval_frame.set_code_exec_strategy(function.__code__, _SKIP)
            function.__dict__["_torchdynamo_disable"] = True
    return cls
