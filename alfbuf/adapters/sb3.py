"""A replay buffer for Stable-Baselines3's off-policy algorithms."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import numpy as np
import torch

from alfbuf import nest
from alfbuf.caching import cached_property
from alfbuf.engine.plan import Computed, Node
from alfbuf.engine.reading import Reading
from alfbuf.errors import InvalidValueError, NotEnoughDataError, ShapeError, UnsupportedError
from alfbuf.extras import needs_extra
from alfbuf.nest.structure import Nest
from alfbuf.replay import NStep
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.replay.transforms.transform import PlannedTransform, Source, Stage
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.store.inputs import as_count
from alfbuf.store.tensors import to_device
from alfbuf.system.memory import Array

with needs_extra("sb3"):
    from stable_baselines3.common import buffers
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

__all__ = ["SB3ReplayBuffer"]

_BOOL = CARRIERS[torch.bool]


class SB3ReplayBuffer(buffers.ReplayBuffer):
    """For ``replay_buffer_class=``, with plain or Dict observations.

    The arguments are those of SB3's own buffers. A buffer that a model makes takes that model's
    `n_steps` and `gamma`. They can be given in ``replay_buffer_kwargs`` too, as can
    `handle_timeout_termination`, and values that contradict the model's are refused.

    Attributes:
        buffer: the `alfbuf.ReplayBuffer` that holds the steps, in the layout "transitions".
    """

    _shares: Array | None = None  # [slots, envs]: dones that a flag cannot hold, once one has come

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
        if (model := _model_being_set_up()) is not None:
            n_steps, gamma = _return_settings_of(model, n_steps, gamma)
        self.n_steps = as_count("n_steps", n_steps)
        if gamma is None and n_steps > 1:
            raise InvalidValueError("n_steps above 1 needs gamma=, which must be the model's")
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
        steps = min(self.n_steps, self.buffer_size)
        self.buffer = ReplayBuffer(
            spec,
            n_envs,
            self.buffer_size,
            episodes="transitions",
            transforms=[self._rewards, NStep(steps, gamma or 0)] if n_steps > 1 else [],
            # From NumPy, as SB3's draws are, so that a seed gives the same networks with either.
            seed=int(np.random.randint(2**31 - 1)),
        )

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Adds one transition for each env. Values are broadcast and cast, as SB3's are."""
        rows = self._rows
        terminated, truncated, shares = self._endings(done, infos)
        step = {
            "observation": self._observation(obs, "obs"),
            "next_observation": self._observation(next_obs, "next_obs"),
            "action": rows["action"].fit(action, "action"),
            "reward": rows["reward"].fit(reward, "reward"),
            "terminated": terminated,
            "truncated": truncated,
        }
        if self.n_steps > 1:
            self._end_reset_episodes(step)
        self.buffer.add_batch(step)
        if shares is not None and self._shares is None:
            self._shares = np.zeros((self.buffer_size, self.n_envs), np.float32)
        if self._shares is not None:
            slot = int(self.buffer.get_current_position()[0] - 1) % self.buffer_size
            self._shares[slot] = 0 if shares is None else shares
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos = 0
            self.full = True

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Transitions as SB3's own buffers give them, normalized by `env`, a ``VecNormalize``."""
        batch, info = self._draw(batch_size, env)
        rewards = batch["reward"].numpy()[:, None]
        discounts = None
        if self.n_steps > 1:
            discounts = batch["discount"].numpy()[:, None]
            dones = discounts == 0
        else:
            rewards = self._normalize_reward(rewards, env)
            dones = batch["terminated"].numpy()[:, None]
            if self._shares is not None:
                slots = info.positions.numpy() % self.buffer_size
                dones = dones + self._shares[slots, info.env_ids.numpy(), None]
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

    @cached_property
    def _rows(self) -> Nest:
        row = functools.partial(FieldConverter, self.n_envs)
        return nest.map_structure_with_path(row, self.buffer.data_spec)

    @cached_property
    def _no_flags(self) -> Array:
        return np.zeros(self.n_envs, bool)

    def _observation(self, obs: Any, name: str) -> Any:
        rows = self._rows["observation"]
        if isinstance(rows, dict):
            return {key: row.fit(obs[key], name) for key, row in rows.items()}
        return rows.fit(obs, name)

    def _endings(self, done: Any, infos: Any) -> tuple[Array, Array, Array | None]:
        """`terminated`, `truncated`, and the values of ``dones`` that are neither 0 nor 1."""
        is_flags = type(done) is np.ndarray and done.dtype is _BOOL
        given = self._rows["terminated" if is_flags else "reward"].fit(done, "done")
        limits = [False]
        # A time limit without `done` shows only in n-step returns, which it ends.
        if self.handle_timeout_termination and (self.n_steps > 1 or np.count_nonzero(given)):
            limits = [info.get("TimeLimit.truncated", False) for info in infos]
        if is_flags and not any(limits):
            return given, self._no_flags, None
        if is_flags and (timeouts := np.array(limits)).dtype is _BOOL:
            timeouts = self._rows["truncated"].fit(timeouts, "infos")
            return given > timeouts, timeouts, None
        timeouts = self._rows["reward"].fit(limits, "infos")
        dones = given * (1 - timeouts)
        terminated = dones == 1
        truncated = np.logical_or(given, timeouts) & ~terminated
        shares = np.where(terminated, 0, dones)
        if not shares.any():
            return terminated, truncated, None
        if self.n_steps > 1:
            raise InvalidValueError(f"with n_steps, done must be 0 or 1, got {dones}")
        return terminated, truncated, shares

    def _end_reset_episodes(self, step: dict[str, Any]) -> None:
        """`learn` resets the envs and does not tell the buffer. No return is to cross that."""
        seen = _bytes(step["observation"])
        expected = self._expected
        if expected and seen != expected:
            differs = [
                (np.frombuffer(new, "u1") != np.frombuffer(old, "u1")).reshape(self.n_envs, -1)
                for new, old in zip(seen, expected, strict=True)
            ]
            self.buffer.end_episodes(np.flatnonzero(np.hstack(differs).any(axis=1)))
        self._expected = _bytes(step["next_observation"])

    def _draw(self, batch_size: int, env: Any) -> Any:
        self._rewards.env = env
        try:
            return self.buffer.get_batch(batch_size)
        except NotEnoughDataError:
            # Learning may start before `n_steps` are stored. Those few then give shorter returns.
            self.buffer.end_episodes()
            return self.buffer.get_batch(batch_size)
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


