"""What makes a ring behave as a part of a model: its tensors, its state_dict, moves and copies."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch

from alfbuf.buffers import checkpoint, copies
from alfbuf.buffers.eager import eager
from alfbuf.buffers.ring import Ring
from alfbuf.buffers.storage import require_host
from alfbuf.kernels.protocol import Array

_SEAL = "state|seal"


@eager
class RingModule(torch.nn.Module):
    """A module whose registered buffers are views of a ring."""

    _ring: Ring
    _persistent: bool

    def _attach(self, ring: Ring) -> None:
        """Makes `ring` the storage. Subclasses rebuild here what they keep of it."""
        self._ring = ring
        # Not persistent, since torch would save and load them one by one, without the lock.
        for key in ring.layout.data_keys:
            self.register_buffer(key, ring.alias(key), persistent=False)
        self.register_buffer(_SEAL, ring.seal(), persistent=False)

    def _check_state(self, state: dict[str, Array]) -> None:
        """Raises a `FormatError` if the state that is about to be loaded makes no sense."""

    def _other_buffers(self) -> dict[str, torch.Tensor | None]:
        own = {*self._ring.layout.data_keys, _SEAL}
        return {key: tensor for key, tensor in self._buffers.items() if key not in own}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # A parent passes only `fn`, so a probe has to show what it asks for.
        ring = self._ring
        device = fn(torch.zeros(1, dtype=torch.uint8, device=ring.device)).device
        probe: Any = fn(torch.zeros(1, dtype=torch.uint8, device="cpu"))
        shared = bool(ring.shared) or (probe.is_cpu and probe.is_shared())
        if shared:
            require_host(device)
        if (device, shared) != (ring.device, bool(ring.shared)):
            ring = copies.copy_of(ring, device, shared)
        self._buffers = self._other_buffers()
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._attach(ring)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._persistent:
            for key, tensor in copies.snapshot(self._ring).items():
                destination[prefix + key] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if self._persistent:
            ring = self._ring
            entries = {
                key.removeprefix(prefix): value
                for key, value in state_dict.items()
                if key.startswith(prefix)
            }
            tensors, used = checkpoint.own_entries(ring, entries)
            if tensors:
                self._check_state(checkpoint.checked_state(ring.layout, tensors))
                with ring.monitor:
                    copies.restore(ring, tensors)
                    ring.restart_episodes()
            else:
                missing_keys.extend(prefix + key for key in ring.layout.saved)
            state_dict = {prefix + key: entries[key] for key in entries if key not in used}
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_buffers": self._other_buffers()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._attach(self._ring)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        ring = self._ring
        memo[id(ring)] = copies.copy_of(ring, ring.device, bool(ring.shared))
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other


def exclude_from_ddp(model: torch.nn.Module) -> torch.nn.Module:
    """Makes ``DistributedDataParallel(model)`` leave each rank's buffers their own data.

    Call it on the very module that you wrap, before you wrap it. Returns `model`.
    """
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, RingModule):
            own = module._buffers.keys() - module._other_buffers().keys()
            ignored.update(f"{prefix}.{key}" if prefix else key for key in own)
    model._ddp_params_and_buffers_to_ignore = sorted(ignored)  # type: ignore[assignment]
    return model
