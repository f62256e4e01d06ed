"""The two ways to learn: from a replay buffer, and from fresh rollouts."""

import abc
import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import torch
from torch import nn

from alfbuf import nest
from alfbuf.byte_specs import CompressedSpec
from alfbuf.collect import Rollout, RolloutSampler
from alfbuf.collect.acting import OWN_RETURN, EnvFactory, Totals, add_totals, policy_copy
from alfbuf.envs import step_spec
from alfbuf.envs.seeds import derive_seed
from alfbuf.envs.spaces import require_fixed
from alfbuf.errors import ConfigError, InvalidValueError
from alfbuf.experiments.agents import DQN, PPO, SAC
from alfbuf.experiments.agents.agent import Agent, Metrics
from alfbuf.experiments.agents.optimizers import OPTIMIZERS_KEY, load_optimizers, save_optimizers
from alfbuf.experiments.bindings import WithBindings
from alfbuf.experiments.checkpoints import StateDict
from alfbuf.experiments.clock import Clock
from alfbuf.experiments.configurables import configurable, require_positive
from alfbuf.experiments.demonstrations import Demonstrations
from alfbuf.experiments.devices import HOST, Uploader
from alfbuf.experiments.environments import Env
from alfbuf.experiments.experience import (
    BufferArguments,
    Experience,
    Job,
    LocalExperience,
    SerialExperience,
    WindowArguments,
)
from alfbuf.experiments.policies import Scaling, Stacking
from alfbuf.experiments.returns import OwnReturn
from alfbuf.nest.structure import Nest
from alfbuf.replay import (
    Episodes,
    FrameStack,
    Normalize,
    NStep,
    SamplesPerInsert,
    Scaler,
    Selector,
    Transform,
)
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.pipeline import BOUNDARIES
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count
from alfbuf.store.record import is_within

# It is called as ``agent(observation_spec, action_spec)``.
AgentFactory: TypeAlias = Callable[[Nest, Nest], Agent]

# These go into `derive_seed`, so that one run's seed gives each user its own random numbers.
LEARNER_SEED_STREAM = 1
_DEMONSTRATIONS_SEED_STREAM = 2

# The fields of a `BatchInfo` that are added to a batch of windows.
_WINDOW_FLAGS = ("mask", "is_first", "is_last")


