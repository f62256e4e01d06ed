"""The engine for rows in host memory. It inherits most of its calls from the C."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import torch

from alfbuf.byte_specs import block_of
from alfbuf.engine.byte_fields import with_handles
from alfbuf.engine.interface import BUSY, LOCK_WAIT_SECONDS, Engine, PreparedPlan
from alfbuf.engine.native import _host
from alfbuf.engine.native.preparing import outputs_to_fill, pack_moments, pack_plan, pack_store
from alfbuf.engine.native.structs import Packer
from alfbuf.engine.plan import Plan, Statistics, Weighting
from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.engine.reading import read_rows
from alfbuf.engine.rewards import with_reward_arguments
from alfbuf.store import byte_ring, growth
from alfbuf.store.codecs import codec_for
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array
from alfbuf.video.codec import VideoCodec


class HostEngine(_host.NativeEngine, Engine):
    """Binds a store to the C, prepares plans for it, and does the rare work that it hands back.

    The device engine has a `HostEngine` too, for questions about the index. That one sees the
    host's copy of the index, and no rows.

    Attributes:
        videos: the codec of each video field, by the index of its leaf.
    """

    def __init__(
        self, store: Store, weighting: Weighting | None, rate_limiter: RateLimiter | None
    ) -> None:
        Engine.__init__(self, store, weighting, rate_limiter)
        specs = store.record.specs
        self.videos = {leaf: VideoCodec(spec) for leaf, spec in enumerate(specs) if block_of(spec)}
        self._codecs = tuple(codec_for(spec) for spec in specs)
        record = store.schema.stored
        endings = store.schema.endings
        self._structure = record.outline()
        self._observation_structure = None
        if endings and endings.observation is not None:
            self._observation_structure = record.part(endings.observation).outline()
        store.followers.add(self)
        self.bind_store()

    def bind_store(self) -> None:
        """Gives the C the store's arrays as they are now. The store calls it after it has grown."""
        packer = Packer()
        struct = pack_store(self.store, self.rate_limiter, packer)
        weighting = (self.weighting.alpha, self.weighting.eps) if self.weighting else ()
        self.bind(
            struct.tobytes(),
            packer,
            self._structure,
            self._observation_structure,
            weighting,
            self._codecs,
        )

    @property
    def native_engine(self) -> "HostEngine":
        return self

    def prepare(self, plan: Plan) -> PreparedPlan:
        schema = self.store.schema
        handles: dict[int, int] = {}
        if self.store.bytes:
            plan, handles = with_handles(schema, plan)
        first_argument = len(plan.outputs)
        plan, rewards = with_reward_arguments(plan, schema)
        filled = outputs_to_fill(plan, schema)
        masses = np.zeros(plan.groups)
        native_plan = pack_plan(plan, self.store, filled, first_argument, masses)
        return PreparedPlan(plan, filled, masses, native_plan, handles, rewards)

    def mean_and_std(self, statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
        packer = Packer()
        moments = pack_moments(self.store, statistics, packer)
        mean = np.empty(statistics.size)
        std = np.empty(statistics.size)
        while self.find_statistics(moments, mean, std) == BUSY:
            # Taking the lock waits for its holder, and repairs the store after a dead one.
            with self.store.lock:
                pass
        return torch.from_numpy(mean), torch.from_numpy(std)

    def gather(
        self,
        leaves: Sequence[int],
        env_ids: Array,
        positions: Array,
        outputs: Sequence[Array],
        edits: Array | None,
    ) -> bool:
        env_ids = np.ascontiguousarray(env_ids, np.int64)
        positions = np.ascontiguousarray(positions, np.int64)
        return bool(self.copy_rows(list(leaves), env_ids, positions, outputs, edits))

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
        handles = [np.ascontiguousarray(array) for array in handles]
        raw_outputs = self._outputs_for_packets(leaves, outputs) if self.videos else outputs
        is_intact = bool(self.copy_values(leaves, handles, raw_outputs, env_ids, positions, edits))
        if is_intact and self.videos:
            self._decode_packets(leaves, raw_outputs, outputs)
        return is_intact

    def _outputs_for_packets(self, leaves: Sequence[int], outputs: Sequence[Array]) -> list[Array]:
        """Returns the arrays for the C to fill, which can copy a video but cannot decode it.

        These are the `outputs` of the leaves, with each video's replaced by an array of objects
        for its packets.
        """
        return [
            self.videos[leaf].empty_values_for(output) if leaf in self.videos else output
            for leaf, output in zip(leaves, outputs, strict=True)
        ]

    def _decode_packets(
        self, leaves: Sequence[int], raw_outputs: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        """Fills each video's output from the packets that the C has put in `raw_outputs`."""
        for leaf, packets, output in zip(leaves, raw_outputs, outputs, strict=True):
            if leaf in self.videos:
                self.videos[leaf].deliver(packets, output)

    # The C calls the methods below, by their names.

    def refuse_size(self, needed: int, is_whole_write: bool) -> NoReturn:
        """Raises for a row, or a whole write, whose `needed` bytes the ring could never hold."""
        raise byte_ring.never_fits_error(self.store.schema, needed, is_whole_write)

    def make_room(self, rows: int, room: int, wraps: bool) -> None:
        """Prepares the rings for a write that they cannot take as they are.

        If the lock or another writer's copy is in the way, it does nothing. The write is tried
        again in either case.

        Args:
            rows: how many rows each env must be able to hold.
            room: how many bytes of byte fields each env must be able to hold.
            wraps: whether a growing ring is about to reuse slots for the first time.
        """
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

    def decoded_rows(self, leaf: int, env: int, first: int, stop: int) -> Array:
        """Returns a compressed leaf's values at an env's positions from `first` up to `stop`.

        The C needs them for the running statistics, and holds the lock.
        """
        positions = np.arange(first, stop, dtype=np.int64)[None]
        return as_array(read_rows(self, [leaf], np.array([env], np.int64), positions)[0])
