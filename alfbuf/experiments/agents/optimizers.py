"""Saving and restoring the optimizers and schedulers that an agent holds."""

import collections
import copy
import inspect
import logging
from collections.abc import Iterable

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from alfbuf.experiments.checkpoints import StateDict

# The key under which an extra state holds the result of `save_optimizers`.
OPTIMIZERS_KEY = "optimizers_and_schedulers"

# What ``torch.load(weights_only=True)`` accepts, beside tensors, dicts, lists and tuples.
_PLAIN_TYPES = {type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device}

_logger = logging.getLogger("alfbuf")


def save_optimizers(agent: torch.nn.Module) -> StateDict:
    """Returns the state of each optimizer and scheduler by path, such as ``"actor.optimizer"``.

    The result also has any tensor that an optimizer trains and the agent's modules do not hold. It
    loads with ``weights_only=True``.
    """
    states: StateDict = {}
    for path, item in _items_to_save(agent).items():
        if isinstance(item, torch.Tensor):
            states[path] = item.detach()
        else:
            states[path] = _only_plain_data(item.state_dict())
    return states


def load_optimizers(agent: torch.nn.Module, states: StateDict) -> None:
    """Restores what `save_optimizers` returned. It warns of a path that only one side has."""
    items = _items_to_save(agent)
    for path in items.keys() & states.keys():
        item = items[path]
        if isinstance(item, torch.Tensor):
            item.detach().copy_(states[path])
        else:
            # Without the copy, an optimizer would keep tensors that map the checkpoint's file.
            item.load_state_dict(copy.deepcopy(states[path]))
    for path in sorted(items.keys() - states.keys()):
        _logger.warning("the checkpoint has no state for the agent's %s, which starts afresh", path)
    for path in sorted(states.keys() - items.keys()):
        _logger.warning("the agent has no %s to restore; it must be made in __init__", path)


def find_optimizers(agent: object) -> dict[str, Optimizer | LRScheduler]:
    """Returns each optimizer and scheduler that `agent` holds, however deeply, by its path.

    The search is breadth first, so one that is held in several places gets its shortest path.
    """
    found: dict[str, Optimizer | LRScheduler] = {}
    seen_ids = {id(agent)}
    queue = collections.deque([("", agent)])
    while queue:
        prefix, holder = queue.popleft()
        for name, member in _members_of(holder):
            if type(member) in _PLAIN_TYPES or torch.is_tensor(member) or id(member) in seen_ids:
                continue
            seen_ids.add(id(member))
            if isinstance(member, Optimizer | LRScheduler):
                found[f"{prefix}{name}"] = member
            queue.append((f"{prefix}{name}.", member))
    return found


def _members_of(holder: object) -> Iterable[tuple[object, object]]:
    """Returns the items or attributes of `holder`, each with its key, index or name."""
    if isinstance(holder, dict):
        # An optimizer keys its state by tensors, which cannot be a part of a path.
        return [(key, value) for key, value in holder.items() if not torch.is_tensor(key)]
    if isinstance(holder, list | tuple | collections.deque):
        return enumerate(holder)
    if inspect.isclass(holder) or inspect.ismodule(holder):
        return ()
    attributes: dict[object, object] = dict(getattr(holder, "__dict__", {}))
    for name in _slot_names(type(holder)):
        attributes[name] = getattr(holder, name, None)
    # A module's children come first, so that their path is "child" and not "_modules.child".
    children = dict(holder.named_children()) if isinstance(holder, torch.nn.Module) else {}
    return [*children.items(), *attributes.items()]


def _slot_names(holder_class: type) -> list[str]:
    """Returns the names of the attributes that the class and its bases declare in ``__slots__``."""
    names = []
    for base in holder_class.__mro__:
        if "__slots__" in vars(base):
            names += [name for name, each in vars(base).items() if inspect.ismemberdescriptor(each)]
    return names


def _items_to_save(agent: torch.nn.Module) -> dict[str, Optimizer | LRScheduler | torch.Tensor]:
    """Returns the optimizers, the schedulers, and the trained tensors that no module holds."""
    optimizers = find_optimizers(agent)
    registered_ids = {id(tensor) for tensor in (*agent.parameters(), *agent.buffers())}
    unregistered = {}
    for path, optimizer in optimizers.items():
        if not isinstance(optimizer, Optimizer):
            continue
        trained = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        for index, tensor in enumerate(trained):
            if id(tensor) not in registered_ids:
                unregistered[f"{path}.params.{index}"] = tensor
    return {**optimizers, **unregistered}


def _only_plain_data(state: object) -> object:
    """Returns `state` without the entries that only code could load, such as a lambda.

    The agent's constructor makes those again. NumPy's numbers become Python's.
    """
    if isinstance(state, dict):
        data = copy.copy(state)  # This keeps a Counter a Counter.
        for key, value in state.items():
            if _is_plain_data(value):
                data[key] = _only_plain_data(value)
            else:
                del data[key]
        return data
    if type(state) is list or type(state) is tuple:
        return type(state)(_only_plain_data(item) for item in state)
    if isinstance(state, np.generic):
        return state.item()
    return state


def _is_plain_data(value: object) -> bool:
    """Returns whether `_only_plain_data` keeps `value`. It keeps any dict, and looks inside."""
    if type(value) is list or type(value) is tuple:
        return all(_is_plain_data(item) for item in value)
    return type(value) in _PLAIN_TYPES or isinstance(value, dict | torch.Tensor | np.generic)