class Learner(nn.Module, abc.ABC):
    """An agent and its source of experience. Its ``state_dict`` is the run's checkpoint.

    `train` builds one as ``learner(env)``. It then calls `move_to` and `prepare`, loads any
    checkpoint, calls `start`, and calls `step` until the run ends. After that come `close`, the
    last checkpoint, and `release`. To score a run, only the constructor and `policy` are needed.

    Attributes:
        agent: the agent, which a subclass's constructor makes.
        step_spec: the spec of one step of the env, before any transform.
        action_space: the env's action space.
        updates: how often the agent's ``update`` has been called.
        samples: the steps that those updates learned from, each counted as often as it was used.
        clock: times this process, since the learner was made.
        device: where the agent is, and where its batches go.
    """

    agent: Agent

    def __init__(self, env: Env) -> None:
        super().__init__()
        self.step_spec = require_fixed(step_spec(env))
        self.action_space = env.action_space
        self.updates = 0
        self.samples = 0
        self.clock = Clock()
        self.device = HOST
        self._upload = Uploader(HOST)
        self._totals = Totals()  # These leave out what running actors have counted themselves.

    @abc.abstractmethod
    def policy(self, greedy: bool) -> nn.Module:
        """Returns the agent's greedy or exploring policy, in a form that takes raw observations."""

    @abc.abstractmethod
    def start(self, seed: int) -> None:
        """Starts the envs and whatever steps them."""

    @abc.abstractmethod
    def step(self) -> Metrics:
        """Makes at most one update, and returns its metrics. It never waits long."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the envs and whatever steps them. The ``state_dict`` can still be taken."""

    @property
    def totals(self) -> Totals:
        """The env steps and episodes of the whole run."""
        return self._totals

    @property
    def seconds_by_activity(self) -> dict[str, float]:
        """The time spent since the learner was made, with that of actors in other processes."""
        return dict(self.clock.seconds)

    def move_to(self, device: torch.device) -> None:
        """Puts the agent on `device`. Call it before `prepare`, so the buffer stays on the host."""
        self.device = device
        self._upload = Uploader(device)
        if device != HOST:  # By default, an agent that chose a device for itself keeps it.
            self.to(device)

    def host_policy(self, greedy: bool) -> nn.Module:
        """Returns ``policy(greedy)``, or a copy of it on the host if the agent is elsewhere."""
        policy = self.policy(greedy)
        if self.device == HOST:
            return policy
        return policy_copy(policy).train(policy.training)

    def prepare(self, root_dir: Path, single_process: bool) -> None:
        """Allocates what training needs and scoring does not, such as the buffer."""

    def release(self) -> None:
        """Frees what had to outlast `close` for the sake of the last checkpoint."""

    def status_metrics(self) -> Metrics:
        """Returns the metrics that describe the run at this moment, rather than one update."""
        return {"replay_ratio": self.samples / max(self.totals.steps, 1)}

    def frozen(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which nothing else changes the ``state_dict``."""
        return contextlib.nullcontext()

    def get_extra_state(self) -> StateDict:
        state: StateDict = {"updates": self.updates, "samples": self.samples}
        state |= self.totals._asdict()
        if _overrides_extra_state(self.agent):  # Then its own may well lack the optimizers.
            state[OPTIMIZERS_KEY] = save_optimizers(self.agent)
        return state

    def set_extra_state(self, state: StateDict) -> None:
        self.updates = state["updates"]
        self.samples = state["samples"]
        self._totals = Totals(state["steps"], state["episodes"], state["return_sum"])
        if OPTIMIZERS_KEY in state:
            load_optimizers(self.agent, state[OPTIMIZERS_KEY])

    def _require_update_method(self, *parameters: str) -> None:
        """Raises `ConfigError` unless the agent has an ``update`` that takes so many arguments."""
        try:
            inspect.signature(self.agent.update).bind(*parameters)
        except (AttributeError, TypeError):
            needs = f"{type(self).__name__} needs an agent with update({', '.join(parameters)})"
            raise ConfigError(f"{needs}; {type(self.agent).__name__} has none") from None

    def _wrong_result_error(self, expected: str, result: object) -> InvalidValueError:
        """Returns the error for an agent whose ``update`` gave `result`, and not `expected`."""
        got = type(result).__name__
        if isinstance(result, tuple):
            got = f"({', '.join(type(item).__name__ for item in result)})"
        return InvalidValueError(
            f"with {type(self).__name__}, {type(self.agent).__name__}.update must return "
            f"{expected}; got {got}"
        )


@configurable
class OffPolicy(Learner):
    """Actors fill a replay buffer while the agent learns from it.

    The policies get their observations as the agent does: scaled by any `Normalize` among the
    transforms, and stacked by any `FrameStack`.

    Args:
        env: one env, whose spaces give the specs. `train` passes it.
        agent: makes the agent, as ``agent(observation_spec, action_spec)``.
        experience: makes the buffer and the actors, and so decides where they live.
        num_envs: the number of envs, over all actors.
        capacity: the buffer's rows, over all envs.
        selector: the buffer's selector. None draws uniformly.
        transforms: the buffer's transforms. Without `batch_length`, the last must be `NStep`.
        limiter: the buffer's limiter, which sets how many samples are drawn for each new row.
        batch_size: the samples in each update, demonstrations included.
        publish_every: the updates from one version of the actors' weights to the next.
        demonstrations: the path of a saved buffer or a converted dataset. It is read through the
            same transforms.
        demonstration_share: the share of each batch that comes from `demonstrations`.
        codec: stores the observation's images compressed, as `CompressedSpec` does.
        max_bytes: the buffer's room for the compressed images.
        batch_length: makes each sample a window of so many rows. The batch then also has the
            window's ``mask``, ``is_first`` and ``is_last``.
        burn_in: the rows before each window that the agent gets too, to warm up its state.
        boundary: what a window does at the ends of an episode, as in `ReplayBuffer.get_batch`.

    Raises:
        ConfigError: if the settings do not fit each other, or the agent has no
            ``update(batch, weights)``.
    """

    experience: Experience

    def __init__(
        self,
        env: Env,
        agent: AgentFactory = DQN,
        experience: Callable[[Job], Experience] = LocalExperience,
        num_envs: int = 8,
        capacity: int = 100_000,
        selector: Selector | None = None,
        transforms: Sequence[Transform] = (),
        limiter: SamplesPerInsert | None = None,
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
        self._window = _window_arguments(batch_length, burn_in, boundary)
        makes_transitions = bool(transforms) and isinstance(transforms[-1], NStep)
        if not (self._window or makes_transitions):
            raise ConfigError(
                "OffPolicy.transforms must end with @NStep(), which makes transitions"
            )
        if self._window and demonstrations is not None:
            raise ConfigError("OffPolicy.demonstrations cannot be combined with batch_length")
        rows_per_sample = batch_length or 1
        _require_capacity(capacity, num_envs, burn_in + rows_per_sample, transforms)

        self._rows_per_batch = batch_size * rows_per_sample
        self._publish_every = publish_every
        self._is_prioritized = bool(selector and selector.takes_priorities)
        self._make_experience = experience

        self.scaler: Scaler | None = None
        self._normalizers = [each for each in transforms if isinstance(each, Normalize)]
        self._frame_stacks = [each for each in transforms if isinstance(each, FrameStack)]
        transformed_spec = self.step_spec
        if self._normalizers:
            empty_buffer = _normalizing_buffer(self.step_spec, self._normalizers)
            self.scaler = Scaler(empty_buffer)
            transformed_spec = empty_buffer.output_spec
        for frame_stack in self._frame_stacks:
            transformed_spec = frame_stack.output_spec(transformed_spec, Episodes("same_step"))

        self._demonstrations = None
        self._own_batch_size = batch_size  # the samples that come from the run's own buffer
        if demonstrations is not None:
            self._demonstrations = Demonstrations(demonstrations, batch_size, demonstration_share)
            self._own_batch_size -= self._demonstrations.per_batch

        self.agent = agent(transformed_spec["observation"], self.step_spec["action"])
        self._check_agent()
        self._buffer_arguments = BufferArguments(
            data_spec=self._stored_spec(codec),
            num_environments=num_envs,
            max_length=math.ceil(capacity / num_envs),
            max_bytes=max_bytes,
            episodes="same_step",
            selector=selector,
            transforms=transforms,
            limiter=limiter,
        )

    def move_to(self, device: torch.device) -> None:
        # The scaler stays on the host, where the policies and the demonstrations use it.
        scaler = self.scaler
        self.scaler = None
        super().move_to(device)
        self.scaler = scaler

    def prepare(self, root_dir: Path, single_process: bool) -> None:
        job = Job(
            env_fn=_env_factory(),
            policy=self.policy(greedy=False),
            buffer_arguments=self._buffer_arguments,
            root_dir=root_dir,
            clock=self.clock,
            window=self._window,
        )
        if self._demonstrations:
            self._demonstrations.open(self._buffer_arguments)
        self.experience = SerialExperience(job) if single_process else self._make_experience(job)

    @property
    def totals(self) -> Totals:
        return add_totals(self._totals, self.experience.totals)

    @property
    def seconds_by_activity(self) -> dict[str, float]:
        seconds = super().seconds_by_activity
        seconds["envs"] += getattr(self.experience, "env_seconds", 0.0)
        return seconds

    def policy(self, greedy: bool) -> nn.Module:
        policy = self.agent.policy(greedy)
        for frame_stack in reversed(self._frame_stacks):
            policy = Stacking(policy, frame_stack.field, frame_stack.size)
        if self.scaler is not None:
            policy = Scaling(policy, self.scaler)
        return policy

    def start(self, seed: int) -> None:
        # The seeds depend on the env steps, so that a resumed run does not repeat its episodes.
        steps = self.totals.steps
        if self._demonstrations:
            self._demonstrations.seed(derive_seed(seed, steps, _DEMONSTRATIONS_SEED_STREAM))
        weights_version = math.ceil(self.updates / self._publish_every)
        self.experience.start(derive_seed(seed, steps), weights_version)

    def step(self) -> Metrics:
        with self.clock.timing("buffer"):
            drawn = self.experience.get_batch(self._own_batch_size)
            if drawn is None:
                return {}
            own_batch, info = drawn
            batch, weights = self._upload(self._complete_batch(own_batch, info))
        metrics, priorities = self._update_agent(batch, weights)
        if self._is_prioritized:
            with self.clock.timing("buffer"):
                self.experience.update_priority(info, priorities[: self._own_batch_size])
        self.updates += 1
        self.samples += self._rows_per_batch
        if self.updates % self._publish_every == 0:
            self._refresh_scaler()
            self.experience.publish()
        return metrics

    def status_metrics(self) -> Metrics:
        return {**super().status_metrics(), "buffer_fill": self.experience.fill}

    def frozen(self) -> contextlib.AbstractContextManager[object]:
        return self.experience.frozen()

    def close(self) -> None:
        self.experience.close()

    def release(self) -> None:
        if hasattr(self.experience, "release"):
            self.experience.release()

    def _update_agent(self, batch: Nest, weights: torch.Tensor) -> tuple[Metrics, torch.Tensor]:
        """Calls the agent's ``update``, and checks that it returns metrics and priorities."""
        result = self.agent.update(batch, weights)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and isinstance(result[0], Mapping)):
            raise self._wrong_result_error("(metrics, priorities): a dict and a tensor [B]", result)
        metrics, priorities = result
        is_one_value = not isinstance(priorities, Sequence) and getattr(priorities, "ndim", 0) == 0
        if self._is_prioritized and is_one_value:
            raise self._wrong_result_error(
                "priorities [B], which the selector needs, one for each sample", result
            )
        return dict(metrics), priorities

    def _check_agent(self) -> None:
        self._require_update_method("batch", "weights")
        update_method = getattr(type(self.agent), "update", None)
        if self._window and update_method in (DQN.update, SAC.update):
            raise ConfigError(
                f"{type(self.agent).__name__} learns from single steps, so "
                "OffPolicy.batch_length needs an agent of your own"
            )

    def _stored_spec(self, codec: str | None) -> Nest:
        """Returns the spec of a row: the env's step, the weights' version and any extras."""
        spec = dict(self.step_spec)
        if codec is not None:
            spec["observation"] = _with_compressed_images(spec["observation"], codec)
        spec["version"] = TensorSpec((), torch.int64)
        extras_spec = dict(getattr(self.agent, "extras_spec", {}))
        taken_names = sorted(extras_spec.keys() & {*spec, *_WINDOW_FLAGS})
        if taken_names:
            raise ConfigError(f"a batch has {taken_names}, so the agent's extras_spec cannot")
        return spec | extras_spec

    def _complete_batch(self, batch: Nest, info: BatchInfo) -> tuple[Nest, torch.Tensor]:
        """Adds any window flags or demonstrations. Returns the batch and its weights, ``[B]``."""
        weights = info.importance_weights
        if self._window:
            batch = batch | {name: getattr(info, name) for name in _WINDOW_FLAGS}
        if self._demonstrations:
            self._refresh_scaler()
            batch = self._demonstrations.append_to(batch, self.scaler)
            # With the mean weight, demonstrations have their share of the loss, and no more.
            weights = torch.cat([weights, weights.mean().expand(self._demonstrations.per_batch)])
        return batch, weights

    def _refresh_scaler(self) -> None:
        """Gives the scaler the statistics that the buffer scales by now."""
        if self.scaler is None:
            return
        if hasattr(self.experience, "buffer"):
            self.scaler.refresh(self.experience.buffer)
        elif self._normalizers[0].statistics is None:  # Shards allow only fixed statistics.
            raise ConfigError("Normalize needs fixed statistics with this OffPolicy.experience")


