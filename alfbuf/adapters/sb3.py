"""A replay buffer for Stable-Baselines3's off-policy algorithms."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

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
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.replay.transforms.transform import PlannedTransform, Source, Stage
from alfbuf.specs import NUMPY_DTYPES, TensorSpec
from alfbuf.store.inputs import as_count
from alfbuf.store.tensors import to_device
from alfbuf.system.memory import Array
from alfbuf.typing import TensorLike

with needs_extra("sb3"):
    from gymnasium import spaces
    from stable_baselines3.common import buffers
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
    from stable_baselines3.common.vec_env import VecNormalize

__all__ = ["SB3ReplayBuffer"]

_Observation: TypeAlias = TensorLike | Mapping[str, TensorLike]
_Infos: TypeAlias = Sequence[Mapping[str, Any]]

_BOOL = NUMPY_DTYPES[torch.bool]


class SB3ReplayBuffer(buffers.ReplayBuffer):
    """A class for SB3's ``replay_buffer_class=``, for plain or Dict observations.

    The arguments are those of SB3's own buffers. A buffer that a model makes takes that model's
    `n_steps` and `gamma`. They can be given in ``replay_buffer_kwargs`` too, as can
    `handle_timeout_termination`.

    Args:
        buffer_size: the most transitions that it holds, over all envs together.
        observation_space: the space of one env's observations.
        action_space: the space of one env's actions.
        device: where the samples go. The transitions stay on the host.
        n_envs: the number of envs, each of which gives one transition to an `add`.
        optimize_memory_usage: must be False.
        handle_timeout_termination: whether a step whose info has ``"TimeLimit.truncated"`` counts
            as truncated, so that its sample has a ``dones`` of 0.
        n_steps: the most steps whose rewards are summed in a sample.
        gamma: the discount of that sum. It is needed if `n_steps` is above 1.

    Attributes:
        buffer: the `alfbuf.ReplayBuffer` that holds the steps, in the layout "transitions".

    Raises:
        InvalidValueError: if `n_steps` or `gamma` contradicts the model's, or `gamma` is missing.
        UnsupportedError: if `optimize_memory_usage` is True.
    """

    # SB3 stores ``done`` as a float, and a flag cannot hold one such as 0.5. Once such a value has
    # come, this array [slots, envs] holds those values, and zeros elsewhere. Pickles have its name.
    _shares: Array | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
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
        model = _model_being_set_up()
        if model is not None:
            n_steps, gamma = _agreed_n_steps_and_gamma(model, n_steps, gamma)
        self.n_steps = as_count("n_steps", n_steps)
        if gamma is None and n_steps > 1:
            raise InvalidValueError("n_steps above 1 needs gamma=, which must be the model's")
        self._rewards = _NormalizedRewards()
        # The bytes of each leaf of the last `next_obs`, which the next `obs` should repeat.
        self._expected: list[bytes] = []
        summed_steps = min(self.n_steps, self.buffer_size)
        self.buffer = ReplayBuffer(
            self._data_spec(),
            n_envs,
            self.buffer_size,
            episodes="transitions",
            transforms=[self._rewards, NStep(summed_steps, gamma or 0)] if n_steps > 1 else [],
            # From NumPy, as SB3's draws are, so that a seed gives the same networks with either.
            seed=int(np.random.randint(2**31 - 1)),
        )

    def add(
        self,
        obs: _Observation,
        next_obs: _Observation,
        action: TensorLike,
        reward: TensorLike,
        done: TensorLike,
        infos: _Infos,
    ) -> None:
        """Adds one transition for each env. Values are broadcast and cast, as SB3's are.

        Args:
            obs: ``[n_envs, *shape]``, or a dict of such arrays.
            next_obs: the observations after the step, in the same form.
            action: ``[n_envs, action_dim]``.
            reward: ``[n_envs]``.
            done: ``[n_envs]``: whether each env's episode has ended, for any reason.
            infos: a dict for each env. Only ``"TimeLimit.truncated"`` is read.

        Raises:
            ShapeError: if a value cannot be broadcast to its shape.
            InvalidValueError: if `n_steps` is above 1, and `done` is neither 0 nor 1.
        """
        converters = self._converters
        terminated, truncated, fractional_dones = self._split_done(done, infos)
        step = {
            "observation": self._convert_observation(obs, "obs"),
            "next_observation": self._convert_observation(next_obs, "next_obs"),
            "action": converters["action"].convert(action, "action"),
            "reward": converters["reward"].convert(reward, "reward"),
            "terminated": terminated,
            "truncated": truncated,
        }
        if self.n_steps > 1:
            self._end_episodes_of_reset_envs(step)
        self.buffer.add_batch(step)
        if fractional_dones is not None and self._shares is None:
            self._shares = np.zeros((self.buffer_size, self.n_envs), np.float32)
        if self._shares is not None:
            slot = int(self.buffer.get_current_position()[0] - 1) % self.buffer_size
            self._shares[slot] = 0 if fractional_dones is None else fractional_dones
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos = 0
            self.full = True

    def sample(  # type: ignore[override]  # SB3 has a class for each kind of observation
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Draws transitions uniformly, and gives them as SB3's own buffers do.

        Args:
            batch_size: the number of transitions.
            env: the wrapper whose statistics normalize the observations and rewards, if any.

        Returns:
            SB3's named tuple of tensors on `device`. Its ``rewards``, ``dones`` and ``discounts``
            are ``[batch_size, 1]``, except that ``discounts`` is None if `n_steps` is 1.

        Raises:
            NotEnoughDataError: if the buffer is empty.
        """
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
        is_dict = isinstance(self.obs_shape, dict)
        samples_class = DictReplayBufferSamples if is_dict else ReplayBufferSamples
        return samples_class(
            self._output_observations(batch["observation"], env),
            self._to_device(batch["action"]),
            self._output_observations(batch["next_observation"], env),
            self._to_device(dones.astype(np.float32)),
            self._to_device(rewards),
            None if discounts is None else self._to_device(discounts),
        )

    def reset(self) -> None:
        """Removes every transition."""
        super().reset()
        self.buffer.clear()

    def _data_spec(self) -> Nest:
        # SB3 declares one type for each of these, though the shape of a Dict space is a dict.
        shape: Any = self.obs_shape
        space: Any = self.observation_space
        observation: Nest
        if isinstance(shape, dict):
            observation = {key: TensorSpec(shape[key], space[key].dtype) for key in shape}
        else:
            observation = TensorSpec(shape, space.dtype)
        action_dtype = self._maybe_cast_dtype(self.action_space.dtype)
        return {
            "observation": observation,
            "next_observation": observation,
            "action": TensorSpec((self.action_dim,), action_dtype),
            "reward": TensorSpec(()),
            "terminated": TensorSpec((), torch.bool),
            "truncated": TensorSpec((), torch.bool),
        }

    @cached_property
    def _converters(self) -> Nest:
        """A `FieldConverter` for each leaf of the buffer's spec."""
        new_converter = functools.partial(FieldConverter, self.n_envs)
        return nest.map_structure_with_path(new_converter, self.buffer.data_spec)

    @cached_property
    def _no_flags(self) -> Array:
        return np.zeros(self.n_envs, bool)

    def _convert_observation(self, obs: Nest, argument: str) -> Nest:
        converters = self._converters["observation"]
        if isinstance(converters, dict):
            return {key: each.convert(obs[key], argument) for key, each in converters.items()}
        return converters.convert(obs, argument)

    def _split_done(self, done: TensorLike, infos: _Infos) -> tuple[Array, Array, Array | None]:
        """Turns SB3's `done` into ``terminated``, ``truncated`` and the fractional dones.

        Each is ``[n_envs]``. The last has the values that are neither 0 nor 1, and zeros elsewhere.
        It is None if there are no such values.
        """
        to_bools = self._converters["terminated"].convert
        to_floats = self._converters["reward"].convert
        is_bool = type(done) is np.ndarray and done.dtype is _BOOL
        ended = to_bools(done, "done") if is_bool else to_floats(done, "done")
        time_limits = [False]
        # A time limit without `done` shows only in n-step returns, which it ends.
        if self.handle_timeout_termination and (self.n_steps > 1 or np.count_nonzero(ended)):
            time_limits = [info.get("TimeLimit.truncated", False) for info in infos]

        if is_bool:
            if not any(time_limits):
                return ended, self._no_flags, None
            timeouts = np.array(time_limits)
            if timeouts.dtype is _BOOL:
                timeouts = to_bools(timeouts, "infos")
                return ended & ~timeouts, timeouts, None

        timeouts = to_floats(time_limits, "infos")
        dones = ended * (1 - timeouts)  # as SB3 works them out
        terminated = dones == 1
        truncated = np.logical_or(ended, timeouts) & ~terminated
        fractional_dones = np.where(terminated, 0, dones)
        if not fractional_dones.any():
            return terminated, truncated, None
        if self.n_steps > 1:
            raise InvalidValueError(f"with n_steps, done must be 0 or 1, got {dones}")
        return terminated, truncated, fractional_dones

    def _end_episodes_of_reset_envs(self, step: Mapping[str, Nest]) -> None:
        """Ends the episode of each env whose observation is not its last next observation.

        SB3's ``learn`` resets the envs without telling the buffer, and no n-step return may sum
        rewards from both sides of a reset.
        """
        observed = _bytes_of_leaves(step["observation"])
        if self._expected and observed != self._expected:
            was_reset = np.zeros(self.n_envs, bool)
            for new, old in zip(observed, self._expected, strict=True):
                differs = np.frombuffer(new, np.uint8) != np.frombuffer(old, np.uint8)
                was_reset |= differs.reshape(self.n_envs, -1).any(axis=1)
            self.buffer.end_episodes(np.flatnonzero(was_reset))
        self._expected = _bytes_of_leaves(step["next_observation"])

    def _draw(self, batch_size: int, env: VecNormalize | None) -> tuple[Nest, BatchInfo]:
        """Calls `get_batch`. For n-step returns, `env` normalizes each reward before the sum."""
        self._rewards.env = env
        try:
            return self.buffer.get_batch(batch_size)
        except NotEnoughDataError:
            # Learning may start before `n_steps` are stored. Those few then give shorter returns.
            self.buffer.end_episodes()
            return self.buffer.get_batch(batch_size)
        finally:
            self._rewards.env = None

    def _output_observations(self, stored: Nest, env: VecNormalize | None) -> Nest:
        """Returns a batch's observations on `device`, normalized if there is an `env`."""
        if isinstance(stored, dict):
            observations: Nest = stored
            if env is not None:
                arrays = {key: leaf.numpy() for key, leaf in stored.items()}
                observations = env.normalize_obs(arrays)
            return {key: self._to_device(leaf) for key, leaf in observations.items()}
        if env is not None:
            stored = env.normalize_obs(stored.numpy())
        return self._to_device(stored)

    def _to_device(self, values: Array | torch.Tensor) -> torch.Tensor:
        # The buffer's `output_device` cannot do this, since SB3 assigns `device` after a load.
        return to_device(values, self.device)