def _model_being_set_up() -> OffPolicyAlgorithm | None:
    """The model whose ``_setup_model`` is making the buffer, if one is.

    SB3 gives a buffer class neither the model nor its `n_steps` and `gamma`. The call stack is the
    only place to find them.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname == "OffPolicyAlgorithm._setup_model":
            model: OffPolicyAlgorithm = frame.f_locals["self"]
            return model
        frame = frame.f_back
    return None


def _return_settings_of(
    model: OffPolicyAlgorithm, n_steps: int, gamma: float | None
) -> tuple[int, float]:
    """The `n_steps` and `gamma` to use, given the model and the buffer's own arguments."""
    if n_steps == 1 and "n_steps" not in model.replay_buffer_kwargs:
        n_steps = model.n_steps
    if model.n_steps not in (1, n_steps):
        raise InvalidValueError(
            f"n_steps is {model.n_steps} for the model and {n_steps} in replay_buffer_kwargs: "
            "pass only one of them"
        )
    if n_steps != 1 and gamma not in (None, model.gamma):
        raise InvalidValueError(
            f"gamma is {model.gamma} for the model and {gamma} in replay_buffer_kwargs: "
            "pass it only to the model"
        )
    return n_steps, model.gamma


class FieldConverter:
    """One field of one step of every env."""

    def __init__(self, envs: int, path: str, spec: TensorSpec) -> None:
        self.shape = (envs, *spec.shape)
        self.dtype = CARRIERS[spec.dtype]
        self.size = envs * spec.numel
        # An observation is reshaped only if it lacks axes, so that a transposed image is refused.
        is_observation = path.partition(".")[0] == "observation" and spec.shape != (1,)
        self.most_axes = spec.ndim if is_observation else math.inf

    def fit(self, value: Any, name: str) -> Array:
        """What SB3 would store, which is what NumPy's assignment makes of `value`."""
        array: Array = value if type(value) is np.ndarray else _as_array(value)
        if array.dtype is not self.dtype:
            array = array.astype(self.dtype)
        if array.shape == self.shape:
            return array
        if array.size == self.size and array.ndim <= self.most_axes:
            return array.reshape(self.shape)
        row = np.empty(self.shape, self.dtype)
        try:
            row[...] = array
        except ValueError:
            raise ShapeError(f"{name}: expected shape {self.shape}, got {array.shape}") from None
        return row


def _as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _bytes(obs: Any) -> list[bytes]:
    return [leaf.tobytes() for leaf in (obs.values() if isinstance(obs, dict) else [obs])]


@dataclasses.dataclass
class _NormalizedRewards(PlannedTransform):
    """VecNormalize clips each reward, so it has to see them before they are summed."""

    env: Any = None

    keeps_flags = True

    def lower(self, source: Source, stage: Stage) -> Source:
        rewards = Computed(functools.partial(self._normalized, source("reward")))
        return lambda path: rewards if path == "reward" else source(path)

    def _normalized(self, stored: Node, reading: Reading, offsets: Array) -> torch.Tensor:
        values = reading.value(stored, offsets)
        if self.env is None:
            return values
        return torch.from_numpy(self.env.normalize_reward(values.numpy()).astype(np.float32))
