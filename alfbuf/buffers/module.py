"""What makes a store behave as a part of a model: its tensors, its state_dict, moves and copies."""

import copy
import logging
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.internals import Internals
from alfbuf.errors import InvalidValueError, NotEnoughDataError, StateError
from alfbuf.formats import durability, in_place, migrations, model_state
from alfbuf.formats.state_dict import checked_state, own_entries
from alfbuf.store import pickling, snapshots
from alfbuf.store.read_only import ReadOnlyStore
from alfbuf.store.record import Record
from alfbuf.store.runtime import IS_INHERITED
from alfbuf.store.schema import DATA, STATE, Schema
from alfbuf.store.store import ROWS_CHECKSUM, Store
from alfbuf.system.signals import run_uninterrupted

pickling.register()
migrations.register_old_pickles()

_log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
_OWN_HOOK = -1  # torch numbers its hooks from 0
_PLACEHOLDER = torch.zeros((), device=_HOST)


@eager
class StoreModule(torch.nn.Module):
    """A module that holds a store.

    The leaves' tensors are among its own ``buffers()``, and ``get_buffer`` gives one by its key.
    They are not among those of a model that holds it, because torch and its users broadcast,
    average and cast whatever is there.
    """

    # The attributes that `_attach` makes, which no copy or pickle holds.
    _REBUILT: ClassVar[tuple[str, ...]] = ()

    internals: Internals
    _persistent: bool
    _output: torch.device | None

    def _make_internals(self, store: Store) -> Internals:
        raise NotImplementedError

    def _schema(
        self, record: Record, envs: int, max_length: int | None, max_bytes: int | None
    ) -> Schema:
        """The arrays that this kind of buffer has."""
        raise NotImplementedError

    def _attach(self, store: Store) -> None:
        """Makes `store` the storage. Subclasses rebuild here what they keep of it."""
        for key in [key for key in self._buffers if key.startswith(DATA)]:
            del self._buffers[key]
        for key in store.registered_tensors():
            self._buffers[key] = None  # `get_buffer` wants the name there, and `buffers` skips it
        store.follow_rank()
        self.internals = self._make_internals(store)

    def _send_outputs_to(self, device: torch.device | None) -> None:
        """None stands for the storage's device. Subclasses rebuild here what they keep of it."""
        self._output = device
        self._pins = device is not None and device.type == "cuda"

    def __getattr__(self, name: str) -> torch.Tensor | torch.nn.Module:
        # torch's get_model_state_dict looks up each key of a state_dict as an attribute.
        _, key = model_state.split_rank(name)
        if key.startswith(STATE):
            return _PLACEHOLDER
        if key.startswith(DATA) and key in self.internals.store.schema.data_keys:
            return self.internals.store.registered_tensors().get(key, _PLACEHOLDER)
        return super().__getattr__(name)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if recurse:  # A model does not call this, but reads its modules' `_buffers`.
            for key, tensor in self.internals.store.registered_tensors().items():
                yield f"{prefix}.{key}" if prefix else key, tensor
        # Under a wrapper such as DistributedDataParallel, torch's set_model_state_dict passes on
        # only the keys that it finds by this call.
        if self._persistent and not recurse:
            for key in model_state.saved_keys(self.internals.store.schema):
                yield f"{prefix}.{key}" if prefix else key, _PLACEHOLDER

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        store = self.internals.store
        device, asks_to_share = _request_of(fn)
        is_shared = asks_to_share or store.is_shared
        if is_shared or store.schema.stays_on_host or store.runtime.is_read_only:
            output = device or self._output or store.device
            self._move(_HOST, is_shared)
            if output != (self._output or _HOST):
                self._send_outputs_to(None if output == _HOST else output)
        else:
            self._move(device or store.device, is_shared)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _move(self, device: torch.device, is_shared: bool) -> None:
        old = self.internals.store
        if device == old.device and is_shared == old.is_shared:
            return  # and so keeps its engine, whose addresses a CUDA graph may hold
        if old.lock.held():
            raise StateError(
                "a buffer cannot be moved or shared inside frozen(), since it gets another lock"
            )

        def switch_to(new: Store) -> None:
            try:
                self._attach(new)
            except BaseException:
                self._attach(old)
                raise
            old.retire()

        try:
            with old.cursor_lock:  # which raises for calls that did not wait for a GPU
                pass
        except (InvalidValueError, NotEnoughDataError) as error:
            _log.error("The buffer moves, though %s", error)  # or its model would be half moved

        # With the lock held throughout, another thread's write is either in the copy or refused.
        with old.lock:
            if isinstance(old, ReadOnlyStore):
                new: Store = ReadOnlyStore.holding(old.schema, old.rows, old.arrays, is_shared)
            else:
                new = snapshots.copy_of(old, device, is_shared)
            new.runtime.signals[IS_INHERITED] = old.runtime.signals[IS_INHERITED]
            run_uninterrupted(lambda: switch_to(new))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._persistent:
            tensors = model_state.saved_tensors(self.internals.store)
            for key, tensor in in_place.watched(tensors, self._take_loaded_in_place).items():
                destination[prefix + key] = tensor

    def _take_loaded_in_place(self, state_dict: dict[str, torch.Tensor]) -> None:
        entries = model_state.entries_to_load(state_dict, "")
        if self._has_load_hooks():
            model_state.check_before_hooks(self.internals.store, state_dict, "")
        self._load(own_entries(self.internals.store, entries)[0])

    def _has_load_hooks(self) -> bool:
        """Whether the user has registered a load pre-hook on the buffer."""
        return bool(self._load_state_dict_pre_hooks.keys() - {_OWN_HOOK})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        for key in [key for key, value in state_dict.items() if value is _PLACEHOLDER]:
            del state_dict[key]
        # As the last pre-hook, the load sees what the user's hooks have made of the keys. Its id is
        # fixed, so that one which Ctrl-C left behind is replaced.
        hooks = self._load_state_dict_pre_hooks
        try:
            hooks.pop(_OWN_HOOK, None)
            if self._persistent and self._has_load_hooks():
                model_state.check_before_hooks(self.internals.store, state_dict, prefix)
            hooks[_OWN_HOOK] = self._take_own_keys
            super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
        finally:
            hooks.pop(_OWN_HOOK, None)

    def _take_own_keys(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *other_lists: list[str],
    ) -> None:
        if not self._persistent:
            migrations.keep_unsaved_transforms(self, state_dict, prefix)
            return
        entries = model_state.entries_to_load(state_dict, prefix)
        model_state.refuse_averaged_cursors(entries)
        migrations.keep_unsaved_transforms(self, state_dict, prefix)
        tensors, used = own_entries(self.internals.store, entries)
        if not tensors:
            keys = model_state.saved_keys(self.internals.store.schema)
            missing_keys.extend(prefix + key for key in keys)
            return
        self._load(tensors)
        for name in [name for name in state_dict if name.startswith(prefix)]:
            if model_state.split_rank(name.removeprefix(prefix))[1] in used:
                del state_dict[name]

    def _load(self, tensors: dict[str, torch.Tensor]) -> None:
        store = self.internals.store
        store.runtime.refuse_if_read_only()
        self.internals.check_state(checked_state(store.schema, tensors))
        # A user's hook may change the rows, so then they were checked before it ran.
        if not self._has_load_hooks():
            model_state.refuse_changed_rows(store.schema, tensors)

        source = snapshots.Source.of(store.schema, tensors)

        def fill() -> None:
            source.copy_to(store)
            store.state["generator"][ROWS_CHECKSUM] = 0

        with store.lock:
            store.runtime.cancel_claims()  # the last wait, which Ctrl-C must still be able to end
            run_uninterrupted(lambda: durability.load(store, source.cursors, fill, source.sizes))

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state = {name: value for name, value in state.items() if name not in self._REBUILT}
        return state | {"internals": self.internals.store}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        migrations.upgrade_pickle(vars(self), self._schema)
        self._attach(vars(self).pop("internals"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        store = self.internals.store
        copied = snapshots.copy_of(store, store.device, store.is_shared)
        with copied.lock:
            copied.restart_episodes()  # the copy's next rows may come from any env
        memo[id(store)] = copied
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other


def _request_of(fn: Callable[[torch.Tensor], torch.Tensor]) -> tuple[torch.device | None, bool]:
    """The device that `fn` moves tensors to, if any, and whether it shares them.

    A parent module passes only `fn`, so probes have to show what it asks for.
    """
    from_host = fn(torch.zeros(1, dtype=torch.uint8, device=_HOST))
    if not from_host.is_cpu:
        return from_host.device, False
    if from_host.is_shared():  # type: ignore[no-untyped-call]
        return None, True
    try:
        from_elsewhere = fn(torch.zeros(1, dtype=torch.uint8, device="meta"))
    except NotImplementedError:  # it tried to copy values to the host, and there are none
        return _HOST, False
    return None if from_elsewhere.is_meta else _HOST, False
