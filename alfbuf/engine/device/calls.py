"""One call to the engine: its checks, and the changes that it makes at its end."""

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
    """What can be wrong with a call, but shows only in a tensor's values.

    One that can cause another comes before it.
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
    """It has the type of the first fault, and names them all."""
    kind, _ = _ERRORS[faults[0]]
    return kind(prefix + "; and ".join(_ERRORS[fault][1] for fault in faults))


class Call:
    """Gathers a call's checks and its changes.

    A call that is *deferred* reads nothing back. It notes its faults for later, and steers its
    changes to spare rows. Any other asks `faults` before it changes anything.

    Args:
        all_clear: for each `Fault`, one bool that stays true until a deferred call has it.
        is_captured: whether a CUDA graph is recording the call.
    """

    def __init__(
        self, all_clear: Sequence[torch.Tensor], is_deferred: bool, is_captured: bool
    ) -> None:
        self.is_deferred = is_deferred
        self.is_captured = is_captured
        self._all_clear = all_clear
        self._checks: list[tuple[Fault, torch.Tensor]] = []
        self._is_sound: torch.Tensor | None = None
        self._changes: list[Callable[[], object]] = []

    @property
    def may_be_refused(self) -> bool:
        """Whether the host cannot know if this call's changes will count."""
        return self._is_sound is not None

    @property
    def has_checks(self) -> bool:
        """Whether some check may yet keep this call's changes from counting."""
        return self.may_be_refused or bool(self._checks)

    def require(self, is_sound: torch.Tensor, fault: Fault) -> None:
        """The call has that fault unless `is_sound`, which is one bool."""
        if not self.is_deferred:
            self._checks.append((fault, is_sound))
            return
        self._all_clear[fault].logical_and_(is_sound)
        self._is_sound = is_sound if self._is_sound is None else self._is_sound & is_sound

    def unless_refused(self, values: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
        if self._is_sound is None:
            return values
        return torch.where(self._is_sound, values, otherwise)

    def unconditionally(self) -> "Call":
        """A call whose changes are made with this one's, even if this one is refused."""
        other = Call(self._all_clear, self.is_deferred, self.is_captured)
        other._changes = self._changes
        return other

    def faults(self) -> list[Fault]:
        """Reads back the checks that were made since it was last asked, if there are any."""
        return self.read_back()[0]

    def read_back(self, *numbers: torch.Tensor) -> tuple[list[Fault], list[int]]:
        """`faults`, and in the same transfer some integers."""
        checks = self._checks
        self._checks = []
        wanted = [*numbers, *(is_sound for _, is_sound in checks)]
        if not wanted:
            return [], []
        values = (wanted[0][None] if len(wanted) == 1 else torch.stack(wanted)).cpu().tolist()
        verdicts = zip(checks, values[len(numbers) :], strict=True)
        faults = sorted(fault for (fault, _), is_sound in verdicts if not is_sound)
        return faults, values[: len(numbers)]

    def change(
        self,
        operation: Callable[Arguments, object],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> None:
        """Keeps an operation, which must be written in C, for `commit`."""
        self._changes.append(functools.partial(operation, *arguments, **options))

    def commit(self) -> None:
        """Makes all the changes. No Python runs between them, so Ctrl-C cannot leave half."""
        changes = self._changes
        self._changes = []
        collections.deque(map(operator.call, changes), maxlen=0)
