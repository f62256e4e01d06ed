"""`BatchInfo`, which comes with each batch, and which makes its tensors only when they are read.

Most learners read few of the seven tensors, so making them all would waste time in every batch.
`info_of` and `info_on_device` therefore skip the constructor. They only note where the values can
be found, under the key "_origin", and `_LazyField` makes each tensor from that.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import torch

from alfbuf.engine.interface import (
    ENV,
    IS_FIRST,
    IS_LAST,
    IS_LEARNED,
    POSITION,
    PROBABILITY,
    ROW_FLAGS,
    WEIGHT,
)
from alfbuf.engine.native import _host
from alfbuf.store.tensors import to_device
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    from alfbuf.engine.device.windows import DeviceBatchInfo
# Makes one tensor of a `BatchInfo` from an engine's anchor infos and row infos.
_FieldMaker: TypeAlias = Callable[[Array, Array], torch.Tensor]


@dataclasses.dataclass(eq=False)
class BatchInfo:
    """Where a batch came from, and how to learn from it. Each tensor is made when first read.

    `mask`, `is_first` and `is_last` have one bool for each row of the batch. They are ``[B]`` for
    single steps, and ``[B, burn_in + T]`` for windows. With `groups`, every tensor has one more
    axis in front.

    Attributes:
        env_ids: the env of each anchor, ``[B]``.
        positions: the position of each anchor, ``[B]``.
        probabilities: for each anchor, the probability that one draw gives it, ``[B]``.
        importance_weights: weights of at most 1 that correct the selector's bias, ``[B]``.
        mask: true on the rows to learn from, and false on padding, burn-in and final rows.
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
    """Returns the info of a batch whose anchor infos and row infos lie on the host.

    Its tensors go to `device`. None leaves them on the host.
    """
    info = object.__new__(BatchInfo)
    info.__dict__["_origin"] = anchor_infos, row_infos, device  # A NamedTuple is slower to make.
    return info


def info_on_device(origin: "DeviceBatchInfo", device: torch.device) -> BatchInfo:
    """Returns the info of a batch that the device engine made, with its tensors on `device`."""
    if device != origin.device:
        return BatchInfo(*(getattr(origin, name).to(device) for name in INFO_FIELDS))
    info = object.__new__(BatchInfo)
    info.__dict__["_origin"] = origin
    return info


class _LazyField:
    """A descriptor that makes one tensor of a `BatchInfo` the first time that it is read.

    It stores the tensor in the info's `__dict__`, where Python finds it first from then on.
    """

    def __init__(self, name: str, make: _FieldMaker) -> None:
        self._name = name
        self._make = make

    def __get__(self, info: BatchInfo | None, owner: type) -> torch.Tensor | Self:
        if info is None:
            return self
        origin = info.__dict__["_origin"]
        if type(origin) is tuple:  # `info_of` made this info.
            anchor_infos, row_infos, device = origin
            tensor = self._make(np.ascontiguousarray(anchor_infos), np.ascontiguousarray(row_infos))
            if device is not None:
                tensor = to_device(tensor, device)
        else:
            tensor = getattr(origin, self._name)
        info.__dict__[self._name] = tensor
        return tensor


_FIELD_MAKERS: dict[str, _FieldMaker] = {
    "env_ids": lambda anchor_infos, _: _host.copy_word(anchor_infos, ENV),
    "positions": lambda anchor_infos, _: _host.copy_word(anchor_infos, POSITION),
    "probabilities": lambda anchor_infos, _: _host.copy_real(anchor_infos, PROBABILITY),
    "importance_weights": lambda anchor_infos, _: _host.copy_real(anchor_infos, WEIGHT),
    "mask": lambda _, row_infos: _host.copy_flag(row_infos, ROW_FLAGS, IS_LEARNED),
    "is_first": lambda _, row_infos: _host.copy_flag(row_infos, ROW_FLAGS, IS_FIRST),
    "is_last": lambda _, row_infos: _host.copy_flag(row_infos, ROW_FLAGS, IS_LAST),
}
# In the class's body, `dataclass` would take the descriptors for the fields' defaults.
for _name, _make in _FIELD_MAKERS.items():
    setattr(BatchInfo, _name, _LazyField(_name, _make))
