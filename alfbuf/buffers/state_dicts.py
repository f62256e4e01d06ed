"""Loading a buffer from a state_dict, inside torch's protocol of keys and hooks."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from alfbuf.buffers.internals import Internals
from alfbuf.formats import durability, migrations, model_state
from alfbuf.formats.state_dict import checked_state, upgraded_entries
from alfbuf.store import snapshots
from alfbuf.store.generator import ROWS_CHECKSUM
from alfbuf.store.store import Store
from alfbuf.system.signals import run_uninterrupted

# A model's state_dict may hold any value, as the extra state of some module.
StateDict: TypeAlias = dict[str, Any]

# Takes the tensors of one buffer, by their keys without a prefix, and makes them its contents.
Load: TypeAlias = Callable[[dict[str, torch.Tensor]], None]

# A module's load pre-hooks, by their ids.
Hooks: TypeAlias = dict[int, Callable[..., object]]

# This stands in where torch wants a tensor for a key that the buffer has no tensor for.
PLACEHOLDER = torch.zeros((), device="cpu")

_OWN_HOOK_ID = -1  # torch numbers its hooks from 0.


def has_user_hooks(hooks: Hooks) -> bool:
    """Whether the user has registered one of a buffer's load pre-hooks."""
    return bool(hooks.keys() - {_OWN_HOOK_ID})


def run_with_last_hook(hooks: Hooks, hook: Callable[..., None], run: Callable[[], None]) -> None:
    """Calls `run` while `hook` is the last of `hooks`, so that it sees what the others have done.

    The hook's id is fixed, so one that a Ctrl-C left behind is replaced by the next call.
    """
    try:
        hooks.pop(_OWN_HOOK_ID, None)
        hooks[_OWN_HOOK_ID] = hook
        run()
    finally:
        hooks.pop(_OWN_HOOK_ID, None)


def remove_placeholders(state_dict: StateDict) -> None:
    """Removes the entries that `named_buffers` gave only so that torch knows their keys."""
    keys = [key for key, value in state_dict.items() if value is PLACEHOLDER]
    for key in keys:
        del state_dict[key]


def loading_hook(
    buffer: torch.nn.Module, store: Store, load: Load, is_persistent: bool
) -> Callable[..., None]:
    """Makes the load pre-hook that takes a buffer's own entries out of a state_dict to `load` them.

    torch then finds none of the buffer's keys left over, and loads the tensors of a subclass.
    """
    return functools.partial(_take_own_entries, buffer, store, load, is_persistent)


def load_tensors(internals: Internals, tensors: dict[str, torch.Tensor], checks_rows: bool) -> None:
    """Replaces a buffer's contents. Everything is checked first, so a bad load changes nothing.

    Args:
        tensors: the buffer's entries of a state_dict, by their keys without a prefix.
        checks_rows: whether to compare the rows with the checksum that they were saved with.
    """
    store = internals.store
    store.runtime.refuse_if_read_only()
    internals.check_state(checked_state(store.schema, tensors))
    if checks_rows:
        model_state.refuse_changed_rows(store.schema, tensors)
    source = snapshots.Source.of(store.schema, tensors)

    def fill() -> None:
        source.copy_to(store)
        store.state["generator"][ROWS_CHECKSUM] = 0

    with store.lock:
        store.runtime.cancel_claims()  # This is the last wait, which Ctrl-C must be able to end.
        run_uninterrupted(lambda: durability.load(store, source.cursors, fill, source.sizes))


def _take_own_entries(
    buffer: torch.nn.Module,
    store: Store,
    load: Load,
    is_persistent: bool,
    state_dict: StateDict,
    prefix: str,
    local_metadata: StateDict,
    strict: bool,
    missing_keys: list[str],
    *other_lists: list[str],
) -> None:
    """The arguments from `state_dict` on are those that torch gives to any load pre-hook."""
    if not is_persistent:
        migrations.keep_unsaved_transforms(buffer, state_dict, prefix)
        return
    entries = model_state.entries_to_load(state_dict, prefix)
    model_state.refuse_averaged_cursors(entries)
    migrations.keep_unsaved_transforms(buffer, state_dict, prefix)
    tensors, used_keys = upgraded_entries(store, entries)
    if not tensors:
        missing_keys.extend(prefix + key for key in model_state.saved_keys(store.schema))
        return
    load(tensors)
    names = [name for name in state_dict if name.startswith(prefix)]
    for name in names:
        _, key = model_state.split_rank(name.removeprefix(prefix))
        if key in used_keys:
            del state_dict[name]
