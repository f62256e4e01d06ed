"""On-policy collection: one batched policy here, and the envs in worker processes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.context import BaseContext
from typing import Self, TypeAlias

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from alfbuf import nest
from alfbuf.collect.episode_stats import EpisodeStats, EpisodeTracker
from alfbuf.collect.rollout import Rollout
from alfbuf.collect.rollout_writer import RolloutWriter
from alfbuf.envs.arrays import copy_rows, map_arrays
from alfbuf.envs.pool import EnvGroup, EnvPool, as_factories
from alfbuf.envs.processes import Reply
from alfbuf.envs.rewards import require_scalar_reward
from alfbuf.envs.seeds import current_rank, given_or_random_seed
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
        num_workers: the number of processes. By default it is one less than the usable cores,
            which leaves a core for the policy. With 0, the envs step in this process.
        num_groups: the number of groups of envs that take turns. With 1, the policy and the envs
            wait for each other.
        seed: fixes the envs and the policy's draws from torch's CPU generator. Without one it
            follows ``torch.manual_seed``. Each rank of torch.distributed derives its own.
        gamma: the discount of ``EpisodeStats.discounted_returns``.
        info_spec: a dict of specs for the env infos to keep. Where an info lacks a key, it is zero.
        decorrelation_steps: each env first takes a random number of random actions, up to this.
        eval_env_fns: the envs of `evaluate`. Their ids follow those of the training envs.
        context: a start method or a multiprocessing context; by default multiprocessing's.
        timeout: the seconds that a worker may take for one request, or None for no limit.
        cpu_affinity: the CPUs to pin the workers to, one each, in turn.

    Raises:
        InvalidValueError: if an argument is out of range, or the envs' spaces differ or have no
            fixed size.
        UnsupportedError: if the envs' rewards are vectors.
        WorkerError: if a function raises while it makes its env.
    """

    # Whether the next `collect` must reset the envs first.
    _needs_reset: bool

    def __init__(
        self,
        env_fns: Iterable[Callable[[], object]],
        policy: Policy | None,
        horizon: int,
        *,
        num_workers: int | None = None,
        num_groups: int = 2,
        seed: int | None = None,
        gamma: float = 0.99,
        info_spec: dict[str, Nest] | None = None,
        decorrelation_steps: int = 0,
        eval_env_fns: Iterable[Callable[[], object]] = (),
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
        self._info_spec = _as_info_spec(info_spec)
        self._seed = as_count("seed", given_or_random_seed(seed), 0, 2**128)
        self._seed_for_rank(current_rank() or 0)

        if num_workers is None and cpu_affinity is None:
            num_workers = max(usable_cores() - 1, 1)

        with contextlib.ExitStack() as on_close:

            def open_pool(factories: Iterable[Callable[[], object]]) -> EnvPool:
                mode = AutoresetMode.SAME_STEP
                pool = EnvPool(factories, num_workers, mode, context, timeout, cpu_affinity)
                on_close.callback(pool.workers.close)
                require_scalar_reward(pool.description.reward_shape, "RolloutSampler")
                return pool

            self._pool = open_pool(env_fns)
            self._eval_pool = open_pool(eval_env_fns) if eval_env_fns else None
            self._on_close = on_close.pop_all()
        self.num_envs = self._pool.num_envs
        self.single_observation_space = self._pool.description.observation_space
        self.single_action_space = self._pool.description.action_space
        # A worker holds consecutive runners, so this gives it some envs of each group.
        group_of_env = self._pool.runner_of_env % num_groups
        self._groups = [
            self._pool.make_group(np.flatnonzero(group_of_env == index))
            for index in np.unique(group_of_env)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes every env and ends the workers."""
        self._on_close.close()

    def collect(self) -> Rollout:
        """Takes the next `horizon` steps of every env. The envs do not step between calls.

        After an exception from the policy, or Ctrl-C, the next call starts new episodes.

        Returns:
            A new `Rollout`, whose fields are ``[envs, horizon, ...]``.

        Raises:
            StateError: if the sampler is closed, or has no policy yet.
            WorkerError: if an env raises, or its process ends. The training envs are then closed.
            WaitTimeoutError: if an env hangs. The training envs are then closed.
        """
        self._pool.workers.require_open()
        self._reseed_if_rank_changed()
        if self._needs_reset:
            self._reset_envs()
        self._needs_reset = True  # It stays so if the rollout is interrupted.
        with _no_grad_with_generator(self._generator):
            writer = self._step_through_horizon()
        rollout = writer.finish(self._tracker)
        self._needs_reset = False
        return rollout

    def evaluate(
        self, num_episodes: int, policy: Policy | None = None, *, max_episode_steps: int = 100_000
    ) -> EpisodeStats:
        """Plays some episodes on the evaluation envs, from the same seeds each time.

        Each env plays a fixed share of the episodes, so that short ones are not favoured. The
        training envs and their random draws are left as they are.

        Args:
            num_episodes: how many episodes to play in all.
            policy: the policy to evaluate; by default the sampler's.
            max_episode_steps: the most steps that an episode may take.

        Returns:
            The episodes' lengths and returns.

        Raises:
            StateError: if the sampler has no `eval_env_fns` or no policy, or if an episode has not
                ended after `max_episode_steps`.
        """
        num_episodes = as_count("num_episodes", num_episodes)
        max_episode_steps = as_count("max_episode_steps", max_episode_steps)
        self._reseed_if_rank_changed()
        pool = self._eval_pool
        if pool is None:
            raise StateError("evaluate needs eval_env_fns")
        if policy is None:
            policy = self.policy

        pool.reset_all(self._eval_seed)
        group = pool.all_envs
        ids_for_policy = group.env_ids + self.num_envs
        tracker = EpisodeTracker(pool.num_envs, self._gamma)
        env_of_episode = np.arange(num_episodes, dtype=np.int64) % pool.num_envs
        episodes_left = np.bincount(env_of_episode, minlength=pool.num_envs)
        is_first = np.ones(pool.num_envs, bool)
        lengths = np.zeros(pool.num_envs, np.int64)
        with _no_grad_with_generator(torch.Generator().manual_seed(self._eval_seed)):
            while episodes_left.any():
                action, _ = _call_policy(policy, pool, group, is_first, ids_for_policy)
                pool.finish_step(pool.start_step(action, group, clip=True))
                ended = pool.has_ended(group.env_ids)
                # An env that has played its share steps on with the others, but is not counted.
                counted = np.flatnonzero(episodes_left)
                tracker.add_step(counted, pool.arrays["reward"][counted], ended[counted])
                episodes_left[counted[ended[counted]]] -= 1
                lengths = np.where(ended | (episodes_left == 0), 0, lengths + 1)
                if lengths.max() >= max_episode_steps:
                    raise StateError(
                        f"an episode of eval env {lengths.argmax()} has not ended after "
                        f"{max_episode_steps} steps: wrap the env in gymnasium's TimeLimit, or "
                        "pass a larger max_episode_steps"
                    )
                is_first = ended
        return tracker.take_finished()

    def _step_through_horizon(self) -> RolloutWriter:
        """Steps every env `horizon` times, and returns the writer that has recorded the steps.

        In its turn, a group first takes the results of its last step and then starts its next. So
        its envs step while the policy serves the other groups. One more round of turns at the end
        takes the results of the last steps.
        """
        pool = self._pool
        writer = None
        replies_by_group: dict[int, list[Reply]] = {}
        for time in range(self.horizon + 1):
            for index, group in enumerate(self._groups):
                ids = group.env_ids
                if time > 0:
                    assert writer is not None
                    infos = pool.finish_step(replies_by_group[index])
                    writer.record_results(ids, time - 1, infos)
                    self._is_first[ids] = pool.has_ended(ids)
                if time < self.horizon:
                    # The policy gets its own copy of `is_first`, which it may change in place.
                    is_first = self._is_first[ids]
                    action, extras = _call_policy(self.policy, pool, group, is_first, ids)
                    if writer is None:  # Only now are the shapes of the extras known.
                        writer = RolloutWriter(pool, self.horizon, self._info_spec, extras)
                    writer.record_actions(ids, time, self._is_first[ids], action, extras)
                    replies_by_group[index] = pool.start_step(action, group, clip=True)
        assert writer is not None
        return writer

    def _seed_for_rank(self, rank: int) -> None:
        """Derives all generators from the seed and `rank`. The next rollout starts new episodes."""
        self._rank = rank
        self._rng = np.random.default_rng([self._seed, rank])
        self._generator = torch.Generator().manual_seed(self._new_seed())
        self._eval_seed = self._new_seed()
        self._needs_reset = True

    def _reseed_if_rank_changed(self) -> None:
        """Catches up with the rank, as the sampler may be made before ``init_process_group``."""
        rank = current_rank()
        if rank is not None and rank != self._rank:
            self._seed_for_rank(rank)

    def _new_seed(self) -> int:
        return int(self._rng.integers(2**30))  # Some simulators take only 32-bit seeds.

    def _reset_envs(self) -> None:
        """Starts new episodes in all training envs."""
        self._pool.reset_all(self._new_seed())
        self._tracker = EpisodeTracker(self.num_envs, self._gamma)
        self._is_first = np.ones(self.num_envs, bool)
        self._decorrelate()

    def _decorrelate(self) -> None:
        """Has each env take a random number of random actions, so that the envs drift apart."""
        pool = self._pool
        action_space = batch_space(self.single_action_space, pool.num_envs)
        action_space.seed(self._new_seed())
        drawn_counts = self._rng.integers(self._decorrelation_steps + 1, size=pool.num_envs)
        num_steps = drawn_counts[pool.runner_of_env]  # A vector env can step only as a whole.
        for step in range(num_steps.max()):
            ids = np.flatnonzero(num_steps > step)
            actions = copy_rows(action_space.sample(), ids)
            pool.finish_step(pool.start_step(actions, pool.make_group(ids)))
            self._tracker.add_step(ids, pool.arrays["reward"][ids], pool.has_ended(ids))
        self._tracker.take_finished()  # This drops the episodes that random actions finished.


def _as_info_spec(info_spec: dict[str, Nest] | None) -> dict[str, Nest]:
    if not info_spec:
        return {}
    has_only_specs = all(isinstance(leaf, TensorSpec) for leaf in nest.flatten(info_spec))
    if type(info_spec) is not dict or not has_only_specs:
        raise InvalidValueError(f"info_spec must be a dict of specs, got {info_spec!r}")
    return info_spec


def _call_policy(
    policy: Policy | None, pool: EnvPool, group: EnvGroup, is_first: Array, ids_for_policy: Array
) -> tuple[Nest, Nest]:
    """Returns the policy's action and extras at a copy of the group's current observations."""
    if policy is None:
        raise StateError("the sampler has no policy yet; assign one to its attribute `policy`")
    arrays = copy_rows(pool.arrays["observation"], group.env_ids)
    observation = map_arrays(torch.from_numpy, arrays)
    env_ids = torch.from_numpy(ids_for_policy.copy())
    result = policy(observation, torch.from_numpy(is_first), env_ids)
    if not isinstance(result, tuple) or len(result) != 2:
        raise InvalidValueError(f"a policy returns (action, extras), got {result!r}")
    action, extras = result
    if extras is None:
        extras = {}
    return action, extras


@contextlib.contextmanager
def _no_grad_with_generator(generator: torch.Generator) -> Iterator[None]:
    """Runs the block without gradients, and with `generator` as torch's CPU generator."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())
