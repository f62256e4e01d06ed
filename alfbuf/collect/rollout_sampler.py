"""On-policy collection: one batched policy here, and the envs in worker processes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from alfbuf import nest
from alfbuf.collect.episode_stats import EpisodeStats, EpisodeTracker
from alfbuf.collect.rollout import Rollout
from alfbuf.collect.rollout_writer import RolloutWriter
from alfbuf.envs.arrays import map_arrays, take
from alfbuf.envs.pool import EnvPool, Group, as_factories
from alfbuf.envs.processes import Reply
from alfbuf.envs.rewards import require_scalar_reward
from alfbuf.envs.seeds import current_rank, given_or_drawn
from alfbuf.errors import InvalidValueError, StateError
from alfbuf.nest.structure import Nest
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count, as_fraction
from alfbuf.system.memory import Array
from alfbuf.system.processes import usable_cores

Policy: TypeAlias = Callable[[Nest, torch.Tensor, torch.Tensor], tuple[Nest, Nest]]


class RolloutSampler:
    """Collects fixed-horizon batches. The policy serves one group of envs while the other steps.

    Every worker holds envs of each group. An env that ends is reset within the same step, so
    every row is a real transition, and episodes go on from one rollout to the next.

    Args:
        env_fns: as for `SharedVectorEnv`. A vector env must have same-step autoreset.
        policy: ``policy(observation, is_first, env_ids) -> (action, extras)``, called without
            gradients on CPU tensors ``[B, ...]``. `is_first` is true where recurrent state starts
            afresh, and `env_ids` say whose state it is. `extras` is any nest of ``[B, ...]``, or
            ``{}``. It may be None at first, and assigned to `policy` later. The env gets the
            action clipped to the bounds of its space, and the rollout has it as it was chosen.
        horizon: the steps of each env in a rollout.
        num_workers: by default one for each usable core but the policy's. 0 steps the envs here.
        num_groups: the groups that take turns. With 1, the policy and the envs wait for each other.
        seed: fixes the envs and the policy's draws from torch's CPU generator. Without one it
            follows ``torch.manual_seed``. Each rank of torch.distributed derives its own.
        gamma: the discount of ``EpisodeStats.discounted_returns``.
        info_spec: a dict of specs for the env infos to keep. Where an info lacks a key, it is zero.
        decorrelation_steps: each env first takes a random number of random actions, up to this.
        eval_env_fns: the envs of `evaluate`. Their ids follow those of the training envs.
        context: this, `timeout` and `cpu_affinity` are as for `SharedVectorEnv`.
    """

    _needs_restart: bool

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        policy: Policy | None,
        horizon: int,
        *,
        num_workers: int | None = None,
        num_groups: int = 2,
        seed: int | None = None,
        gamma: float = 0.99,
        info_spec: dict[str, Nest] | None = None,
        decorrelation_steps: int = 0,
        eval_env_fns: Iterable[Callable[[], Any]] = (),
        context: str | BaseContext | None = None,
        timeout: float | None = 300.0,
        cpu_affinity: Sequence[int] | None = None,
    ) -> None:
        self.policy = policy
        self.horizon = as_count("horizon", horizon)
        self._gamma = as_fraction("gamma", gamma)
        self._decorrelation_steps = as_count("decorrelation_steps", decorrelation_steps, 0)
        num_groups = as_count("num_groups", num_groups)
        eval_env_fns = as_factories("eval_env_fns", eval_env_fns)
        self._info_spec = info_spec or {}
        leaves = nest.flatten(self._info_spec)
        if type(self._info_spec) is not dict or not all(isinstance(x, TensorSpec) for x in leaves):
            raise InvalidValueError(f"info_spec must be a dict of specs, got {info_spec!r}")

        self._seed = as_count("seed", given_or_drawn(seed), 0, 2**128)
        self._seed_as(current_rank() or 0)

        if num_workers is None and cpu_affinity is None:
            num_workers = max(usable_cores() - 1, 1)

        def make_pool(factories: Iterable[Callable[[], Any]]) -> EnvPool:
            mode = AutoresetMode.SAME_STEP
            return EnvPool(factories, num_workers, mode, context, timeout, cpu_affinity)

        with contextlib.ExitStack() as closing:
            self._pool = make_pool(env_fns)
            self._eval_pool = None
            closing.callback(self._pool.processes.close)
            if eval_env_fns:
                self._eval_pool = make_pool(eval_env_fns)
                closing.callback(self._eval_pool.processes.close)
            for pool in filter(None, [self._pool, self._eval_pool]):
                require_scalar_reward(pool.description.reward_shape, "RolloutSampler")
            self._closing = closing.pop_all()
        self.num_envs = self._pool.num_envs
        self.single_observation_space = self._pool.description.observation_space
        self.single_action_space = self._pool.description.action_space
        turns = self._pool.member_of % num_groups
        self._groups = [
            self._pool.group(np.flatnonzero(turns == turn)) for turn in np.unique(turns)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes every env and ends the workers."""
        self._closing.close()

    def collect(self) -> Rollout:
        """The next `horizon` steps of every env. The envs rest between calls.

        After an exception from the policy, or Ctrl-C, the next call starts new episodes.
        """
        self._pool.processes.require_open()
        self._follow_rank()
        if self._needs_restart:
            self._restart()
        self._needs_restart = True
        pool = self._pool
        writer = None
        in_flight: dict[int, list[Reply]] = {}
        with _drawing_from(self._generator):
            for time in range(self.horizon + 1):
                for turn, group in enumerate(self._groups):
                    ids = group.env_ids
                    if writer and time:
                        writer.add_outcome(ids, time - 1, pool.wait(in_flight[turn]))
                        self._is_first[ids] = _ended(pool, ids)
                    if time < self.horizon:
                        action, extras = _act(self.policy, pool, group, self._is_first[ids], ids)
                        writer = writer or RolloutWriter(
                            pool, self.horizon, self._info_spec, extras
                        )
                        writer.add_choice(ids, time, self._is_first[ids], action, extras)
                        in_flight[turn] = pool.send(action, group, clip=True)
        assert writer is not None
        rollout = writer.finish(self._tracker)
        self._needs_restart = False
        return rollout

    def evaluate(
        self, num_episodes: int, policy: Policy | None = None, *, max_episode_steps: int = 100_000
    ) -> EpisodeStats:
        """Plays `num_episodes` on the evaluation envs, from the same seeds each time.

        Each env plays a fixed share of them, so that short episodes are not favoured. Training's
        envs and random draws are left as they are.

        Raises:
            StateError: if an episode has not ended after `max_episode_steps`.
        """
        num_episodes = as_count("num_episodes", num_episodes)
        max_episode_steps = as_count("max_episode_steps", max_episode_steps)
        self._follow_rank()
        pool = self._eval_pool
        if pool is None:
            raise StateError("evaluate needs eval_env_fns")
        _reset(pool, self._eval_seed)
        tracker = EpisodeTracker(pool.num_envs, self._gamma)
        is_first = np.ones(pool.num_envs, bool)
        env_of_episode = np.arange(num_episodes, dtype=np.int64) % pool.num_envs
        left = np.bincount(env_of_episode, minlength=pool.num_envs)
        group = pool.everyone
        acting = self.policy if policy is None else policy
        lengths = np.zeros(pool.num_envs, np.int64)
        with _drawing_from(torch.Generator().manual_seed(self._eval_seed)):
            while (counted := np.flatnonzero(left)).size:
                action, _ = _act(acting, pool, group, is_first, group.env_ids + self.num_envs)
                pool.wait(pool.send(action, group, clip=True))
                is_first = _ended(pool, group.env_ids)
                tracker.add(counted, pool.arrays["reward"][counted], is_first[counted])
                left[counted] -= is_first[counted]
                lengths = np.where(is_first | (left == 0), 0, lengths + 1)
                if lengths.max() >= max_episode_steps:
                    raise StateError(
                        f"an episode of eval env {lengths.argmax()} has not ended after "
                        f"{max_episode_steps} steps: wrap the env in gymnasium's TimeLimit, or "
                        "pass a larger max_episode_steps"
                    )
        return tracker.take()

    def _seed_as(self, rank: int) -> None:
        self._rank = rank
        self._rng = np.random.default_rng([self._seed, rank])
        self._generator = torch.Generator().manual_seed(self._new_seed())
        self._eval_seed = self._new_seed()
        self._needs_restart = True

    def _follow_rank(self) -> None:
        """The sampler may have been made before ``init_process_group``."""
        rank = current_rank()
        if rank is not None and rank != self._rank:
            self._seed_as(rank)

    def _new_seed(self) -> int:
        return int(self._rng.integers(2**30))  # some simulators take only 32-bit seeds

    def _restart(self) -> None:
        pool = self._pool
        _reset(pool, self._new_seed())
        self._tracker = EpisodeTracker(pool.num_envs, self._gamma)
        self._is_first = np.ones(pool.num_envs, bool)
        random_actions = batch_space(self.single_action_space, pool.num_envs)
        random_actions.seed(self._new_seed())
        counts = self._rng.integers(self._decorrelation_steps + 1, size=pool.num_envs)
        counts = counts[pool.member_of]  # a vector env steps as a whole
        for step in range(counts.max()):
            ids = np.flatnonzero(counts > step)
            pool.wait(pool.send(take(random_actions.sample(), ids), pool.group(ids)))
            self._tracker.add(ids, pool.arrays["reward"][ids], _ended(pool, ids))
        self._tracker.take()  # drops the episodes that random actions finished


def _act(
    policy: Policy | None, pool: EnvPool, group: Group, is_first: Array, env_ids: Array
) -> tuple[Nest, Nest]:
    if policy is None:
        raise StateError("the sampler has no policy yet; assign one to its attribute `policy`")
    observation = map_arrays(torch.from_numpy, take(pool.arrays["observation"], group.env_ids))
    result = policy(observation, torch.from_numpy(is_first), torch.from_numpy(env_ids.copy()))
    if not isinstance(result, tuple) or len(result) != 2:
        raise InvalidValueError(f"a policy returns (action, extras), got {result!r}")
    return result[0], {} if result[1] is None else result[1]


def _reset(pool: EnvPool, seed: int) -> None:
    pool.reset([seed + env_id for env_id in range(pool.num_envs)], np.ones(pool.num_envs, bool))


def _ended(pool: EnvPool, env_ids: Array) -> Array:
    ended: Array = pool.arrays["terminated"][env_ids] | pool.arrays["truncated"][env_ids]
    return ended


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Runs the block without gradients, and with `generator` as torch's CPU generator."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())
