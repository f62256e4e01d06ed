"""What comes with a batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from alfbuf.engine import interface as words
from alfbuf.engine.device.windows import Info
from alfbuf.engine.native import _host
from alfbuf.store.tensors import to_device
from alfbuf.system.memory import Array

# It makes a field from picks and spans.
_Maker: TypeAlias = Callable[[Array, Array], torch.Tensor]


@dataclasses.dataclass(eq=False)
class BatchInfo:
    """Where a batch came from, and how to learn from it. Each tensor is made when first read.

    The last three are ``[B]`` for single steps, and ``[B, burn_in + T]`` for windows. With
    `groups`, all have one more axis in front.

    Attributes:
        env_ids: of the anchors, ``[B]``.
        positions: of the anchors, ``[B]``.
        probabilities: that one draw gives the anchor, ``[B]``.
        importance_weights: at most 1, ``[B]``.
        mask: true on the rows to learn from: not padding, burn-in or final rows.
        is_first: true on an episode's first row.
        is_last: true on a closed episode's last row, which is its final row if it has one.

    If a transform terminates an episode early, as `Hindsight` can, `is_last` is true on that step,
    and the mask is false on the episode's later rows in the window.
    """

    env_ids: torch.Tensor
    positions: torch.Tensor
    probabilities: torch.Tensor
    importance_weights: torch.Tensor
    mask: torch.Tensor
    is_first: torch.Tensor
    is_last: torch.Tensor


INFO_FIELDS = tuple(field.name for field in dataclasses.fields(BatchInfo))


def info_of(anchor_infos: Array, row_infos: Array, device: torch.device | None) -> BatchInfo:
    """The info of a batch that an engine made. A `device` of None is the host."""
    info = object.__new__(BatchInfo)
    info.__dict__["_origin"] = anchor_infos, row_infos, device
    return info


def info_on_device(origin: Info, device: torch.device) -> BatchInfo:
    """The info of a batch that the device engine made, for a caller who wants it on `device`."""
    if device != origin.device:
        return BatchInfo(*(getattr(origin, name).to(device) for name in INFO_FIELDS))
    info = object.__new__(BatchInfo)
    info.__dict__["_origin"] = origin
    return info


class _MadeWhenRead:
    """A field of an info from those two. Once it is made, the instance's own value hides this."""

    def __init__(self, name: str, make: _Maker) -> None:
        self._name = name
        self._make = make

    def __get__(self, info: BatchInfo | None, owner: type) -> Any:
        if info is None:
            return self
        origin = info.__dict__["_origin"]
        if type(origin) is tuple:
            anchor_infos, row_infos, device = origin
            tensor = self._make(np.ascontiguousarray(anchor_infos), np.ascontiguousarray(row_infos))
            if device is not None:
                tensor = to_device(tensor, device)
        else:
            tensor = getattr(origin, self._name)
        info.__dict__[self._name] = tensor
        return tensor


_MAKERS: dict[str, _Maker] = {
    "env_ids": lambda anchor_infos, _: _host.copy_word(anchor_infos, words.ENV),
    "positions": lambda anchor_infos, _: _host.copy_word(anchor_infos, words.POSITION),
    "probabilities": lambda anchor_infos, _: _host.copy_real(anchor_infos, words.PROBABILITY),
    "importance_weights": lambda anchor_infos, _: _host.copy_real(anchor_infos, words.WEIGHT),
    "mask": lambda _, row_infos: _host.copy_flag(row_infos, words.ROW_FLAGS, words.IS_LEARNED),
    "is_first": lambda _, row_infos: _host.copy_flag(row_infos, words.ROW_FLAGS, words.IS_FIRST),
    "is_last": lambda _, row_infos: _host.copy_flag(row_infos, words.ROW_FLAGS, words.IS_LAST),
}
for _name, _make in _MAKERS.items():
    setattr(BatchInfo, _name, _MadeWhenRead(_name, _make))
