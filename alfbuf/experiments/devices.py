"""The way between the host, where experience is kept, and the device that the agent is on."""

import copy
from typing import Any

import torch

from alfbuf import nest
from alfbuf.errors import ConfigError
from alfbuf.experiments.config import first_line
from alfbuf.nest.structure import Nest
from alfbuf.store.tensors import to_device, widest_float

HOST = torch.device("cpu")


def usable_device(name: str) -> torch.device:
    """The device that ``train.device`` names, with its index."""
    try:
        probe = torch.zeros((), device=name)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:  # it depends on the backend
        cause = first_line(error).partition(". ")[0]
        raise ConfigError(f"train.device is {name!r}, which cannot be used: {cause}") from None
    return probe.device


class Uploader:
    """Puts a nest's tensors on `device`. If that has no float64, as MPS, they become float32."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._widest = widest_float(device)

    def __call__(self, values: Nest) -> Nest:
        if self._device == HOST:
            return values
        return nest.map_structure(self._upload, values)

    def _upload(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.dtype is torch.float64:
            leaf = leaf.to(self._widest)
        return to_device(leaf, self._device)


def on_host(state: Any) -> Any:
    """A ``state_dict`` with all its tensors on the host. Those that are there are not copied."""
    if isinstance(state, torch.Tensor):
        return state.cpu()
    if isinstance(state, dict):
        moved = copy.copy(state)  # which keeps the modules' versions, in an attribute
        for key, value in state.items():
            moved[key] = on_host(value)
        return moved
    if type(state) in (list, tuple):
        return type(state)(map(on_host, state))
    return state
