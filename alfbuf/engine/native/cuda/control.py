"""The words on the GPU that the host reads and sets between launches: `Control` in buffer.cuh."""

from collections.abc import Callable

import torch

from alfbuf.engine.plan import Setting, setting_watchers
from alfbuf.errors import (
    AlfbufError,
    DTypeError,
    InvalidValueError,
    NotEnoughDataError,
    OutOfRangeError,
    UnsupportedError,
)

DEFERRED, _SERIAL, _WEIGHTED, _SETTINGS = 1, 2, 6, 7  # the indices of some of its words
_MOST_SETTINGS, _FAULT_BITS = 64, 8

# The kinds of fault, from 1. Each comes with an env id or the number of a group.
_FAULTS: list[tuple[type[AlfbufError], str]] = [
    (OutOfRangeError, "env_ids: {} is not one of the buffer's"),
    (InvalidValueError, "env_ids: {} is there more than once"),
    (
        InvalidValueError,
        "priorities must be finite, at least 0 and not huge, unlike that of env {}",
    ),
    (
        InvalidValueError,
        "an episode ends in env {}, and the layout is 'same_step': pass its final_observation",
    ),
    (DTypeError, "a value does not fit its field's dtype"),
    (OutOfRangeError, "a position of env {} is not stored, and never was"),
    (NotEnoughDataError, "there was no valid anchor to draw"),
    (InvalidValueError, "(priority + eps) ** alpha is too large, or all are too near 0"),
    (OutOfRangeError, "a position is not a valid anchor"),
]


class Control:
    """It calls `take_turn` before it queues a change on the current stream."""

    def __init__(self, device: torch.device, take_turn: Callable[[], object]) -> None:
        with torch.inference_mode(False):
            self.words = torch.zeros(_SETTINGS + _MOST_SETTINGS, dtype=torch.int64, device=device)
            self.words[_SERIAL] = 1
            self._settings = self.words[_SETTINGS:].view(torch.float64)
        self._known: dict[tuple[int, str], tuple[int, Setting]] = {}
        self._take_turn = take_turn
        setting_watchers.add(self)

    def index_of(self, setting: Setting | None) -> int:
        """Its place among the settings on the GPU, where it is kept from now on; -1 for None."""
        if setting is None:
            return -1
        if (key := (id(setting.owner), setting.name)) not in self._known:
            if len(self._known) == _MOST_SETTINGS:
                raise UnsupportedError(f"the CUDA driver holds at most {_MOST_SETTINGS} settings")
            self._known[key] = len(self._known), setting
            self.assigned(setting)
        return self._known[key][0]

    def value_of(self, setting: Setting) -> torch.Tensor:
        return self._settings[self.index_of(setting)]

    def assigned(self, setting: Setting) -> None:
        if known := self._known.get((id(setting.owner), setting.name)):
            self._take_turn()
            self._settings[known[0]].fill_(setting.value)

    def set_weighted(self, address: int) -> None:
        """Names the newest of the views that updates keep up to date."""
        self.words[_WEIGHTED].fill_(address)

    def read_back(self) -> AlfbufError | None:
        """Waits for the stream. Raises for a deferred fault, or gives that of the last call."""
        own, deferred = self.words[: DEFERRED + 1].tolist()
        if own or deferred:
            self.words[: DEFERRED + 1].zero_()
        if deferred:
            raise _error(deferred, "an earlier call that read nothing back did nothing, since ")
        return _error(own, "") if own else None


def _error(fault: int, prefix: str) -> AlfbufError:
    kind, message = _FAULTS[fault % 2**_FAULT_BITS - 1]
    error: AlfbufError = kind(prefix + message.format(fault >> _FAULT_BITS))
    return error
