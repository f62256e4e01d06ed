"""Saving and restoring the optimizers and schedulers that an agent holds."""

import collections
import copy
import inspect
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

# What a checkpoint may hold, beside dicts, lists and tuples.
_DATA_TYPES = {type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device}

OPTIMIZERS = "optimizers_and_schedulers"  # their key in an extra state

_logger = logging.getLogger("alfbuf")


def find_optimizers(agent: object) -> dict[str, Optimizer | LRScheduler]:
    """Each optimizer and scheduler that `agent` holds, however deeply, by its shortest path."""
    found: dict[str, Optimizer | LRScheduler] = {}
    seen = {id(agent)}
    waiting = collections.deque([("", agent)])
    while waiting:
        prefix, holder = waiting.popleft()
        for name, part in _parts_of(holder):
            if type(part) in _DATA_TYPES or torch.is_tensor(part) or id(part) in seen:
                continue
            seen.add(id(part))
            if isinstance(part, Optimizer | LRScheduler):
                found[f"{prefix}{name}"] = part
            waiting.append((f"{prefix}{name}.", part))
    return found


def _parts_of(holder: object) -> Iterable[tuple[object, object]]:
    if isinstance(holder, dict):
        # A tensor is no name. An optimizer keys its own state so.
        return [(key, value) for key, value in holder.items() if not torch.is_tensor(key)]
    if isinstance(holder, list | tuple | collections.deque):
        return enumerate(holder)
    if inspect.isclass(holder) or inspect.ismodule(holder):
        return ()
    attributes: dict[object, object] = dict(getattr(holder, "__dict__", {}))
    for kind in type(holder).__mro__:
        slots = [name for name, it in vars(kind).items() if inspect.ismemberdescriptor(it)]
        if "__slots__" in vars(kind):
            attributes |= {name: getattr(holder, name, None) for name in slots}
    # torch keeps a module's children in a dict of their own, which is no part of their path.
    children = dict(holder.named_children()) if isinstance(holder, torch.nn.Module) else {}
    return [*children.items(), *attributes.items()]


def _parts_to_save(agent: torch.nn.Module) -> dict[str, Optimizer | LRScheduler | torch.Tensor]:
    """Beside those, the tensors that they train and that the agent's modules do not hold."""
    found = find_optimizers(agent)
    registered = {*map(id, agent.parameters()), *map(id, agent.buffers())}
    loose = {}
    for path, optimizer in found.items():
        groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else []
        for index, tensor in enumerate(each for group in groups for each in group["params"]):
            if id(tensor) not in registered:
                loose[f"{path}.params.{index}"] = tensor
    return {**found, **loose}


def save_optimizers(agent: torch.nn.Module) -> dict[str, Any]:
    """Their states by path, in a form that loads with ``weights_only=True``."""
    return {
        path: part.detach() if isinstance(part, torch.Tensor) else _data_in(part.state_dict())
        for path, part in _parts_to_save(agent).items()
    }


def load_optimizers(agent: torch.nn.Module, states: Mapping[str, Any]) -> None:
    """Restores what `save_optimizers` gave, and says what it could not restore."""
    found = _parts_to_save(agent)
    for path in found.keys() & states.keys():
        if isinstance(part := found[path], torch.Tensor):
            part.detach().copy_(states[path])
        else:  # It would keep the very tensors, and with them a mapped checkpoint file.
            part.load_state_dict(copy.deepcopy(states[path]))
    for path in sorted(found.keys() - states.keys()):
        _logger.warning("the checkpoint has no state for the agent's %s, which starts afresh", path)
    for path in sorted(states.keys() - found.keys()):
        _logger.warning("the agent has no %s to restore; it must be made in __init__", path)


def _data_in(state: Any) -> Any:
    """`state` without what only code could load, such as a scheduler's function.

    The agent's constructor makes that again. NumPy's numbers become Python's.
    """
    if isinstance(state, dict):
        data = copy.copy(state)  # which keeps a Counter a Counter
        for key, value in state.items():
            if _is_data(value):
                data[key] = _data_in(value)
            else:
                del data[key]
        return data
    if type(state) in (list, tuple):
        return type(state)(map(_data_in, state))
    return state.item() if isinstance(state, np.generic) else state


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    return type(value) in _DATA_TYPES or isinstance(value, dict | torch.Tensor | np.generic)
