"""gymnasium's vector interface on a pool of worker processes."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from alfbuf.envs.arrays import map_arrays, take
from alfbuf.envs.errors import AlreadyPendingError, EnvTimeoutError, NothingPendingError
from alfbuf.envs.infos import EnvInfos, batch_infos, unpickle
from alfbuf.envs.pool import EnvPool, Group, as_factories
from alfbuf.envs.processes import Reply
from alfbuf.envs.worker import GRACE_SECONDS
from alfbuf.errors import InvalidValueError, StateError
from alfbuf.nest.structure import Nest
from alfbuf.store.inputs import as_timeout
from alfbuf.system.memory import Array


class _Pending(NamedTuple):
    """A "reset" or a "call" that was started, and whose results have not been taken."""

    name: str
    replies: list[Reply]


class SharedVectorEnv(VectorEnv[Any, Any, Any]):
    """A vector env whose envs step in worker processes, several in each, through shared memory.

    It gives the same values as gymnasium's ``SyncVectorEnv``, and has the methods of its
    ``AsyncVectorEnv``. An env that raises in `step` or `reset`, or whose process ends, gives a
    `WorkerError`; one that hangs, a `WaitTimeoutError`. Both name the env and close the vector env.

    Args:
        env_fns: functions that each return an env, a vector env with the same autoreset mode, or
            a PettingZoo parallel env, whose agents each count as one env. All have equal spaces.
        num_workers: by default one for each usable core. There is at most one for each function.
            With 0 the envs step in this process, and `timeout` does not hold.
        autoreset_mode: a ``gymnasium.vector.AutoresetMode``, or its value.
        context: a start method or a multiprocessing context; by default multiprocessing's.
        timeout: the seconds that a worker may take for one request, or None for no limit.
        cpu_affinity: the CPUs to pin the workers to, one each, in turn.
        copy: if false, `reset` and `step` return views that the next call overwrites.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        num_workers: int | None = None,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        context: str | BaseContext | None = None,
        timeout: float | None = 300.0,
        cpu_affinity: Sequence[int] | None = None,
        copy: bool = True,
    ) -> None:
        if autoreset_mode not in (*AutoresetMode, *(mode.value for mode in AutoresetMode)):
            raise InvalidValueError(
                f"autoreset_mode must be a gymnasium.vector.AutoresetMode, got {autoreset_mode!r}"
            )
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.copy = copy
        self.env_fns = as_factories("env_fns", env_fns)
        pool = EnvPool(
            self.env_fns, num_workers, self.autoreset_mode, context, timeout, cpu_affinity
        )
        self._pool = pool
        first = pool.description
        self.num_envs = pool.num_envs
        self.num_workers = pool.num_workers
        self.single_observation_space = first.observation_space
        self.single_action_space = first.action_space
        self.observation_space = batch_space(first.observation_space, self.num_envs)
        self.action_space = batch_space(first.action_space, self.num_envs)
        if first.reward_shape:
            self.single_reward_space = Box(-np.inf, np.inf, first.reward_shape, np.float64)
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self._in_flight: list[tuple[Array, Reply]] = []
        self._pending: _Pending | None = None
        self._never_reset: set[int] = set(range(self.num_envs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Nest, dict[str, Any]]:
        """Resets all envs, or those of ``options["reset_mask"]``, a bool array ``[envs]``.

        An int seed gives env ``i`` the seed ``seed + i``. Steps in flight of the envs that are
        reset are dropped.
        """
        return self._finish_reset(self._start_reset(seed, options))

    def reset_async(
        self,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Starts a `reset`."""
        self._require_idle("reset_async")
        self._pending = _Pending("reset", self._start_reset(seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Nest, dict[str, Any]]:
        """The results of `reset_async`. `timeout` is as in `step_wait`."""
        return self._finish_reset(self._take_pending("reset", timeout))

    def step(self, actions: Nest) -> tuple[Nest, Array, Array, Array, dict[str, Any]]:
        """Steps every env. Actions are converted to the dtypes of the action space."""
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Nest) -> None:
        """Starts a step of every env."""
        self._send(actions, self._pool.everyone)

    def step_wait(
        self, timeout: float | None = None
    ) -> tuple[Nest, Array, Array, Array, dict[str, Any]]:
        """The results of `step_async`.

        Raises:
            WaitTimeoutError: if they do not come in `timeout` seconds. It is also a
                ``multiprocessing.TimeoutError``. The step stays in flight, so you can wait again.
        """
        self._pool.processes.require_open()
        if sum([len(ids) for ids, _ in self._in_flight]) != self.num_envs:
            raise NothingPendingError(
                "step_wait needs a step of every env in flight; call step_async"
            )
        replies = [reply for _, reply in self._in_flight]
        self._require_arrival("step", replies, timeout)
        answers = self._pool.processes.wait(replies)
        self._in_flight = []
        arrays = self._pool.arrays
        infos = [info for answer in answers if answer for info in unpickle(answer)]
        return (
            self._observations(),
            arrays["reward"].copy(),
            arrays["terminated"].copy(),
            arrays["truncated"].copy(),
            batch_infos(infos, self.num_envs),
        )

    def send(self, actions: Nest, env_ids: Any = None) -> None:
        """Starts a step of `env_ids` (by default all), with actions ``[len(env_ids), ...]``."""
        self._send(actions, self._pool.everyone if env_ids is None else self._pool.group(env_ids))

    def recv(self) -> tuple[Nest, Array, Array, Array, dict[str, Any], Array]:
        """Waits until some envs have finished their step, and returns all that have.

        Envs that share a worker and were sent together finish together.

        Returns:
            What `step` returns, for these envs only and always copied, and then their ids.
        """
        if not self._in_flight:
            raise NothingPendingError("recv needs a step in flight; call send")
        while self._pool.processes.receive(seconds=0):
            pass
        while not any(reply.arrived for _, reply in self._in_flight):
            self._pool.processes.receive()
        arrived = [(ids, reply) for ids, reply in self._in_flight if reply.arrived]
        env_ids = np.sort(np.concatenate([ids for ids, _ in arrived]))
        infos = [info for ids, reply in arrived for info in self._infos_of(ids, reply)]
        self._in_flight = [(ids, reply) for ids, reply in self._in_flight if not reply.arrived]
        arrays = self._pool.arrays
        return (
            take(arrays["observation"], env_ids),
            arrays["reward"][env_ids],
            arrays["terminated"][env_ids],
            arrays["truncated"][env_ids],
            map_arrays(lambda values: values[env_ids], batch_infos(infos, self.num_envs)),
            env_ids,
        )

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """For each env, the result of its method `name`, or the attribute if it is no method."""
        return self._pool.each("call", name, args, kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Starts a `call`."""
        self._require_idle("call_async")
        self._pending = _Pending("call", self._pool.start_each("call", name, args, kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The results of `call_async`. `timeout` is as in `step_wait`."""
        return self._pool.results_of(self._take_pending("call", timeout))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """``call(name)``, as in gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env: from a list or tuple with one value each, or to one."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InvalidValueError(f"expected {self.num_envs} values, got {len(values)}")
        self._pool.each("set_attr", name, list(values))

    def env_is_wrapped(self, wrapper_class: type) -> tuple[bool, ...]:
        """For each env, whether one of its wrappers is a `wrapper_class`."""
        return self._pool.each("is_wrapped", wrapper_class)

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self._pool.each("render")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    def close_extras(self, timeout: float | None = GRACE_SECONDS, terminate: bool = False) -> None:
        """`close` closes every env, and ends by force the workers that take over `timeout` s.

        With a `timeout` of None it waits as long as they take, and with `terminate` not at all.
        """
        seconds = 0.0 if terminate else as_timeout(timeout)
        self._pool.processes.close(math.inf if seconds is None else seconds)

    def _start_reset(
        self, seed: int | Sequence[int | None] | None, options: dict[str, Any] | None
    ) -> list[Reply]:
        seeds = self._seeds(seed)
        mask = np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = np.asarray(options.pop("reset_mask"))
            if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
                raise InvalidValueError(
                    f"reset_mask must be {self.num_envs} bools, at least one true; got {mask!r}"
                )
        replies = self._pool.start_reset(seeds, mask, options)
        self._pending = None
        self._never_reset -= set(np.flatnonzero(mask).tolist())
        self._in_flight = [(ids[~mask[ids]], reply) for ids, reply in self._in_flight]
        self._in_flight = [(ids, reply) for ids, reply in self._in_flight if ids.size]
        return replies

    def _finish_reset(self, replies: list[Reply]) -> tuple[Nest, dict[str, Any]]:
        answers = self._pool.processes.wait(replies)
        infos = [info for answer in answers for info in unpickle(answer)]
        return self._observations(), batch_infos(infos, self.num_envs)

    def _require_idle(self, caller: str) -> None:
        self._pool.processes.require_open()
        if self._pending or self._in_flight:
            name = self._pending.name if self._pending else "step"
            raise AlreadyPendingError(
                f"a {name} is in flight: call {name}_wait before {caller}", name
            )

    def _take_pending(self, name: str, timeout: float | None) -> list[Reply]:
        """Waits for the request that ``<name>_async`` started, and gives its replies."""
        self._pool.processes.require_open()
        if self._pending is None or self._pending.name != name:
            raise NothingPendingError(
                f"{name}_wait needs a {name} in flight; call {name}_async", name
            )
        replies = self._pending.replies
        self._require_arrival(name, replies, timeout)
        self._pool.processes.arrive_within(replies, math.inf)  # so Ctrl-C leaves it pending
        self._pending = None
        return replies

    def _require_arrival(self, name: str, replies: list[Reply], timeout: float | None) -> None:
        seconds = as_timeout(timeout)
        if seconds is not None and not self._pool.processes.arrive_within(replies, seconds):
            raise EnvTimeoutError(
                f"the {name} did not finish in {seconds:g} s: call {name}_wait again, or close"
            )

    def _send(self, actions: Nest, group: Group) -> None:
        ids = group.env_ids
        arrays = self._pool.arrays
        self._pool.processes.require_open()
        if self._pending:
            self._require_idle("the next step")
        if self._in_flight:
            in_flight = np.concatenate([own for own, _ in self._in_flight])
            if busy := set(in_flight.tolist()) & set(ids.tolist()):
                raise AlreadyPendingError(f"envs {sorted(busy)} already have a step in flight")
        if self._never_reset:
            _refuse(self._never_reset & set(ids.tolist()), "need a reset before their first step")
        if self.autoreset_mode is AutoresetMode.DISABLED:
            ended = ids[arrays["terminated"][ids] | arrays["truncated"][ids]]
            _refuse(set(ended.tolist()), "have ended and need a reset, since autoreset is disabled")
        self._in_flight += zip(group.parts, self._pool.send(actions, group), strict=True)

    def _seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        given = range(seed, seed + self.num_envs) if isinstance(seed, int | np.integer) else seed
        try:
            seeds = [None if one is None else operator.index(one) for one in given]
        except TypeError:
            seeds = []
        if len(seeds) != self.num_envs or any(one and one < 0 for one in seeds):
            raise InvalidValueError(
                f"seed must be None, an int >= 0, or {self.num_envs} of those; got {seed!r}"
            )
        return seeds

    def _observations(self) -> Nest:
        copy = np.ndarray.copy if self.copy else np.asarray
        return map_arrays(copy, self._pool.arrays["observation"])

    def _infos_of(self, env_ids: Array, reply: Reply) -> EnvInfos:
        """The infos of `env_ids` in `reply`. It may also hold those of envs reset since then."""
        wanted = set(env_ids.tolist())
        return [(env_id, info) for env_id, info in unpickle(reply.value) if env_id in wanted]


def _refuse(env_ids: set[int], reason: str) -> None:
    if env_ids:
        raise StateError(f"envs {sorted(env_ids)} {reason}")
