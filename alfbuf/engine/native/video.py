"""The host engine for a store with video fields, whose encoders go on from write to write."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from alfbuf.engine.interface import CONVERTED, DONE, REFUSED, WHOLE_EPISODE
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.plan import Weighting
from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.engine.writing import flags_of
from alfbuf.store.index import ENDING, OPEN, PHASE
from alfbuf.store.objects import object_array
from alfbuf.store.runtime import LOADS
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    from alfbuf.video.encoding import Encoder


_FEWEST_BLOCKS = 4


class _Place(NamedTuple):
    """Where a frame is about to be written. A block goes on only from one place to the next."""

    process: int
    loads: int
    position: int


class VideoEngine(HostEngine):
    """It decides where blocks begin without the lock. A wrong guess costs bytes, and no more."""

    def __init__(
        self, store: Store, weighting: Weighting | None, rate_limiter: RateLimiter | None
    ) -> None:
        super().__init__(store, weighting, rate_limiter)
        # Bytes are freed a block at a time, so room that cannot grow has to hold several blocks.
        room = math.inf if store.schema.room_grows else store.schema.room
        self._most_block_bytes = room / (_FEWEST_BLOCKS * len(self.videos))
        # By leaf and env: an encoder that no thread is using, and the place after its last frame.
        self._idle_encoders: dict[tuple[int, int], tuple[Encoder, _Place]] = {}

    def append(
        self, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any, extents: Any, /
    ) -> int:
        """It puts the encoded frames into `record` and `final`, so a second try has them."""
        if not mode & CONVERTED:
            return REFUSED
        for leaf in self.videos:
            if not record[leaf].dtype.hasobject:
                self._encode_leaf(leaf, record, env_ids, bool(mode & WHOLE_EPISODE), final)
        return super().append(record, env_ids, mode, final, priorities, extents)

    def take(self, count: int, outputs: Sequence[Array], /) -> int:
        leaves = range(len(outputs))
        places = self.places_for_packets(leaves, outputs)
        status = super().take(count, places)
        if status == DONE:
            self.deliver_frames(leaves, places, outputs)
        return status

    def _encode_leaf(
        self,
        leaf: int,
        record: list[Array],
        env_ids: Array,
        is_whole: bool,
        final: list[Array] | None,
    ) -> None:
        count, steps = record[leaf].shape[:2]
        begins, has_final_row = self._episodes_in(record, env_ids, is_whole)
        final_leaf = self._index_in_observation(leaf) if final else None
        frames = np.zeros((count, steps + 1), object)
        for part, env in enumerate(env_ids.tolist()):
            images = [*record[leaf][part]]
            rows = steps + bool(final and has_final_row[part])
            if final and final_leaf is not None and has_final_row[part]:
                images.append(final[final_leaf][part])
            encoded = self._encode_images(leaf, env, images, begins[part], rows)
            frames[part, : len(images)] = encoded
        if final and final_leaf is not None:
            final[final_leaf] = frames[:, steps].copy()
        record[leaf] = frames[:, :steps].copy()

    def _encode_images(
        self, leaf: int, env: int, images: list[Array], begins: Array, rows: int
    ) -> Array:
        """For the next `rows` rows of an env. `begins` says which images begin an episode."""
        store = self.store
        place = _Place(os.getpid(), int(store.runtime.signals[LOADS]), int(store.next[env]))
        # Taken out meanwhile, so that no other thread, forked child or later call can find it
        # halfway through a frame.
        encoder, expected = self._idle_encoders.pop((leaf, env), (None, None))
        encoder = encoder or self.videos[leaf].new_encoder()
        if place != expected or not store.sizes(env):
            encoder.end_block()
        frames = []
        for row, image in enumerate(images):
            if row < len(begins) and begins[row]:
                encoder.end_block()
            frames.append(encoder.encode(image).as_values())
            if sum(map(len, frames[-1])) > self._most_block_bytes:
                encoder.end_block()
        self._idle_encoders[leaf, env] = encoder, place._replace(position=place.position + rows)
        return object_array(frames, (-1,))

    def _episodes_in(
        self, record: list[Array], env_ids: Array, is_whole: bool
    ) -> tuple[Array, Array]:
        """Which steps ``[envs, time]`` begin an episode, and which envs' last steps end one."""
        begins = np.zeros(record[0].shape[:2], bool)
        endings = self.store.schema.endings
        if endings is None or not begins.size:
            return begins, np.zeros(len(env_ids), bool)
        is_flagged = flags_of(self.store, record)[1]
        phases = self.store.cursors[PHASE, env_ids]
        is_open = np.isin(phases, [OPEN, ENDING]) & (not is_whole)
        is_final = is_open & (phases == ENDING)
        for step, ends in enumerate(is_flagged.T):
            begins[:, step] = ~is_open
            is_open = ~is_final & (endings.final_rows | ~ends)
            is_final = is_open & ends
        return begins, is_flagged[:, -1] | is_whole

    def _index_in_observation(self, leaf: int) -> int | None:
        record = self.store.record
        endings = self.store.schema.endings
        assert endings and endings.observation is not None
        paths = record.part(endings.observation).paths
        return paths.index(record.paths[leaf]) if record.paths[leaf] in paths else None
