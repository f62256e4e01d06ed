"""What makes a store behave as a part of a model: its tensors, its state_dict, moves and copies."""

import copy
import re
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from alfbuf.buffers.eager import eager
from alfbuf.formats import durability
from alfbuf.formats.state_dict import checked_state, own_entries, saved_entries, saved_tensors
from alfbuf.store import snapshots
from alfbuf.store.schema import CURSORS_KEY, STATE
from alfbuf.store.store import Store, require_host
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array


@eager
class StoreModule(torch.nn.Module):
    """A module whose registered buffers are views of a store.

    What other packages use of it is named ``core_...``, to keep clear of a subclass's own names.
    """

    # The attributes that `_attach` makes, which no copy or pickle holds.
    _REBUILT: ClassVar[tuple[str, ...]] = ()

    core_store: Store
    _persistent: bool

    def check_core_state(self, state: dict[str, Array]) -> None:
        """Raises a `FormatError` if the state that is about to be loaded makes no sense."""

    def _attach(self, store: Store) -> None:
        """Makes `store` the storage. Subclasses rebuild here what they keep of it."""
        self.core_store = store
        self._register(store)

    def _register(self, store: Store) -> None:
        # Not persistent, since torch would save and load them one by one, without the lock.
        for key, tensor in store.registered_tensors().items():
            self.register_buffer(key, tensor, persistent=False)
        # torch's get_model_state_dict looks up each key of a state_dict as an attribute.
        for key in saved_entries(store.schema).keys() - set(store.schema.data_keys):
            self.register_buffer(key, None, persistent=False)

    def _other_buffers(self) -> dict[str, torch.Tensor | None]:
        own = {*saved_entries(self.core_store.schema), STATE + "seal"}
        return {key: tensor for key, tensor in self._buffers.items() if key not in own}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # A parent passes only `fn`, so a probe has to show what it asks for.
        store = self.core_store
        device = fn(torch.zeros(1, dtype=torch.uint8, device=store.device)).device
        probe: Any = fn(torch.zeros(1, dtype=torch.uint8, device="cpu"))
        shared = bool(store.home) or (probe.is_cpu and probe.is_shared())
        if shared:
            require_host(device)
        if (device, shared) != (store.device, bool(store.home)):
            store = snapshots.copy_of(store, device, shared)
        self._buffers = self._other_buffers()
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            # A store that stays keeps its engine, whose addresses a CUDA graph may hold.
            (self._register if store is self.core_store else self._attach)(store)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._persistent:
            for key, tensor in saved_tensors(self.core_store).items():
                destination[prefix + key] = tensor

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        # As the last pre-hook, the load sees what the user's hooks have made of the keys.
        with self.register_load_state_dict_pre_hook(StoreModule._take_own_keys):  # type: ignore[no-untyped-call]
            super()._load_from_state_dict(*arguments, **options)

    def _take_own_keys(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *other_lists: list[str],
    ) -> None:
        if self._persistent:
            store = self.core_store
            entries = {
                k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)
            }
            tensors, used = own_entries(store, entries)
            if not tensors:
                missing_keys.extend(prefix + key for key in saved_entries(store.schema))
                return
            self.check_core_state(checked_state(store.schema, tensors))
            cursors = as_array(tensors[CURSORS_KEY])
            durability.load(store, cursors, lambda: snapshots.copy_arrays(store, tensors))
            for key in used:
                del state_dict[prefix + key]
        self._keep_unsaved_transforms(state_dict, prefix)

    def _keep_unsaved_transforms(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Release 0.1 saved nothing of transforms that are modules."""
        for name, child in self.named_children():
            start = f"{prefix}{name}."
            is_saved = any(key.startswith(start) for key in state_dict)
            if is_saved or not re.fullmatch(r"transform\d+", name):
                continue
            if current := child.state_dict(prefix=start):
                warnings.warn(
                    f"the state_dict lacks {[*current]}, which stay as they are", stacklevel=2
                )
                state_dict.update(current)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        kept = {name: value for name, value in state.items() if name not in self._REBUILT}
        return kept | {"_buffers": self._other_buffers()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._attach(self.core_store)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        store = self.core_store
        memo[id(store)] = snapshots.copy_of(store, store.device, bool(store.home))
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other


def exclude_from_ddp(model: torch.nn.Module) -> torch.nn.Module:
    """Makes ``DistributedDataParallel(model)`` leave each rank's buffers their own data.

    Call it on the very module that you wrap, before you wrap it. Returns `model`.
    """
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, StoreModule):
            own = [*module.core_store.schema.data_keys, STATE + "seal"]
            ignored.update(f"{prefix}.{key}" if prefix else key for key in own)
    model._ddp_params_and_buffers_to_ignore = sorted(ignored)  # type: ignore[assignment]  # noqa: SLF001
    return model
