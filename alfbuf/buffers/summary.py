"""The text that `repr` shows for a buffer."""

import contextlib

from alfbuf.buffers.internals import Internals
from alfbuf.formats import folder
from alfbuf.store.store import Store


def summary_of(name: str, internals: Internals) -> str:
    """Says how full a buffer is, how large, where it lies, and what its spec is."""
    store = internals.store
    # On the host it takes no lock, so that a buffer can be shown while its holder is stuck.
    with contextlib.nullcontext() if store.on_host else store.lock:
        stored = int(store.sizes().sum())
    max_length = store.schema.given_sizes.max_length
    room = f"{max_length:,}" if max_length else "any number of"
    nbytes = store.nbytes + internals.engine.own_bytes
    return (
        f"{name!r}: {stored:,} of {store.envs:,} x {room} steps, "
        f"{nbytes:,} bytes {_location_of(store)}\n"
        f"data_spec={store.record.spec}"
    )


def _location_of(store: Store) -> str:
    if folder.is_on_disk(store):
        return "on disk"
    if store.runtime.is_read_only:
        return "read-only, in place"
    if store.is_shared:
        return "shared"
    return f"on {store.device}"
