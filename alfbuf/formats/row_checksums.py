"""Works out the checksums of a folder's stored rows.

A row's checksum is a sum modulo 2**64. It has one term for each leaf's value, and a *place term*
that covers the row's position and its episode. alfbuf/store/checksums.py defines the terms.

The functions here take rows as `env_ids` and `positions`, which are int64 ``[n]``, and return
uint64 ``[n]``.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from alfbuf.engine.native import _host
from alfbuf.formats.chunks import as_bytes
from alfbuf.store import checksums
from alfbuf.store.index import EPISODE, EPISODE_MASK, NEXT, OLDEST, Runs
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


class RowEpisodes(NamedTuple):
    """The episodes that some rows belong to. Each array has the shape of the rows' positions.

    Attributes:
        tag: the row's tag, which is ``(number & EPISODE_MASK) << 1 | terminated``.
        number: the episode's number in its env.
        start: the position of the episode's first row.
    """

    tag: Array
    number: Array
    start: Array


def episodes_of(
    store: Store, cursors: Array, env_ids: Array | int, positions: Array | int
) -> RowEpisodes:
    """Looks up the episodes of some rows. The cursors may be older than the rows, or newer."""
    tags = store.index.tags[env_ids, positions % store.max_length]
    # A tag has only the low bits of its episode's number. Of all numbers that end in those bits,
    # take the one nearest to the env's newest episode.
    lowest = cursors[EPISODE, env_ids] - EPISODE_MASK // 2
    numbers = lowest + (((tags >> 1) - lowest) & EPISODE_MASK)
    return RowEpisodes(tags, numbers, store.index.start_of(np.asarray(env_ids), numbers))


def place_terms(store: Store, cursors: Array, env_ids: Array, positions: Array) -> Array:
    """Returns the rows' place terms. An erased dropped row has that term alone as its checksum."""
    if not store.schema.endings:
        return checksums.place_term(positions)
    episodes = episodes_of(store, cursors, env_ids, positions)
    return checksums.place_term(positions, episodes.tag, episodes.start)


def stored_terms(store: Store, leaves: Iterable[int], env_ids: Array, positions: Array) -> Array:
    """Returns, for each row, the sum of the terms of the values that it stores in `leaves`."""
    sums = np.zeros(len(positions), np.uint64)
    slots = positions % store.max_length
    for leaf in leaves:
        _add_leaf_terms(store, sums, leaf, store.columns[leaf][env_ids, slots])
    return sums


def write_checksums(store: Store, cursors: Array) -> None:
    """Sets the checksum of every row that `cursors` count as stored, from its present values."""
    assert store.checksums is not None
    all_leaves = range(len(store.columns))
    for env_ids, positions in Runs(cursors[OLDEST], cursors[NEXT]).in_chunks(store.row_bytes):
        sums = place_terms(store, cursors, env_ids, positions)
        sums += stored_terms(store, all_leaves, env_ids, positions)
        store.checksums[env_ids, positions % store.max_length] = sums


def checksums_after_edit(
    store: Store, leaves: Sequence[int], env_ids: Array, positions: Array, values: Sequence[Array]
) -> Array:
    """Returns the checksums that the rows will have once `values` are stored in `leaves`."""
    sums = _checksums_without(store, leaves, env_ids, positions)
    for leaf, leaf_values in zip(leaves, values, strict=True):
        _add_leaf_terms(store, sums, leaf, leaf_values)
    return sums


def _checksums_without(
    store: Store, leaves: Sequence[int], env_ids: Array, positions: Array
) -> Array:
    """Returns the rows' checksums less the terms of `leaves`.

    It reads either those leaves or all the others, whichever have fewer bytes. So an edit of a
    label does not read the images.
    """
    assert store.checksums is not None
    row_bytes = [column[:1, :1].nbytes for column in store.columns]
    others = [leaf for leaf in range(len(row_bytes)) if leaf not in leaves]
    if sum(row_bytes[leaf] for leaf in others) < sum(row_bytes[leaf] for leaf in leaves):
        sums = place_terms(store, store.cursors, env_ids, positions)
        return sums + stored_terms(store, others, env_ids, positions)
    stored: Array = store.checksums[env_ids, positions % store.max_length]
    return stored - stored_terms(store, leaves, env_ids, positions)


def _add_leaf_terms(store: Store, sums: Array, leaf: int, values: Array) -> None:
    """Adds to `sums`, in place, the term of each row of a leaf's `values`, ``[n, *shape]``."""
    _host.add_leaf_terms(sums, store.allocation.salts[leaf], as_bytes(values))