@configurable
class OnPolicy(Learner):
    """A `RolloutSampler` collects a rollout, and then the agent learns from it, in turn.

    The result depends on the seed alone, with or without ``train.single_process``.

    Args:
        env: one env, whose spaces give the specs. `train` passes it.
        agent: makes the agent, as ``agent(observation_spec, action_spec)``.
        num_envs: the number of envs, over all workers.
        horizon: the steps of each env in one rollout.
        num_workers: the processes that step the envs. With 0, this process does.
        num_groups: the groups into which the sampler splits the envs, so that some can step while
            the policy acts for others.
        context: how the workers are started, such as ``"fork"`` or ``"spawn"``.

    Raises:
        ConfigError: if a size is below 1, or the agent has no ``update(rollout)``.
    """

    _sampler: RolloutSampler

    def __init__(
        self,
        env: Env,
        agent: AgentFactory = PPO,
        num_envs: int = 16,
        horizon: int = 128,
        num_workers: int = 1,
        num_groups: int = 1,
        context: str | None = None,
    ) -> None:
        super().__init__(env)
        require_positive("OnPolicy", num_envs=num_envs, horizon=horizon)
        self.agent = agent(self.step_spec["observation"], self.step_spec["action"])
        self._require_update_method("rollout")
        self._env_fns = [_env_factory()] * num_envs
        self._horizon = horizon
        self._num_workers = num_workers
        self._num_groups = num_groups
        self._context = context
        self._is_started = False

    def prepare(self, root_dir: Path, single_process: bool) -> None:
        if single_process:
            self._num_workers = 0

    def policy(self, greedy: bool) -> nn.Module:
        return self.agent.policy(greedy)

    def start(self, seed: int) -> None:
        self._sampler = RolloutSampler(
            self._env_fns,
            self.host_policy(greedy=False),
            self._horizon,
            num_workers=self._num_workers,
            num_groups=self._num_groups,
            context=self._context,
            seed=derive_seed(seed, self.totals.steps),
            info_spec={OWN_RETURN: TensorSpec((), torch.float64)},
        )
        self._is_started = True

    def step(self) -> Metrics:
        with self.clock.timing("envs"):
            rollout = self._sampler.collect()
        collected = Totals(
            steps=len(self._env_fns) * self._horizon,
            episodes=len(rollout.episodes),
            return_sum=float(rollout.steps["info"][OWN_RETURN].sum()),
        )
        metrics = self.agent.update(self._on_device(rollout))
        if not isinstance(metrics, Mapping):
            raise self._wrong_result_error("only a dict of metrics", metrics)
        if self.device != HOST:  # The sampler then acts with a copy, which needs the new weights.
            host_copy = self._sampler.policy
            assert isinstance(host_copy, nn.Module)
            host_copy.load_state_dict(self.policy(greedy=False).state_dict())
        self._totals = add_totals(self._totals, collected)
        self.updates += 1
        self.samples += collected.steps * getattr(self.agent, "epochs", 1)
        return dict(metrics)

    def close(self) -> None:
        if self._is_started:
            self._sampler.close()

    def _on_device(self, rollout: Rollout) -> Rollout:
        if self.device == HOST:
            return rollout
        moved = copy.copy(rollout)
        moved.steps = self._upload(rollout.steps)
        moved.bootstrap_observation = self._upload(rollout.bootstrap_observation)
        moved.final_observation = self._upload(rollout.final_observation)
        return moved


