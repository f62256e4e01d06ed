"""The two ways to learn: from a replay buffer, and from fresh rollouts."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import gymnasium
import torch
from torch import nn

from alfbuf import nest
from alfbuf.byte_specs import CompressedSpec
from alfbuf.collect import Rollout, RolloutSampler
from alfbuf.collect.acting import OWN_RETURN, EnvFactory, Totals, add_totals, policy_copy
from alfbuf.envs import step_spec
from alfbuf.envs.seeds import derive_seed
from alfbuf.envs.spaces import require_fixed
from alfbuf.errors import ConfigError
from alfbuf.experiments.agents import DQN, PPO, SAC
from alfbuf.experiments.agents.agent import Agent, Metrics
from alfbuf.experiments.agents.optimizers import OPTIMIZERS, load_optimizers, save_optimizers
from alfbuf.experiments.bindings import WithBindings
from alfbuf.experiments.clock import Clock
from alfbuf.experiments.config import configurable, require_positive
from alfbuf.experiments.demonstrations import Demonstrations, share_of
from alfbuf.experiments.devices import HOST, Uploader
from alfbuf.experiments.experience import Experience, Job, LocalExperience, SerialExperience
from alfbuf.experiments.policies import Scaling, Stacking
from alfbuf.experiments.returns import OwnReturn
from alfbuf.nest.structure import Nest
from alfbuf.replay import Episodes, FrameStack, Normalize, NStep, Scaler
from alfbuf.replay.pipeline import BOUNDARIES
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count
from alfbuf.store.record import is_within

_EXTRA = ("get_extra_state", "set_extra_state")
# The fields of a batch's info that come with a batch of windows.
_WINDOW_FLAGS = ("mask", "is_first", "is_last")


def _env_factory() -> EnvFactory:
    return functools.partial(OwnReturn, WithBindings("make_env"))


class Learner(nn.Module):
    """An agent and its source of experience. Its ``state_dict`` is the checkpoint.

    A subclass is built as ``learner(env)``. It has ``start(seed)``, which follows `prepare` and any
    load; ``step()``, which returns soon, with the metrics of any update that it made; and
    ``policy(greedy)`` and ``close()``.

    Attributes:
        step_spec: of the env, before any transform.
        action_space: of the env.
        updates: the calls of the agent's ``update``.
        samples: the steps that those learned from, each counted as often as it was used.
        clock: times this process, since the learner was made.
        device: where the agent is, and where its batches go.
    """

    agent: Any
    policy: Callable[..., nn.Module]

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__()
        self.step_spec = require_fixed(step_spec(env))
        self.action_space = env.action_space
        self.updates = 0
        self.samples = 0
        self.clock = Clock()
        self.device = HOST
        self._upload = Uploader(HOST)
        self._earlier = Totals()

    @property
    def totals(self) -> Totals:
        """The env steps and episodes of the whole run."""
        return self._earlier

    @property
    def seconds(self) -> dict[str, float]:
        """The time in each part, with that of actors in other processes."""
        return dict(self.clock.seconds)

    def move_to(self, device: torch.device) -> None:
        """Comes before `prepare`. The buffer and the actors stay on the host."""
        self.device, self._upload = device, Uploader(device)
        if device != HOST:  # an agent that chose a device for itself keeps it
            self.to(device)

    def host_policy(self, greedy: bool) -> nn.Module:
        """``policy(greedy)``; or a copy of it on the host, if the agent is not there."""
        policy: nn.Module = self.policy(greedy)
        if self.device == HOST:
            return policy
        return policy_copy(policy).train(policy.training)

    def prepare(self, root_dir: Path, single_process: bool) -> None:
        """Allocates what training needs, and scoring does not."""

    def release(self) -> None:
        """Frees what `start` took and the last checkpoint still needed."""

    def gauges(self) -> Metrics:
        """Metrics that describe this moment, rather than an update."""
        return {"replay_ratio": self.samples / max(self.totals.steps, 1)}

    def frozen(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps the ``state_dict`` still."""
        return contextlib.nullcontext()

    def get_extra_state(self) -> dict[str, Any]:
        state = {"updates": self.updates, "samples": self.samples, **self.totals._asdict()}
        if any(getattr(type(self.agent), name) is not getattr(Agent, name) for name in _EXTRA):
            state[OPTIMIZERS] = save_optimizers(self.agent)  # which its own extra state may lack
        return state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.updates, self.samples = state["updates"], state["samples"]
        self._earlier = Totals(*(state[name] for name in Totals._fields))
        if OPTIMIZERS in state:
            load_optimizers(self.agent, state[OPTIMIZERS])

    def _require_update(self, *arguments: str) -> None:
        try:
            inspect.signature(self.agent.update).bind(*arguments)
        except (AttributeError, TypeError):
            needs = f"{type(self).__name__} needs an agent with update({', '.join(arguments)})"
            raise ConfigError(f"{needs}; {type(self.agent).__name__} has none") from None


