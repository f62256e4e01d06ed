"""The native engine on the host: it lays a store and its plans out as the structs of host.h."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec, block_of
from alfbuf.engine.byte_fields import with_handles
from alfbuf.engine.interface import BUSY, LOCK_WAIT_SECONDS, Engine, PreparedPlan
from alfbuf.engine.native import _host
from alfbuf.engine.native.words import (
    Words,
    column_words,
    ending_words,
    index_words,
    kind_of,
    level_words,
    moments_words,
    program_words,
    row_bytes,
    stretches_of,
)
from alfbuf.engine.plan import Plan, Setting, Statistics, Weighting
from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.engine.reading import read_rows
from alfbuf.engine.rewards import with_arguments
from alfbuf.errors import UnsupportedError
from alfbuf.specs import TensorSpec
from alfbuf.store import byte_ring, growth
from alfbuf.store.codecs import codec_for
from alfbuf.store.index import CURSORS
from alfbuf.store.runtime import UNWEIGHTED_CACHES, cache_words
from alfbuf.store.schema import (
    BYTE_ENDS_KEY,
    BYTE_STARTS_KEY,
    BYTES_KEY,
    JOURNAL_KEYS,
    handles_for,
    reference_key,
)
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array, private_memory
from alfbuf.video.codec import VideoCodec

# As in host.h. Every other leaf is FIXED, which is 0.
_PACKINGS = {CompressedSpec: 1, RaggedSpec: 2, TextSpec: 3}
_VIDEO = 4


def _checked(words: Array, size: int) -> Array:
    if words.nbytes != size:
        raise UnsupportedError("the C core was built from other sources: install alfbuf again")
    return words


class HostEngine(_host.Driver, Engine):
    """For a store whose rows lie on a device, it has the host's copy of the index and no rows."""

    def __init__(
        self, store: Store, weighting: Weighting | None, rate_limiter: RateLimiter | None
    ) -> None:
        Engine.__init__(self, store, weighting, rate_limiter)
        record = store.schema.stored
        endings = store.schema.endings
        observation = (
            record.part(endings.observation)
            if endings and endings.observation is not None
            else None
        )
        specs = store.record.specs
        self.videos = {leaf: VideoCodec(spec) for leaf, spec in enumerate(specs) if block_of(spec)}
        self._objects = (
            record.outline(),
            observation and observation.outline(),
            (*(weighting or ()),),
            tuple(map(codec_for, specs)),
        )
        self._constants = Words()
        self._formats = self._constants.pack_each([*map(self._format, store.record.specs)])
        store.followers.add(self)
        self.bind_store()

    def bind_store(self) -> None:
        """Gives the C the store's arrays as they are now."""
        store = self.store
        rate_limiter = self.rate_limiter
        record = store.schema.stored
        kept = Words()
        state = store.state
        runtime = store.runtime.arrays
        extras = store.initial_rows()
        pack = kept.pack
        columns = store.columns if store.on_host else [None] * len(store.columns)
        words = pack(
            *index_words(store),
            *self._byte_ring_words(kept),
            store.capacity if store.can_grow else None,
            store.schema.grows,
            *(len(record.specs), sum(map(row_bytes, record.specs)), store.is_shared),
            kept.pack_each([*map(column_words, [*columns, *map(state.get, extras)])]),
            stretches_of(columns[0]),
            self._formats,
            *(len(extras), pack(*extras.values())),
            *ending_words(store),
            *(*column_words(state.get("priorities")), *column_words(store.checksums)),
            pack(*store.allocation.salts),
            *(
                state.get("largest_priority"),
                state["generator"],
                *map(store.arrays.get, JOURNAL_KEYS),
            ),
            *map(
                runtime.get,
                ["lock", "signals", "horizon", "edits", "claims", "reserved", "tickets"],
            ),
            *(
                store.runtime.writers.own_id,
                store.runtime.writers.last,
                store.runtime.writers.left_open,
            ),
            store.is_clean,
            *(
                (
                    float(rate_limiter.ratio),
                    float(rate_limiter.tolerance),
                    rate_limiter.min_size,
                    rate_limiter.drawn,
                    rate_limiter.notes,
                )
                if rate_limiter
                else [0] * 5
            ),
            *level_words(store.max_length),
            *(cache_words(store.schema), runtime.get("views")),
            private_memory(8 * UNWEIGHTED_CACHES * cache_words(store.schema)),
            *(
                runtime.get("weights"),
                runtime.get("weighting"),
                runtime.get("drop_log"),
                np.empty((CURSORS + 1, store.envs), np.int64),
            ),
        )
        self.bind(_checked(words, _host.STORE_BYTES).tobytes(), kept, *self._objects)

    @property
    def driver(self) -> "HostEngine":
        return self

    def _format(self, spec: TensorSpec) -> tuple[Any, ...]:
        shape = spec.item_shape if isinstance(spec, RaggedSpec) else spec.shape
        packing = sum(code for each, code in _PACKINGS.items() if isinstance(spec, each))
        if block_of(spec):
            shape = handles_for(spec).shape[:1]
            packing = _VIDEO
        return (
            kind_of(spec.dtype),
            spec.dtype.itemsize,
            len(shape),
            self._constants.pack(*shape),
            packing,
        )

    def _byte_ring_words(self, kept: Words) -> tuple[Any, ...]:
        store = self.store
        schema = self.store.schema
        references = [store.arrays.get(reference_key(at)) for at in range(len(store.columns))]
        return (
            column_words(store.arrays.get(BYTES_KEY))[0],
            store.bytes.room if store.bytes else 0,
            store.bytes.piece if store.bytes else 0,
            schema.room_grows,
            len(schema.byte_leaves),
            kept.pack(*schema.byte_leaves),
            kept.pack(*references),
            store.runtime.arrays["stalls"],
            *column_words(store.arrays.get(BYTE_STARTS_KEY)),
            store.arrays.get(BYTE_ENDS_KEY),
            store.runtime.arrays["reserved_bytes"],
            stretches_of(store.arrays.get(BYTES_KEY)),
        )

    def refuse_size(self, needed: int, is_whole_write: bool) -> NoReturn:
        """The C calls this for a row or a write that the ring of bytes could never hold."""
        raise byte_ring.never_fits(self.store.schema, needed, is_whole_write)

    def make_room(self, rows: int, room: int, wraps: bool) -> None:
        """The C calls this for a write that the rings cannot take. If busy, it does nothing."""
        store = self.store

        def under_the_lock() -> None:
            if not store.runtime.cancel_claims(LOCK_WAIT_SECONDS):
                return
            if store.bytes:
                store.bytes.renew_starts()
            if wraps:
                growth.allow_wrapping(store)
            growth.make_room(store, rows, room)

        store.lock.call(under_the_lock, LOCK_WAIT_SECONDS, None)

    def prepare(self, plan: Plan) -> PreparedPlan:
        handles: dict[int, int] = {}
        if self.store.bytes:
            plan, handles = with_handles(self.store.schema, plan)
        first_argument = len(plan.outputs)
        plan, rewards = with_arguments(plan, self.store.schema)
        words = Words()
        masses = np.zeros(plan.groups)
        settings = []

        def index_of(setting: Setting | None) -> int:
            settings.extend([setting] if setting else [])
            return len(settings) - 1 if setting else -1

        prepared, filled = program_words(words, plan, self.store, index_of, masses, first_argument)
        address = _checked(prepared, _host.PROGRAM_BYTES).ctypes.data
        code = address, (*settings,), prepared, words
        return PreparedPlan(plan, filled, masses, code, handles, rewards)

    def mean_and_std(self, statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
        words = Words()
        moments = moments_words(words, self.store, statistics)
        mean, std = np.empty((2, statistics.size))
        while self.find_statistics(moments, mean, std) == BUSY:
            with self.store.lock:  # which waits for its holder, and repairs after a dead one
                pass
        return torch.from_numpy(mean), torch.from_numpy(std)

    def decoded_rows(self, leaf: int, env: int, first: int, stop: int) -> Array:
        """The C calls this under the lock, to count the numbers of a compressed leaf."""
        positions = np.arange(first, stop, dtype=np.int64)[None]
        return as_array(read_rows(self, [leaf], np.array([env], np.int64), positions)[0])

    def read_values(
        self,
        leaves: list[int],
        handles: list[Array],
        outputs: list[Array],
        env_ids: Array,
        positions: Array,
        edits: Array | None,
    ) -> bool:
        env_ids = np.ascontiguousarray(env_ids, np.int64).reshape(-1)
        positions = np.ascontiguousarray(positions, np.int64)
        handles = [*map(np.ascontiguousarray, handles)]
        places = self.places_for_packets(leaves, outputs) if self.videos else outputs
        is_intact = bool(self.copy_values(leaves, handles, places, env_ids, positions, edits))
        if is_intact and self.videos:
            self.deliver_frames(leaves, places, outputs)
        return is_intact

    def places_for_packets(self, leaves: Sequence[int], outputs: Sequence[Array]) -> list[Array]:
        """The outputs as the C fills them. It gives a video's packets, and no pixels."""
        return [
            self.videos[leaf].blank_for(output) if leaf in self.videos else output
            for leaf, output in zip(leaves, outputs, strict=True)
        ]

    def deliver_frames(
        self, leaves: Sequence[int], places: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        for leaf, values, output in zip(leaves, places, outputs, strict=True):
            if leaf in self.videos:
                self.videos[leaf].deliver(values, output)

    def gather(
        self, leaves: Sequence[int], env_ids: Array, positions: Array, outputs: Any, edits: Any
    ) -> bool:
        env_ids = np.ascontiguousarray(env_ids, np.int64)
        positions = np.ascontiguousarray(positions, np.int64)
        return bool(self.copy_rows([*leaves], env_ids, positions, outputs, edits))
