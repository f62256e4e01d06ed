"""The arguments from which the shards and the outboxes make their buffers."""

from collections.abc import Sequence
from typing import NamedTuple

from alfbuf.nest.structure import Nest
from alfbuf.replay import Episodes, Prioritized, Transform, Uniform
from alfbuf.replay.replay_buffer import ReplayBuffer


class BufferArguments(NamedTuple):
    """The arguments of `ReplayBuffer` that do not depend on how many envs the buffer holds."""

    data_spec: Nest
    max_length: int
    max_bytes_per_env: int | None
    episodes: Episodes | None
    selector: Uniform | Prioritized
    transforms: Sequence[Transform]

    def total_max_bytes(self, num_envs: int) -> int | None:
        """Returns the `max_bytes` of a buffer with so many envs."""
        return None if self.max_bytes_per_env is None else self.max_bytes_per_env * num_envs

    def make_buffer(self, num_envs: int, seed: int) -> ReplayBuffer:
        return ReplayBuffer(
            data_spec=self.data_spec,
            num_environments=num_envs,
            max_length=self.max_length,
            max_bytes=self.total_max_bytes(num_envs),
            episodes=self.episodes,
            selector=self.selector,
            transforms=self.transforms,
            seed=seed,
        )