def _compressed(observation: Nest, codec: str) -> Nest:
    def stored(leaf: TensorSpec) -> TensorSpec:
        return CompressedSpec(leaf, codec) if leaf.ndim >= 2 else leaf

    return nest.map_structure(stored, observation)


def _window_of(batch_length: int | None, burn_in: int, boundary: str) -> dict[str, Any]:
    """The arguments with which ``get_batch`` draws windows, or none for single steps."""
    if batch_length is None:
        if burn_in or boundary != "cross":
            raise ConfigError("OffPolicy.burn_in and boundary need OffPolicy.batch_length")
        return {}
    require_positive("OffPolicy", batch_length=batch_length)
    as_count("OffPolicy.burn_in", burn_in, minimum=0)
    if boundary not in BOUNDARIES:
        raise ConfigError(f"OffPolicy.boundary must be one of {BOUNDARIES}, got {boundary!r}")
    return {"batch_length": batch_length, "burn_in": burn_in, "boundary": boundary}


@configurable
class OffPolicy(Learner):
    """Actors fill a replay buffer while the agent learns from it.

    Args:
        agent: makes the agent.
        experience: makes the buffer and the actors, and so decides where they live.
        num_envs: over all actors.
        capacity: the buffer's rows, over all envs.
        selector: this, `transforms` and `limiter` are the buffer's. The policies get the
            observations that its `Normalize` and `FrameStack` transforms give the agent.
        publish_every: the updates from one version of the actors' weights to the next.
        demonstrations: the path of a saved buffer or a converted dataset. It is read through the
            same transforms, and `demonstration_share` of each batch comes from it.
        codec: stores the observation's images compressed, as `CompressedSpec` does.
        max_bytes: the buffer's room for those.
        batch_length: makes each sample a window of so many rows, as in `ReplayBuffer.get_batch`,
            whose `burn_in` and `boundary` these are. The batch then also has the ``mask``,
            ``is_first`` and ``is_last`` of its info, and `transforms` need not end with `NStep`.
    """

    experience: Experience

    def __init__(
        self,
        env: Any,
        agent: Callable[[Nest, Nest], Any] = DQN,
        experience: Callable[[Job], Experience] = LocalExperience,
        num_envs: int = 8,
        capacity: int = 100_000,
        selector: Any = None,
        transforms: Sequence[Any] = (),
        limiter: Any = None,
        batch_size: int = 256,
        publish_every: int = 10,
        demonstrations: str | None = None,
        demonstration_share: float = 0.5,
        codec: str | None = None,
        max_bytes: int | None = None,
        batch_length: int | None = None,
        burn_in: int = 0,
        boundary: str = "cross",
    ) -> None:
        super().__init__(env)
        require_positive("OffPolicy", num_envs=num_envs, capacity=capacity)
        require_positive("OffPolicy", batch_size=batch_size, publish_every=publish_every)
        self._window = _window_of(batch_length, burn_in, boundary)
        if not (self._window or (transforms and isinstance(transforms[-1], NStep))):
            raise ConfigError(
                "OffPolicy.transforms must end with @NStep(), which makes transitions"
            )
        if self._window and demonstrations is not None:
            raise ConfigError("OffPolicy.demonstrations cannot be combined with batch_length")
        self._rows_a_batch = batch_size * (batch_length or 1)
        self._batch_size = batch_size
        self._publish_every = publish_every
        self._is_prioritized = bool(selector and selector.takes_priorities)
        self._stacks = [each for each in transforms if isinstance(each, FrameStack)]
        rows_back = burn_in + max((each.size - 1 for each in self._stacks), default=0)
        rows_ahead = sum(each.n for each in transforms if isinstance(each, NStep))
        needed = num_envs * (rows_back + (batch_length or 1) + rows_ahead)
        if capacity < needed:
            raise ConfigError(
                f"OffPolicy.capacity is {capacity}; a sample of each env needs {needed}"
            )
        seen = spec = self.step_spec
        self.scaler: Scaler | None = None
        if normalizers := [each for each in transforms if isinstance(each, Normalize)]:
            if not all(is_within(path, "observation") for path in normalizers[0].fields):
                raise ConfigError("OffPolicy can only normalise fields of the observation")
            empty = ReplayBuffer(spec, 1, 1, episodes="same_step", transforms=normalizers)
            self.scaler = Scaler(empty)
            seen = empty.output_spec
        self._demonstrations = None if demonstrations is None else Demonstrations(demonstrations)
        self._shown_size = (
            0 if demonstrations is None else share_of(batch_size, demonstration_share)
        )
        for stack in self._stacks:
            seen = stack.output_spec(seen, Episodes("same_step"))
        self.agent = agent(seen["observation"], spec["action"])
        self._require_update("batch", "weights")
        if self._window and getattr(type(self.agent), "update", None) in (DQN.update, SAC.update):
            raise ConfigError(
                f"{type(self.agent).__name__} learns from single steps, so "
                "OffPolicy.batch_length needs an agent of your own"
            )
        if codec is not None:
            spec = spec | {"observation": _compressed(spec["observation"], codec)}
        spec = spec | {"version": TensorSpec((), torch.int64)}
        extras_spec = dict(getattr(self.agent, "extras_spec", {}))
        if taken := sorted(extras_spec.keys() & {*spec, *_WINDOW_FLAGS}):
            raise ConfigError(f"a batch has {taken}, so the agent's extras_spec cannot")
        self._buffer_arguments = {
            "max_bytes": max_bytes,
            "data_spec": spec | extras_spec,
            "num_environments": num_envs,
            "max_length": -(-capacity // num_envs),
            "episodes": "same_step",
            "selector": selector,
            "transforms": transforms,
            "limiter": limiter,
        }
        self._make_experience = experience

    def move_to(self, device: torch.device) -> None:
        """The scaler stays on the host too, where the policies and the demonstrations use it."""
        scaler, self.scaler = self.scaler, None
        super().move_to(device)
        self.scaler = scaler

    def prepare(self, root_dir: Path, single_process: bool) -> None:
        env_fn = _env_factory()
        policy = self.policy(greedy=False)
        if self._demonstrations:
            self._demonstrations.open(self._buffer_arguments)
        job = Job(env_fn, policy, self._buffer_arguments, root_dir, self.clock, self._window)
        self.experience = SerialExperience(job) if single_process else self._make_experience(job)

    @property
    def totals(self) -> Totals:
        return add_totals(self._earlier, self.experience.totals)

    @property
    def seconds(self) -> dict[str, float]:
        seconds = super().seconds
        seconds["envs"] += getattr(self.experience, "env_seconds", 0.0)
        return seconds

    def policy(self, greedy: bool) -> nn.Module:
        policy: nn.Module = self.agent.policy(greedy)
        for stack in reversed(self._stacks):
            policy = Stacking(policy, stack.field, stack.size)
        return policy if self.scaler is None else Scaling(policy, self.scaler)

    def start(self, seed: int) -> None:
        version = -(-self.updates // self._publish_every)
        if self._demonstrations:
            self._demonstrations.seed(derive_seed(seed, self.totals.steps, 2))
        self.experience.start(derive_seed(seed, self.totals.steps), version)

    def step(self) -> Metrics:
        own = self._batch_size - self._shown_size
        with self.clock.timing("buffer"):
            if (drawn := self.experience.get_batch(own)) is None:
                return {}
            batch, info = drawn
            weights = info.importance_weights
            if self._window:
                batch = batch | {name: getattr(info, name) for name in _WINDOW_FLAGS}
            if self._demonstrations:
                self._refresh_scaler()
                batch = self._demonstrations.after(batch, self._shown_size, self.scaler)
                # With the mean weight, demonstrations have their share of the loss, and no more.
                weights = torch.cat([weights, weights.mean().expand(self._shown_size)])
            batch, weights = self._upload((batch, weights))
        metrics, priorities = self.agent.update(batch, weights)
        if self._is_prioritized:
            with self.clock.timing("buffer"):
                self.experience.update_priority(info, priorities[:own])
        self.updates += 1
        self.samples += self._rows_a_batch
        if self.updates % self._publish_every == 0:
            self._refresh_scaler()
            self.experience.publish()
        return dict(metrics)

    def _refresh_scaler(self) -> None:
        if self.scaler is not None:
            self.scaler.refresh(cast(Any, self.experience).buffer)

    def gauges(self) -> Metrics:
        return {**super().gauges(), "buffer_fill": self.experience.fill}

    def frozen(self) -> contextlib.AbstractContextManager[Any]:
        return self.experience.frozen()

    def close(self) -> None:
        self.experience.close()

    def release(self) -> None:
        if release := getattr(self.experience, "release", None):
            release()


@configurable
class OnPolicy(Learner):
    """A `RolloutSampler` collects, then the agent learns from that rollout, in turn.

    The result depends on the seed alone, with or without ``train.single_process``.

    Args:
        agent: makes the agent.
        horizon: this, `num_workers`, `num_groups` and `context` are the sampler's.
    """

    def __init__(
        self,
        env: Any,
        agent: Callable[[Nest, Nest], Any] = PPO,
        num_envs: int = 16,
        horizon: int = 128,
        num_workers: int = 1,
        num_groups: int = 1,
        context: str | None = None,
    ) -> None:
        super().__init__(env)
        require_positive("OnPolicy", num_envs=num_envs, horizon=horizon)
        self.agent = agent(self.step_spec["observation"], self.step_spec["action"])
        self._require_update("rollout")
        self._env_fns = [_env_factory()] * num_envs
        self._horizon = horizon
        self._options: Any = {
            "num_workers": num_workers,
            "num_groups": num_groups,
            "context": context,
            "info_spec": {OWN_RETURN: TensorSpec((), torch.float64)},
        }
        self._sampler: Any = None

    def prepare(self, root_dir: Path, single_process: bool) -> None:
        if single_process:
            self._options["num_workers"] = 0

    def policy(self, greedy: bool) -> nn.Module:
        policy: nn.Module = self.agent.policy(greedy)
        return policy

    def start(self, seed: int) -> None:
        parts = self._env_fns, self.host_policy(greedy=False), self._horizon
        seed = derive_seed(seed, self.totals.steps)
        self._sampler = RolloutSampler(*parts, seed=seed, **self._options)

    def step(self) -> Metrics:
        with self.clock.timing("envs"):
            rollout = self._sampler.collect()
        steps = len(self._env_fns) * self._horizon
        returns = rollout.steps["info"][OWN_RETURN]
        more = Totals(steps, len(rollout.episodes), float(returns.sum()))
        metrics = self.agent.update(self._uploaded(rollout))
        if self.device != HOST:  # the sampler then has a copy of the policy
            self._sampler.policy.load_state_dict(self.policy(greedy=False).state_dict())
        self._earlier = add_totals(self._earlier, more)
        self.updates += 1
        self.samples += steps * getattr(self.agent, "epochs", 1)
        return dict(metrics)

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()

    def _uploaded(self, rollout: Rollout) -> Rollout:
        if self.device == HOST:
            return rollout
        moved = copy.copy(rollout)
        for name in ("steps", "bootstrap_observation", "final_observation"):
            setattr(moved, name, self._upload(getattr(rollout, name)))
        return moved
