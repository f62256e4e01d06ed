"""A replay buffer for Stable-Baselines3's off-policy algorithms."""

import dataclasses
from typing import Any

import numpy as np
import torch

from alfbuf.data.extras import needs_extra
from alfbuf.errors import InvalidValueError, NotEnoughDataError, UnsupportedError
from alfbuf.replay import NStep, Rows, Transform
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.replay.transforms.transform import Read
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count
from alfbuf.store.tensors import to_device
from alfbuf.system.memory import Array

with needs_extra("sb3"):
    from stable_baselines3.common import buffers
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

__all__ = ["SB3ReplayBuffer"]


class SB3ReplayBuffer(buffers.ReplayBuffer):
    """For ``replay_buffer_class=``, with plain or Dict observations.

    The arguments are those of SB3's own buffers. Pass `handle_timeout_termination`, `n_steps` and
    `gamma` in ``replay_buffer_kwargs``. With `n_steps` above 1, `gamma` must be the model's.

    Attributes:
        buffer: the `alfbuf.ReplayBuffer` that holds the steps, in the layout "transitions".
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise UnsupportedError(
                "SB3ReplayBuffer does not take optimize_memory_usage=True, with which SB3's "
                "algorithms write into the arrays of SB3's own buffer"
            )
        # SB3 insists on a subclass of its ReplayBuffer, whose constructor would allocate arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = as_count("n_steps", n_steps)
        if gamma is None and n_steps > 1:
            raise InvalidValueError("n_steps needs the model's gamma in replay_buffer_kwargs too")
        shape: Any = self.obs_shape
        observation = (
            {key: TensorSpec(shape[key], observation_space[key].dtype) for key in shape}
            if isinstance(shape, dict)
            else TensorSpec(shape, observation_space.dtype)
        )
        spec = {
            "observation": observation,
            "next_observation": observation,
            "action": TensorSpec((self.action_dim,), self._maybe_cast_dtype(action_space.dtype)),
            "reward": TensorSpec(()),
            "terminated": TensorSpec((), torch.bool),
            "truncated": TensorSpec((), torch.bool),
        }
        self._rewards = _NormalizedRewards()
        self._expected: list[bytes] = []
        self.buffer = ReplayBuffer(
            *(spec, n_envs, self.buffer_size),
            episodes="transitions",
            transforms=[self._rewards, NStep(n_steps, gamma or 0)] if n_steps > 1 else [],
            # From NumPy, as SB3's draws are, so that a seed gives the same networks with either.
            seed=int(np.random.randint(2**31 - 1)),
        )

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """Adds one transition for each env."""
        envs = self.n_envs
        terminated = truncated = np.asarray(done, bool).reshape(envs)
        if np.count_nonzero(terminated):
            timeouts = [info.get("TimeLimit.truncated", False) for info in infos]
            truncated = terminated & np.array(timeouts, bool) & self.handle_timeout_termination
            terminated = terminated & ~truncated
        step = {
            "observation": self._shaped(obs),
            "next_observation": self._shaped(next_obs),
            "action": action.reshape(envs, self.action_dim),
            "reward": np.asarray(reward).reshape(envs),
            "terminated": terminated,
            "truncated": truncated,
        }
        if self.n_steps > 1:
            self._end_reset_episodes(step)
        self.buffer.add_batch(step)
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Transitions as SB3's own buffers give them, normalized by `env`, a ``VecNormalize``."""
        batch = self._draw(batch_size, env)
        rewards, discounts = batch["reward"].numpy()[:, None], None
        if self.n_steps > 1:
            discounts = batch["discount"].numpy()[:, None]
            dones = discounts == 0
        else:
            rewards = self._normalize_reward(rewards, env)
            dones = batch["terminated"].numpy()[:, None]
        kind = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(
            self._observations(batch["observation"], env),
            self._moved(batch["action"]),
            self._observations(batch["next_observation"], env),
            self._moved(dones.astype(np.float32)),
            self._moved(rewards),
            None if discounts is None else self._moved(discounts),
        )

    def reset(self) -> None:
        """Removes every transition."""
        super().reset()
        self.buffer.clear()

    def _shaped(self, obs: Any) -> Any:
        shape: Any = self.obs_shape
        if isinstance(shape, dict):
            return {key: self._with_axis(obs[key], shape[key]) for key in shape}
        return self._with_axis(obs, shape)

    def _with_axis(self, leaf: Any, shape: tuple[int, ...]) -> Any:
        """SB3 gives a Discrete observation an axis, and lets one env's go without the env axis."""
        return leaf.reshape(self.n_envs, *shape) if leaf.ndim <= len(shape) else leaf

    def _end_reset_episodes(self, step: dict[str, Any]) -> None:
        """`learn` resets the envs and does not tell the buffer. No return is to cross that."""
        seen, expected = self._bytes(step["observation"]), self._expected
        # A write of another size is about to be refused.
        if seen != expected and [*map(len, seen)] == [*map(len, expected)]:
            differs = [
                (np.frombuffer(new, "u1") != np.frombuffer(old, "u1")).reshape(self.n_envs, -1)
                for new, old in zip(seen, expected, strict=True)
            ]
            self.buffer.end_episodes(np.flatnonzero(np.hstack(differs).any(axis=1)))
        self._expected = self._bytes(step["next_observation"])

    def _bytes(self, obs: Any) -> list[bytes]:
        space: Any = self.observation_space
        if isinstance(obs, dict):
            return [np.asarray(obs[key], space[key].dtype).tobytes() for key in obs]
        return [np.asarray(obs, space.dtype).tobytes()]

    def _draw(self, batch_size: int, env: Any) -> Any:
        self._rewards.env = env
        try:
            return self.buffer.get_batch(batch_size)[0]
        except NotEnoughDataError:
            # Learning may start before `n_steps` are stored. Those few then give shorter returns.
            self.buffer.end_episodes()
            return self.buffer.get_batch(batch_size)[0]
        finally:
            self._rewards.env = None

    def _observations(self, stored: Any, env: Any) -> Any:
        if isinstance(stored, dict):
            if env is not None:
                stored = env.normalize_obs({key: leaf.numpy() for key, leaf in stored.items()})
            return {key: self._moved(leaf) for key, leaf in stored.items()}
        return self._moved(stored if env is None else env.normalize_obs(stored.numpy()))

    def _moved(self, values: Any) -> torch.Tensor:
        # Not `output_device`, since SB3 assigns `device` after a load.
        return to_device(values, self.device)


@dataclasses.dataclass
class _NormalizedRewards(Transform):
    """VecNormalize clips each reward, so it has to see them before they are summed."""

    env: Any = None

    keeps_flags = True

    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        def read_normalized(path: str, offsets: Array) -> torch.Tensor:
            values = read(path, offsets)
            if path != "reward" or self.env is None:
                return values
            return torch.from_numpy(self.env.normalize_reward(values.numpy()).astype(np.float32))

        return read_normalized
