"""Moving a buffer's storage to another device or into shared memory, and copying it."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from alfbuf.errors import InvalidValueError, NotEnoughDataError, StateError
from alfbuf.store import snapshots
from alfbuf.store.read_only import ReadOnlyStore
from alfbuf.store.runtime import IS_INHERITED
from alfbuf.store.store import Store
from alfbuf.system.signals import run_uninterrupted

_log = logging.getLogger(__name__)

HOST = torch.device("cpu")


class MoveRequest(NamedTuple):
    """What a call such as ``model.to(device)`` or ``model.share_memory()`` asks of a buffer.

    Attributes:
        device: the device to move to, or None if the call names none, as ``half()`` does.
        shares: whether it asks for shared memory.
    """

    device: torch.device | None
    shares: bool


def request_of(convert: Callable[[torch.Tensor], torch.Tensor]) -> MoveRequest:
    """Finds out what the function that `Module._apply` got does, by trying it on small tensors.

    A parent module passes its children only that function, and not the arguments of `to`.
    """
    from_host = convert(torch.zeros(1, dtype=torch.uint8, device=HOST))
    if not from_host.is_cpu:
        return MoveRequest(from_host.device, shares=False)
    if from_host.is_shared():  # type: ignore[no-untyped-call]
        return MoveRequest(None, shares=True)
    # Both `cpu()` and `half()` leave a tensor on the host. One elsewhere tells them apart.
    try:
        from_elsewhere = convert(torch.zeros(1, dtype=torch.uint8, device="meta"))
    except NotImplementedError:  # It tried to copy the values to the host, and there are none.
        return MoveRequest(HOST, shares=False)
    return MoveRequest(None if from_elsewhere.is_meta else HOST, shares=False)


def move_store(
    old: Store, device: torch.device, is_shared: bool, attach: Callable[[Store], None]
) -> None:
    """Copies a store to `device` or to shared memory, and has its buffer `attach` the copy.

    Every later use of `old` raises. If the move fails, the buffer goes on with `old`.
    """
    if device == old.device and is_shared == old.is_shared:
        return  # The buffer so keeps its engine, whose addresses a CUDA graph may hold.
    if old.lock.held():
        raise StateError(
            "a buffer cannot be moved or shared inside frozen(), since it gets another lock"
        )

    def switch_to(new: Store) -> None:
        try:
            attach(new)
        except BaseException:
            attach(old)
            raise
        old.invalidate()

    _log_deferred_errors(old)
    # With the lock held throughout, another thread's write is either in the copy or refused.
    with old.lock:
        if isinstance(old, ReadOnlyStore):
            new: Store = ReadOnlyStore.from_state(old.schema, old.rows, old.arrays, is_shared)
        else:
            new = snapshots.copy_of(old, device, is_shared)
        new.runtime.signals[IS_INHERITED] = old.runtime.signals[IS_INHERITED]
        run_uninterrupted(lambda: switch_to(new))


def independent_copy(store: Store) -> Store:
    """Copies a store for `deepcopy`, to the same kind of memory."""
    copied = snapshots.copy_of(store, store.device, store.is_shared)
    with copied.lock:
        copied.restart_episodes()  # The copy's next rows may come from any env.
    return copied


def _log_deferred_errors(store: Store) -> None:
    """Logs the errors of earlier calls that did not wait for a GPU. Taking the lock raises them.

    To raise them here would leave the buffer's model half moved.
    """
    try:
        with store.cursor_lock:
            pass
    except (InvalidValueError, NotEnoughDataError) as error:
        _log.error("The buffer moves, though %s", error)
