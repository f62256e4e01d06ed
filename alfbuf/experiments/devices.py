"""Moving tensors between the host, where experience is kept, and the agent's device."""

import copy

import torch

from alfbuf import nest
from alfbuf.errors import ConfigError
from alfbuf.experiments.messages import first_line
from alfbuf.nest.structure import Nest
from alfbuf.store.tensors import to_device, widest_float

HOST = torch.device("cpu")


def usable_device(name: str) -> torch.device:
    """Returns the device that ``train.device`` names, with its index, once it has held a tensor."""
    try:
        probe = torch.zeros((), device=name)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:  # It depends on the backend.
        cause = first_line(error).partition(". ")[0]
        raise ConfigError(f"train.device is {name!r}, which cannot be used: {cause}") from None
    return probe.device


class Uploader:
    """Puts a nest's tensors on `device`. On one like MPS, float64 is narrowed to float32."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._widest_float = widest_float(device)

    def __call__(self, values: Nest) -> Nest:
        if self._device == HOST:
            return values
        return nest.map_structure(self._upload, values)

    def _upload(self, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.dtype is torch.float64:
            leaf = leaf.to(self._widest_float)
        return to_device(leaf, self._device)


def on_host(state: Nest) -> Nest:
    """Returns a ``state_dict`` with all its tensors on the host. It copies only those elsewhere."""
    if isinstance(state, torch.Tensor):
        return state.cpu()
    if isinstance(state, dict):
        moved = copy.copy(state)  # This keeps the attribute that holds the modules' versions.
        for key, value in state.items():
            moved[key] = on_host(value)
        return moved
    if type(state) in (list, tuple):
        return type(state)(on_host(item) for item in state)
    return state