def _env_factory() -> EnvFactory:
    """Returns a factory of the experiment's env, which takes gin's bindings to other processes."""
    return functools.partial(OwnReturn, WithBindings("make_env"))


def _overrides_extra_state(agent: Agent) -> bool:
    agent_class = type(agent)
    return (
        agent_class.get_extra_state is not Agent.get_extra_state
        or agent_class.set_extra_state is not Agent.set_extra_state
    )


def _window_arguments(batch_length: int | None, burn_in: int, boundary: str) -> WindowArguments:
    """Checks the settings of a window. The result is empty if samples are single steps."""
    if batch_length is None:
        if burn_in or boundary != "cross":
            raise ConfigError("OffPolicy.burn_in and boundary need OffPolicy.batch_length")
        return WindowArguments()
    require_positive("OffPolicy", batch_length=batch_length)
    as_count("OffPolicy.burn_in", burn_in, minimum=0)
    if boundary not in BOUNDARIES:
        raise ConfigError(f"OffPolicy.boundary must be one of {BOUNDARIES}, got {boundary!r}")
    return WindowArguments(batch_length=batch_length, burn_in=burn_in, boundary=boundary)


def _require_capacity(
    capacity: int, num_envs: int, window_rows: int, transforms: Sequence[Transform]
) -> None:
    """Raises `ConfigError` unless each env's ring can hold all the rows that one sample reads."""
    stack_sizes = [each.size for each in transforms if isinstance(each, FrameStack)]
    rows_before = max(stack_sizes, default=1) - 1
    rows_after = sum(each.n for each in transforms if isinstance(each, NStep))
    needed = num_envs * (rows_before + window_rows + rows_after)
    if capacity < needed:
        raise ConfigError(f"OffPolicy.capacity is {capacity}; a sample of each env needs {needed}")


def _normalizing_buffer(spec: Nest, normalizers: Sequence[Normalize]) -> ReplayBuffer:
    """Returns a buffer of one row with these transforms, from which a `Scaler` can be made."""
    if not all(is_within(path, "observation") for path in normalizers[0].fields):
        raise ConfigError("OffPolicy can only normalise fields of the observation")
    return ReplayBuffer(spec, 1, 1, episodes="same_step", transforms=normalizers)


def _with_compressed_images(observation_spec: Nest, codec: str) -> Nest:
    """Returns the spec with `codec` on each leaf that has two axes or more."""

    def compress_if_image(leaf: TensorSpec) -> TensorSpec:
        return CompressedSpec(leaf, codec) if leaf.ndim >= 2 else leaf

    return nest.map_structure(compress_if_image, observation_spec)
