"""Each library's buffer of vector records. A peer is imported only when it is used."""

import itertools
from typing import Any

import numpy as np
import torch

from alfbuf import ReplayBuffer, nest, spec_like
from alfbuf.replay import NStep, Prioritized, SamplesPerInsert
from benchmarks.records import (
    ACTION,
    ALPHA,
    BETA,
    GAMMA,
    MEAN_EPISODE,
    OBSERVATION,
    Contender,
    Record,
    Setting,
    random_endings,
    random_priorities,
    random_records,
    single_endings,
)


def full_buffer(data: dict[str, Any], **options: Any) -> ReplayBuffer:
    """A buffer that holds exactly `data`, whose leaves are ``[envs, length, ...]``."""
    envs, length = nest.flatten(data)[0].shape[:2]
    spec = spec_like(nest.map_structure(lambda leaf: leaf[0, 0], data))
    buffer = ReplayBuffer(spec, envs, length, seed=0, **options)
    buffer.extend(data)
    if isinstance(buffer.selector, Prioritized):
        priorities = random_priorities(envs, length)
        buffer.update_priority(np.arange(envs)[:, None], np.arange(length), priorities)
    return buffer


class Alfbuf(Contender):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.errors = itertools.cycle(map(torch.as_tensor, itertools.islice(self.errors, 200)))
        self.buffer = self.fill(
            random_records(setting.envs, setting.steps // setting.envs),
            selector=Prioritized(ALPHA, BETA) if setting.prioritized else None,
            allow_multiprocess=setting.shared,
        )

    def fill(self, data: Record, **options: Any) -> ReplayBuffer:
        return full_buffer(data._asdict(), **options)

    def add(self) -> None:
        observation, action, reward, following, done = next(self.steps)
        self.buffer.add_batch(
            {
                "observation": observation,
                "action": action,
                "reward": reward,
                "next_observation": following,
                "done": done,
            }
        )

    def sample(self) -> Any:
        batch, info = self.buffer.get_batch(self.batch)
        if self.prioritized:
            batch["weights"] = info.importance_weights
            self.buffer.update_priority(info.env_ids, info.positions, next(self.errors))
        return batch


class AlfbufFromTensors(Alfbuf):
    takes_tensors = True


class AlfbufThreeStep(Alfbuf):
    """Tracks episodes, stores each observation once, and samples 3-step returns."""

    def fill(self, data: Record, **options: Any) -> ReplayBuffer:
        self.never = np.zeros(len(data.done), bool)
        rows = {name: getattr(data, name) for name in ("observation", "action", "reward")}
        rows |= {"terminated": data.done, "truncated": np.zeros_like(data.done)}
        return full_buffer(rows, episodes="next_step", transforms=[NStep(3, GAMMA)], **options)

    def add(self) -> None:
        observation, action, reward, _, done = next(self.steps)
        self.buffer.add_batch(
            {
                "observation": observation,
                "action": action,
                "reward": reward,
                "terminated": done,
                "truncated": self.never,
            }
        )


class AlfbufSameStep(Contender):
    """Takes the final observations with each step, and samples 3-step returns."""

    endings = staticmethod(random_endings)

    def __init__(self, setting: Setting, **options: Any) -> None:
        super().__init__(setting)
        self.ends = self.endings(setting.envs)
        self.never = np.zeros(setting.envs, bool)
        observation, action, reward, _, done = random_records(1)
        step = {"observation": observation, "action": action, "reward": reward}
        step |= {"terminated": done, "truncated": done}
        self.buffer = ReplayBuffer(
            spec_like({name: leaf[0] for name, leaf in step.items()}),
            setting.envs,
            setting.steps // setting.envs,
            episodes="same_step",
            selector=Prioritized(ALPHA, BETA) if setting.prioritized else None,
            transforms=[NStep(3, GAMMA)],
            allow_multiprocess=setting.shared,
            seed=0,
            **options,
        )
        priorities = random_priorities(MEAN_EPISODE, setting.envs)
        self.priorities = itertools.cycle(priorities if setting.prioritized else [None])
        for _ in range(self.buffer.max_length):
            self.add()

    def add(self) -> None:
        observation, action, reward, following, _ = next(self.steps)
        self.buffer.add_batch(
            {
                "observation": observation,
                "action": action,
                "reward": reward,
                "terminated": next(self.ends),
                "truncated": self.never,
            },
            final_observation=following,
            priorities=next(self.priorities),
        )

    def sample(self) -> Any:
        return self.buffer.get_batch(self.batch)[0]


class AlfbufRealRun(AlfbufSameStep):
    """An episode ends at every add, and a limiter is asked each time.

    The limiter is past its `min_size` after the first add. Nobody samples, so its tolerance is more
    than a run can use up.
    """

    endings = staticmethod(single_endings)

    def __init__(self, setting: Setting, tolerance: float = 1e12) -> None:
        super().__init__(setting, limiter=SamplesPerInsert(1, 1, tolerance))


class Cpprb(Contender):
    def __init__(self, setting: Setting, **options: Any) -> None:
        import cpprb

        super().__init__(setting)
        data = random_records(setting.steps)._asdict()
        fields = {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in data.items()}
        kind = "MP" * setting.shared + "Prioritized" * setting.prioritized + "ReplayBuffer"
        options |= {"alpha": ALPHA} if setting.prioritized else {}
        self.buffer = getattr(cpprb, kind)(setting.steps, fields, **options)
        self.buffer.add(**data)
        if setting.prioritized:
            self.buffer.sample(1)  # The shared class ignores updates of rows added since a sample.
            everything = np.arange(setting.steps)
            self.buffer.update_priorities(everything, random_priorities(setting.steps))

    def add(self) -> None:
        observation, action, reward, following, done = next(self.steps)
        self.buffer.add(
            observation=observation,
            action=action,
            reward=reward,
            next_observation=following,
            done=done,
        )

    def sample(self) -> Any:
        if self.prioritized:
            batch = self.buffer.sample(self.batch, beta=BETA)
            self.buffer.update_priorities(batch.pop("indexes"), next(self.errors))
        else:
            batch = self.buffer.sample(self.batch)
        return {name: torch.from_numpy(leaf) for name, leaf in batch.items()}


class Sb3(Contender):
    def __init__(self, setting: Setting, kind: str = "ReplayBuffer", **options: Any) -> None:
        from gymnasium.spaces import Box
        from stable_baselines3.common import buffers

        super().__init__(setting)
        spaces = Box(0, 1, (OBSERVATION,)), Box(0, 1, (ACTION,))
        # The record has no time-limit flag, so SB3 is spared its search of the infos for one.
        self.buffer = buffer = getattr(buffers, kind)(
            setting.steps, *spaces, "cpu", setting.envs, handle_timeout_termination=False, **options
        )
        self.infos = [{}] * setting.envs
        names = ("observations", "actions", "rewards", "next_observations", "dones")
        data = random_records(buffer.buffer_size, setting.envs)
        for name, leaf in zip(names, data, strict=True):
            getattr(buffer, name)[:] = leaf
        buffer.timeouts[:] = 0
        buffer.full = True

    def add(self) -> None:
        observation, action, reward, following, done = next(self.steps)
        self.buffer.add(observation, following, action, reward, done, self.infos)

    def sample(self) -> Any:
        return self.buffer.sample(self.batch)


class Tianshou(Contender):
    def __init__(self, setting: Setting) -> None:
        from tianshou import data

        super().__init__(setting)
        self.Batch = data.Batch
        self.never = np.zeros(setting.envs, bool)
        options = {"alpha": ALPHA, "beta": BETA} if setting.prioritized else {}
        kind = getattr(data, "Prioritized" * setting.prioritized + "VectorReplayBuffer")
        self.buffer = buffer = kind(setting.steps, setting.envs, **options)
        # Its first add allocates. It has no bulk write, and a million adds would take minutes.
        self.add()
        names = ("obs", "act", "rew", "obs_next", "terminated")
        for name, leaf in zip(names, random_records(setting.steps), strict=True):
            getattr(buffer, name)[:] = leaf
        buffer.done[:] = buffer.terminated
        buffer.truncated[:] = False
        for index, child in enumerate(buffer.buffers):
            child._size = buffer._lengths[index] = child.maxsize
        if setting.prioritized:
            buffer.update_weight(np.arange(setting.steps), random_priorities(setting.steps))

    def add(self) -> None:
        obs, act, rew, following, done = next(self.steps)
        self.buffer.add(
            self.Batch(
                obs=obs, act=act, rew=rew, obs_next=following, terminated=done, truncated=self.never
            )
        )

    def sample(self) -> Any:
        batch, indices = self.buffer.sample(self.batch)
        names = ["obs", "act", "rew", "obs_next", "done"]
        if self.prioritized:
            self.buffer.update_weight(indices, next(self.errors))
            names.append("weight")
        return {name: torch.from_numpy(batch[name]) for name in names}


class ByHand(Contender):
    """What many people write for themselves: arrays, a cursor, a binary sum tree, no checks."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.arrays = random_records(setting.steps)
        self.rng = np.random.default_rng(0)
        self.size = setting.steps
        self.envs = setting.envs
        self.cursor = 0
        if setting.prioritized:
            self.tree = np.zeros(2 * self.size)
            self.largest = 1.0
            self.depth = self.size.bit_length() - 1
            self.set_priorities(np.arange(self.size), random_priorities(self.size))

    def add(self) -> None:
        start = self.cursor
        stop = self.cursor + self.envs
        for array, leaf in zip(self.arrays, next(self.steps), strict=True):
            array[start:stop] = leaf
        self.cursor = stop % self.size
        if self.prioritized:
            self.set_priorities(np.arange(start, stop), self.largest)

    def sample(self) -> Any:
        if not self.prioritized:
            return self.read(self.rng.integers(self.size, size=self.batch))
        mass = self.rng.random(self.batch) * self.tree[1]
        nodes = np.ones(self.batch, np.int64)
        for _ in range(self.depth):
            nodes *= 2
            left = self.tree[nodes]
            goes_right = mass >= left
            mass -= left * goes_right
            nodes += goes_right
        weights = self.tree[nodes] ** -BETA
        errors = next(self.errors)
        self.largest = max(self.largest, errors.max())
        self.set_priorities(nodes - self.size, errors)
        return [*self.read(nodes - self.size), torch.from_numpy(weights / weights.max())]

    def read(self, rows: Any) -> list[torch.Tensor]:
        return [torch.from_numpy(array.take(rows, 0)) for array in self.arrays]

    def set_priorities(self, rows: Any, priorities: Any) -> None:
        tree = self.tree
        nodes = rows + self.size
        tree[nodes] = priorities**ALPHA
        for _ in range(self.depth):
            nodes = nodes >> 1
            tree[nodes] = tree[2 * nodes] + tree[2 * nodes + 1]


class BareCopy:
    """Moves as many bytes in one NumPy call, with each record's bytes side by side."""

    def __init__(self, setting: Setting, width: int = 0, offsets: Any = 0) -> None:
        width = width or sum(leaf.nbytes for leaf in random_records(1))
        self.bytes = np.ones((setting.steps, width), np.uint8)
        self.step = self.bytes[: setting.envs].copy()
        starts = range(0, setting.steps, setting.envs)
        self.slots = itertools.cycle([slice(start, start + setting.envs) for start in starts])
        draws = min(4096, 2**20 // setting.batch)
        rows = np.random.default_rng(0).integers(setting.steps, size=(draws, setting.batch, 1))
        self.rows = itertools.cycle((rows + offsets) % setting.steps)

    def add(self) -> None:
        self.bytes[next(self.slots)] = self.step

    def sample(self) -> Any:
        return self.bytes.take(next(self.rows), 0)

    def round(self) -> Any:
        self.add()
        return self.sample()
