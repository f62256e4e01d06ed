"""The host engine for a store with video fields, whose encoders go on from write to write."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from alfbuf.engine.interface import CONVERTED, DONE, REFUSED, WHOLE_EPISODE
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.native.preparing import leaves_of_observation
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

# Bytes are freed a block at a time, so room that cannot grow must hold this many of each video.
_FEWEST_BLOCKS = 4


class _WritePoint(NamedTuple):
    """Where an env's next frame is to be written, and by whom.

    An encoder goes on with its block only if the next frame is written at the point that it
    expects. Otherwise there has been a fork, a load, or a write by somebody else.
    """

    pid: int
    loads: int
    position: int


class _IdleEncoder(NamedTuple):
    """An encoder that no thread is using, and the point that follows its last frame."""

    encoder: "Encoder"
    expected: _WritePoint


class VideoEngine(HostEngine):
    """Encodes the frames of each write before the C stores them, and decodes those of a queue.

    It decides where blocks begin without taking the lock. A wrong guess only costs some bytes,
    because each frame is handed to the C with every packet that it needs.
    """

    def __init__(
        self, store: Store, weighting: Weighting | None, rate_limiter: RateLimiter | None
    ) -> None:
        super().__init__(store, weighting, rate_limiter)
        room = math.inf if store.schema.room_grows else store.schema.room
        self._most_block_bytes = room / (_FEWEST_BLOCKS * len(self.videos))
        self._idle_encoders: dict[tuple[int, int], _IdleEncoder] = {}  # by leaf and env

    def append(
        self,
        record: object,
        env_ids: object,
        mode: int,
        final: object,
        priorities: object,
        extents: Array | None,
        /,
    ) -> int:
        """Encodes the images of a converted write, and then makes the write.

        The encoded frames replace the images in the lists `record` and `final`, so a second try
        of the same write does not encode them again.
        """
        if not mode & CONVERTED:
            return REFUSED
        assert isinstance(record, list)
        assert final is None or isinstance(final, list)
        for leaf in self.videos:
            is_encoded = record[leaf].dtype.hasobject
            if not is_encoded:
                assert isinstance(env_ids, np.ndarray)
                self._encode_leaf(leaf, record, env_ids, bool(mode & WHOLE_EPISODE), final)
        return super().append(record, env_ids, mode, final, priorities, extents)

    def take(self, count: int, outputs: Sequence[Array], /) -> int:
        """Takes a queue's oldest rows, and decodes their videos."""
        leaves = range(len(outputs))
        raw_outputs = self._outputs_for_packets(leaves, outputs)
        status = super().take(count, raw_outputs)
        if status == DONE:
            self._decode_packets(leaves, raw_outputs, outputs)
        return status

    def _encode_leaf(
        self,
        leaf: int,
        record: list[Array],
        env_ids: Array,
        is_whole_episode: bool,
        final: list[Array] | None,
    ) -> None:
        """Replaces one video's images, in `record` and in `final`, by arrays of encoded frames."""
        env_count, steps = record[leaf].shape[:2]
        begins_episode, ends_episode = self._episode_edges(record, env_ids, is_whole_episode)
        observation_leaves = leaves_of_observation(self.store)
        leaf_in_final = leaf - observation_leaves.start
        final_images = final[leaf_in_final] if final and leaf in observation_leaves else None

        frames = np.zeros((env_count, steps + 1), object)  # The last column is for final rows.
        for env_index, env in enumerate(env_ids.tolist()):
            images = list(record[leaf][env_index])
            rows = steps
            if final and ends_episode[env_index]:
                rows += 1
                if final_images is not None:
                    images.append(final_images[env_index])
            encoded = self._encode_images(leaf, env, images, begins_episode[env_index], rows)
            frames[env_index, : len(images)] = encoded

        if final and final_images is not None:
            final[leaf_in_final] = frames[:, steps].copy()
        record[leaf] = frames[:, :steps].copy()

    def _encode_images(
        self, leaf: int, env: int, images: list[Array], begins_episode: Array, rows: int
    ) -> Array:
        """Encodes one env's images, and returns an array of objects with a frame for each.

        Args:
            leaf: the index of the video's leaf.
            env: the env's id.
            images: those of the steps, and then that of the final observation if there is one.
            begins_episode: for each step, whether it begins an episode, and so a new block.
            rows: how many rows the write adds to the env. A final row counts even if it has no
                image.
        """
        store = self.store
        point = _WritePoint(
            pid=os.getpid(), loads=int(store.runtime.signals[LOADS]), position=int(store.next[env])
        )
        # The encoder is taken out of the dict meanwhile, so that no other thread, forked child or
        # later call can find it halfway through a frame.
        idle = self._idle_encoders.pop((leaf, env), None)
        encoder = idle.encoder if idle else self.videos[leaf].new_encoder()
        if idle is None or idle.expected != point or not store.sizes(env):
            encoder.end_block()

        frames = []
        for row, image in enumerate(images):
            if row < len(begins_episode) and begins_episode[row]:
                encoder.end_block()
            values = encoder.encode(image).as_values()
            frames.append(values)
            if sum(len(value) for value in values) > self._most_block_bytes:
                encoder.end_block()
        expected = point._replace(position=point.position + rows)
        self._idle_encoders[leaf, env] = _IdleEncoder(encoder, expected)
        return object_array(frames, (-1,))

    def _episode_edges(
        self, record: list[Array], env_ids: Array, is_whole_episode: bool
    ) -> tuple[Array, Array]:
        """Predicts where a write's episodes begin and end, from its flags and the envs' phases.

        Returns:
            Whether each step begins an episode, ``[envs, time]``, and whether each env's last step
            ends one, ``[envs]``.
        """
        begins_episode = np.zeros(record[0].shape[:2], bool)
        endings = self.store.schema.endings
        if endings is None or not begins_episode.size:
            return begins_episode, np.zeros(len(env_ids), bool)
        _, is_flagged = flags_of(self.store, record)
        phases = self.store.cursors[PHASE, env_ids]
        # For each env: whether the next row goes on with an episode, and whether it is a final row.
        is_open = np.isin(phases, [OPEN, ENDING]) & (not is_whole_episode)
        is_final_row = is_open & (phases == ENDING)
        for step, has_flag in enumerate(is_flagged.T):
            begins_episode[:, step] = ~is_open
            is_open = ~is_final_row & (endings.final_rows | ~has_flag)
            is_final_row = is_open & has_flag
        return begins_episode, is_flagged[:, -1] | is_whole_episode
