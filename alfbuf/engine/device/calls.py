"""The checks of one call to the engine, and the changes that it makes at its end."""

import collections
import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import ParamSpec

import torch

from alfbuf.errors import (
    AlfbufError,
    DTypeError,
    InvalidValueError,
    NotEnoughDataError,
    OutOfRangeError,
)

Arguments = ParamSpec("Arguments")


class Fault(enum.IntEnum):
    """A mistake in a call that shows only in a tensor's values.

    A fault that can cause another one is listed before it.
    """

    UNKNOWN_ENV = 0
    ENV_TWICE = 1
    LOSSY_VALUE = 2
    NO_FINAL_OBSERVATION = 3
    BAD_PRIORITY = 4
    NO_ANCHOR = 5
    NEVER_STORED = 6
    RELABELLED_TERMINATION = 7


_ERRORS: dict[Fault, tuple[type[AlfbufError], str]] = {
    Fault.UNKNOWN_ENV: (OutOfRangeError, "env_ids: an id is not one of the buffer's"),
    Fault.ENV_TWICE: (InvalidValueError, "env_ids: an id is there more than once"),
    Fault.LOSSY_VALUE: (DTypeError, "a value does not fit its field's dtype"),
    Fault.NO_FINAL_OBSERVATION: (
        InvalidValueError,
        "an episode ends, and the layout is 'same_step': pass its final_observation",
    ),
    Fault.BAD_PRIORITY: (
        InvalidValueError,
        "priorities must be finite and at least 0, and their weights small enough to sum",
    ),
    Fault.NO_ANCHOR: (
        NotEnoughDataError,
        "there was no valid anchor to draw, or none whose weight a sum could hold",
    ),
    Fault.NEVER_STORED: (OutOfRangeError, "a position is not stored, and never was"),
    Fault.RELABELLED_TERMINATION: (
        InvalidValueError,
        "Hindsight gave a new goal to an episode that terminated",
    ),
}


def error_for(faults: Sequence[Fault], prefix: str = "") -> AlfbufError:
    """Returns an error that has the class of the first fault, and the messages of all."""
    error_class, _ = _ERRORS[faults[0]]
    messages = []
    for fault in faults:
        _, message = _ERRORS[fault]
        messages.append(message)
    return error_class(prefix + "; and ".join(messages))


class Call:
    """Collects the checks and the changes of one call, so that it does all of its work or none.

    The result of a check is a bool on the device, and *reading it back* makes the host wait.

    - An ordinary call reads back all its checks at once, with `read_faults`. It calls `commit`
      only if there is no fault.
    - A *deferred* call reads nothing back, and always calls `commit`. If it has a fault, it is
      *refused*: `unless_refused` steers its changes to the spare rows. The fault is noted on the
      device, and raised later.

    Args:
        is_fault_free: One bool for each `Fault`, which stays true until a deferred call has it.
        is_deferred: Whether the call is deferred.
        is_captured: Whether a CUDA graph is recording the call.
    """

    def __init__(
        self, is_fault_free: Sequence[torch.Tensor], is_deferred: bool, is_captured: bool
    ) -> None:
        self.is_deferred = is_deferred
        self.is_captured = is_captured
        self._is_fault_free = is_fault_free
        self._unread_checks: list[tuple[Fault, torch.Tensor]] = []  # Only if it is not deferred.
        self._passed_all: torch.Tensor | None = None  # Only if it is deferred.
        self._staged: list[Callable[[], object]] = []

    @property
    def may_be_refused(self) -> bool:
        """Whether the call is deferred and has a check, so the host cannot know if it counts."""
        return self._passed_all is not None

    @property
    def has_checks(self) -> bool:
        """Whether the call has any check whose result the host does not know."""
        return self.may_be_refused or bool(self._unread_checks)

    def require(self, condition: torch.Tensor, fault: Fault) -> None:
        """Adds a check: the call has `fault` unless `condition`, which is one bool, is true."""
        if not self.is_deferred:
            self._unread_checks.append((fault, condition))
            return
        self._is_fault_free[fault].logical_and_(condition)
        self._passed_all = condition if self._passed_all is None else self._passed_all & condition

    def unless_refused(self, values: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
        """Returns `values`, or `otherwise` if this deferred call has failed a check so far."""
        if self._passed_all is None:
            return values
        return torch.where(self._passed_all, values, otherwise)

    def unconditionally(self) -> "Call":
        """Returns a call whose changes are committed with this one's, even if this is refused."""
        other = Call(self._is_fault_free, self.is_deferred, self.is_captured)
        other._staged = self._staged
        return other

    def read_faults(self) -> list[Fault]:
        """Reads back the checks that have not been read yet, and returns the faults in order."""
        faults, _ = self.read_back()
        return faults

    def read_back(self, *numbers: torch.Tensor) -> tuple[list[Fault], list[int]]:
        """Does `read_faults`, and reads back some integer scalars in the same transfer."""
        checks = self._unread_checks
        self._unread_checks = []
        scalars = list(numbers) + [condition for _, condition in checks]
        if not scalars:
            return [], []
        stacked = scalars[0][None] if len(scalars) == 1 else torch.stack(scalars)
        values = stacked.cpu().tolist()
        results = zip(checks, values[len(numbers) :], strict=True)
        faults = sorted(fault for (fault, _), has_passed in results if not has_passed)
        return faults, values[: len(numbers)]

    def stage(
        self,
        operation: Callable[Arguments, object],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> None:
        """Keeps an in-place operation for `commit`. It must be written in C, as torch's are."""
        self._staged.append(functools.partial(operation, *arguments, **options))

    def commit(self) -> None:
        """Runs the staged operations in order."""
        staged = self._staged
        self._staged = []
        # This loops in C. No Python runs between two operations, so Ctrl-C cannot stop it midway.
        collections.deque(map(operator.call, staged), maxlen=0)