def _model_being_set_up() -> OffPolicyAlgorithm | None:
    """Returns the model whose ``_setup_model`` is making the buffer, if there is one.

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


def _agreed_n_steps_and_gamma(
    model: OffPolicyAlgorithm, n_steps: int, gamma: float | None
) -> tuple[int, float]:
    """Returns the `n_steps` and `gamma` to use, given the model and the buffer's own arguments."""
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
    """Gives a value of `add` the dtype of one field, and the shape ``[envs, *spec.shape]``."""

    def __init__(self, envs: int, path: str, spec: TensorSpec) -> None:
        self.shape = (envs, *spec.shape)
        self.dtype = NUMPY_DTYPES[spec.dtype]
        self.size = envs * spec.numel
        self.is_observation = path.partition(".")[0] == "observation"

    def convert(self, value: TensorLike, argument: str) -> Array:
        """Returns what SB3 would store, which is what NumPy's assignment makes of `value`.

        `argument` names the value in an error.
        """
        array: Array = value if type(value) is np.ndarray else _as_array(value)
        if array.dtype is not self.dtype:
            array = array.astype(self.dtype)
        if array.shape == self.shape:
            return array
        if array.size == self.size and self._may_reshape(array):
            return array.reshape(self.shape)
        broadcast = np.empty(self.shape, self.dtype)
        try:
            broadcast[...] = array
        except ValueError:
            raise ShapeError(
                f"{argument}: expected shape {self.shape}, got {array.shape}"
            ) from None
        return broadcast

    def _may_reshape(self, array: Array) -> bool:
        """An observation may only gain or lose axes of size 1, so a transposed image is refused."""
        if not self.is_observation:
            return True
        return array.squeeze().shape == tuple(size for size in self.shape if size != 1)


def _as_array(value: TensorLike) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype is torch.bfloat16:  # which NumPy lacks
        value = value.float()
    return value.numpy(force=True)


def _bytes_of_leaves(observation: Array | dict[str, Array]) -> list[bytes]:
    if isinstance(observation, dict):
        return [leaf.tobytes() for leaf in observation.values()]
    return [observation.tobytes()]


@dataclasses.dataclass
class _NormalizedRewards(PlannedTransform):
    """Normalizes each reward before `NStep` sums them, since ``VecNormalize`` clips each one.

    Attributes:
        env: the wrapper that normalizes. It is set only during a draw, and None changes nothing.
    """

    env: VecNormalize | None = None

    keeps_flags = True

    def to_nodes(self, source: Source, stage: Stage) -> Source:
        rewards = Computed(functools.partial(self._normalized, source("reward")))
        return lambda path: rewards if path == "reward" else source(path)

    def _normalized(self, stored: Node, reading: Reading, offsets: Array) -> torch.Tensor:
        values = reading.value(stored, offsets)
        if self.env is None:
            return values
        return torch.from_numpy(self.env.normalize_reward(values.numpy()).astype(np.float32))
