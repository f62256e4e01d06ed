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

from alfbuf.envs.arrays import copy_rows, map_arrays
from alfbuf.envs.child_process import GRACE_SECONDS
from alfbuf.envs.errors import AlreadyPendingError, EnvTimeoutError, NothingPendingError
from alfbuf.envs.infos import EnvInfos, batch_infos, unpickle_infos
from alfbuf.envs.pool import EnvGroup, EnvPool, as_factories
from alfbuf.envs.processes import Reply
from alfbuf.envs.runners import Seeds
from alfbuf.errors import InvalidValueError, StateError
from alfbuf.nest.structure import Nest
from alfbuf.store.inputs import as_timeout
from alfbuf.system.memory import Array
from alfbuf.typing import Integers


class _PendingRequest(NamedTuple):
    """A request whose results the user has not taken yet. Its `name` is "reset" or "call"."""

    name: str
    replies: list[Reply]


class SharedVectorEnv(VectorEnv[Any, Any, Any]):
    """A vector env whose envs step in worker processes, several in each, through shared memory.

    It gives the same values as gymnasium's ``SyncVectorEnv``, and has the methods of its
    ``AsyncVectorEnv``. If an env raises in `step` or `reset`, or its process ends, the call raises
    a `WorkerError`. If an env hangs, the call raises a `WaitTimeoutError`. Both errors name the
    env, and close the vector env.

    Args:
        env_fns: functions that each return an env, a vector env with the same autoreset mode, or
            a PettingZoo parallel env, whose agents each count as one env. All envs must have equal
            spaces, of a fixed size.
        num_workers: the number of processes. By default there is one for each CPU of
            `cpu_affinity`, or else for each usable core. There is at most one for each function.
            With 0 the envs step in this process, and `timeout` does not apply.
        autoreset_mode: a ``gymnasium.vector.AutoresetMode``, or its value.
        context: a start method or a multiprocessing context; by default multiprocessing's.
        timeout: the seconds that a worker may take for one request, or None for no limit.
        cpu_affinity: the CPUs to pin the workers to, one each, in turn.
        copy: if false, the observations that `reset` and `step` return are views, which the next
            call overwrites.

    Raises:
        InvalidValueError: if an argument is out of range, or the envs' spaces differ or have no
            fixed size.
        WorkerError: if one of `env_fns` raises, or returns something that cannot be used.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], object]],
        num_workers: int | None = None,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        context: str | BaseContext | None = None,
        timeout: float | None = 300.0,
        cpu_affinity: Sequence[int] | None = None,
        copy: bool = True,
    ) -> None:
        self.autoreset_mode = _as_autoreset_mode(autoreset_mode)
        self.copy = copy
        self.env_fns = as_factories("env_fns", env_fns)
        self._pool = EnvPool(
            self.env_fns, num_workers, self.autoreset_mode, context, timeout, cpu_affinity
        )
        self._workers = self._pool.workers
        self.num_envs = self._pool.num_envs
        self.num_workers = self._pool.num_workers

        description = self._pool.description
        self.single_observation_space = description.observation_space
        self.single_action_space = description.action_space
        self.observation_space = batch_space(description.observation_space, self.num_envs)
        self.action_space = batch_space(description.action_space, self.num_envs)
        if description.reward_shape:
            self.single_reward_space = Box(-np.inf, np.inf, description.reward_shape, np.float64)
        self.metadata = {**description.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = description.render_mode

        # A step is "in flight" from its start until the user takes its results. Each pair here is
        # one worker's part of such a step: the ids of the envs, and the worker's reply.
        self._steps_in_flight: list[tuple[Array, Reply]] = []
        self._pending: _PendingRequest | None = None
        self._envs_never_reset = set(range(self.num_envs))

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
        """Resets all envs, or some of them. Steps in flight of the envs that are reset are dropped.

        Args:
            seed: a seed or None for each env, or an int, which gives env ``i`` ``seed + i``.
            options: passed to each env's ``reset``. The key ``"reset_mask"`` is not passed on. It
                holds a bool array ``[envs]``, which is true for the envs to reset.

        Returns:
            The observations ``[envs, ...]`` of all envs, and the batched infos of the reset ones.

        Raises:
            InvalidValueError: if `seed` or the mask is malformed, or the mask chooses no env.
        """
        return self._finish_reset(self._start_reset(seed, options))

    def reset_async(
        self,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Starts a `reset` with `seed` and `options`. `reset_wait` returns its results.

        Raises:
            StateError: if a step, a reset or a call is in flight.
        """
        self._require_idle("reset_async")
        self._pending = _PendingRequest("reset", self._start_reset(seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Nest, dict[str, Any]]:
        """Waits for `reset_async`, and returns what `reset` does.

        `timeout` and the errors are as in `step_wait`.
        """
        return self._finish_reset(self._wait_for_pending("reset", timeout))

    def step(self, actions: Nest) -> tuple[Nest, Array, Array, Array, dict[str, Any]]:
        """Steps every env.

        Args:
            actions: ``[envs, ...]``. They are converted to the dtypes of the action space.

        Returns:
            The observations ``[envs, ...]``, the float64 rewards ``[envs, *reward_shape]``, the
            bools `terminated` and `truncated` ``[envs]``, and the batched infos.

        Raises:
            StateError: if an env needs a reset first, or another request is in flight.
            ShapeError: if the actions do not have the shape of the action space.
        """
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Nest) -> None:
        """Starts a `step` with `actions`. `step_wait` returns its results."""
        self._start_step(actions, self._pool.all_envs)

    def step_wait(
        self, timeout: float | None = None
    ) -> tuple[Nest, Array, Array, Array, dict[str, Any]]:
        """Waits for `step_async`, and returns what `step` does.

        Args:
            timeout: the most seconds to wait. With None, only the vector env's own timeout holds.

        Raises:
            WaitTimeoutError: if the results do not come in `timeout` seconds. It is also a
                ``multiprocessing.TimeoutError``. The step stays in flight, so you can wait again.
            StateError: if no step of every env is in flight.
        """
        self._workers.require_open()
        num_envs_in_flight = sum([len(ids) for ids, _ in self._steps_in_flight])
        if num_envs_in_flight != self.num_envs:
            raise NothingPendingError(
                "step_wait needs a step of every env in flight; call step_async"
            )
        replies = [reply for _, reply in self._steps_in_flight]
        self._require_arrival("step", replies, timeout)
        infos = self._wait_for_infos(replies)
        self._steps_in_flight = []
        arrays = self._pool.arrays
        return (
            self._observations(),
            arrays["reward"].copy(),
            arrays["terminated"].copy(),
            arrays["truncated"].copy(),
            batch_infos(infos, self.num_envs),
        )

    def send(self, actions: Nest, env_ids: Integers | None = None) -> None:
        """Starts a step of some envs. `recv` returns the results.

        Args:
            actions: ``[len(env_ids), ...]``.
            env_ids: distinct ids; by default all. Of the envs that one of `env_fns` made, they
                must include all or none.

        Raises:
            StateError: if one of the envs needs a reset first, or already has a step in flight.
        """
        group = self._pool.all_envs if env_ids is None else self._pool.make_group(env_ids)
        self._start_step(actions, group)

    def recv(self) -> tuple[Nest, Array, Array, Array, dict[str, Any], Array]:
        """Waits until some envs have finished their step, and returns the results of all that have.

        Envs that share a worker and were sent together finish together.

        Returns:
            What `step` returns, for these envs only and always copied, and then their sorted ids.

        Raises:
            StateError: if no step is in flight.
        """
        if not self._steps_in_flight:
            raise NothingPendingError("recv needs a step in flight; call send")
        while self._workers.receive(seconds=0):
            pass
        while not any(reply.arrived for _, reply in self._steps_in_flight):
            self._workers.receive()

        finished = [(ids, reply) for ids, reply in self._steps_in_flight if reply.arrived]
        unfinished = [(ids, reply) for ids, reply in self._steps_in_flight if not reply.arrived]
        env_ids = np.sort(np.concatenate([ids for ids, _ in finished]))
        infos = [info for ids, reply in finished for info in _infos_of(ids, reply)]
        self._steps_in_flight = unfinished
        arrays = self._pool.arrays
        return (
            copy_rows(arrays["observation"], env_ids),
            arrays["reward"][env_ids],
            arrays["terminated"][env_ids],
            arrays["truncated"][env_ids],
            map_arrays(lambda values: values[env_ids], batch_infos(infos, self.num_envs)),
            env_ids,
        )

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Calls a method of every env.

        Args:
            name: the method's name. An attribute that is not callable is returned as it is.
            *args: the method's positional arguments.
            **kwargs: the method's keyword arguments.

        Returns:
            One result for each env.

        Raises:
            WorkerError: if an env raises. The vector env stays open.
        """
        return self._pool.call("call", name, args, kwargs)

    def call_async(self, name: str, /, *args: object, **kwargs: object) -> None:
        """Starts a `call` of the method `name`. `call_wait` returns its results.

        Raises:
            StateError: if a step, a reset or a call is in flight.
        """
        self._require_idle("call_async")
        self._pending = _PendingRequest("call", self._pool.start_call("call", name, args, kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Waits for `call_async`, and returns what `call` does.

        `timeout` and the errors are as in `step_wait`.
        """
        return self._pool.finish_call(self._wait_for_pending("call", timeout))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns each env's attribute `name`. As in gymnasium, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Sets an attribute of every env.

        Args:
            name: the attribute's name.
            values: a list or tuple with a value for each env. Anything else is given to all envs.

        Raises:
            InvalidValueError: if the list or tuple has another length.
            WorkerError: if an env refuses the value. The vector env stays open.
        """
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InvalidValueError(f"expected {self.num_envs} values, got {len(values)}")
        self._pool.call("set_attr", name, list(values))

    def env_is_wrapped(self, wrapper_class: type) -> tuple[bool, ...]:
        """Returns for each env whether one of its wrappers is an instance of `wrapper_class`."""
        return self._pool.call("is_wrapped", wrapper_class)

    def render(self) -> tuple[Any, ...]:
        """Returns each env's frame."""
        return self._pool.call("render")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    def close_extras(self, timeout: float | None = GRACE_SECONDS, terminate: bool = False) -> None:
        """Closes every env and ends the workers. `close` calls it, and takes the same arguments.

        Args:
            timeout: the seconds that the workers get to close their envs, before they are ended by
                force. With None they may take any time.
            terminate: whether to end the workers by force at once.
        """
        seconds = 0.0 if terminate else as_timeout(timeout)
        self._workers.close(math.inf if seconds is None else seconds)

    def _start_reset(
        self, seed: int | Sequence[int | None] | None, options: dict[str, Any] | None
    ) -> list[Reply]:
        seeds = _seed_of_each_env(seed, self.num_envs)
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
        self._envs_never_reset -= set(np.flatnonzero(mask).tolist())
        self._drop_steps_in_flight(mask)
        return replies

    def _drop_steps_in_flight(self, mask: Array) -> None:
        """Forgets the steps in flight of the envs where `mask` is true."""
        kept = []
        for ids, reply in self._steps_in_flight:
            kept_ids = ids[~mask[ids]]
            if kept_ids.size:
                kept.append((kept_ids, reply))
        self._steps_in_flight = kept

    def _finish_reset(self, replies: list[Reply]) -> tuple[Nest, dict[str, Any]]:
        infos = self._wait_for_infos(replies)
        return self._observations(), batch_infos(infos, self.num_envs)

    def _start_step(self, actions: Nest, group: EnvGroup) -> None:
        """Raises unless all of the group's envs may step now, and then starts their step."""
        ids = group.env_ids
        self._workers.require_open()
        if self._pending:
            self._require_idle("the next step")
        if self._steps_in_flight:
            in_flight = np.concatenate([stepping for stepping, _ in self._steps_in_flight])
            busy = set(in_flight.tolist()) & set(ids.tolist())
            if busy:
                raise AlreadyPendingError(f"envs {sorted(busy)} already have a step in flight")
        if self._envs_never_reset:
            never_reset = self._envs_never_reset & set(ids.tolist())
            if never_reset:
                raise StateError(f"envs {sorted(never_reset)} need a reset before their first step")
        if self.autoreset_mode is AutoresetMode.DISABLED:
            ended = ids[self._pool.has_ended(ids)].tolist()
            if ended:
                raise StateError(
                    f"envs {sorted(ended)} have ended and need a reset, since autoreset is disabled"
                )
        replies = self._pool.start_step(actions, group)
        self._steps_in_flight += zip(group.env_ids_by_request, replies, strict=True)

    def _require_idle(self, caller: str) -> None:
        """Raises if a step, a reset or a call is in flight. The message names `caller`."""
        self._workers.require_open()
        if self._pending or self._steps_in_flight:
            name = self._pending.name if self._pending else "step"
            raise AlreadyPendingError(
                f"a {name} is in flight: call {name}_wait before {caller}", name
            )

    def _wait_for_pending(self, name: str, timeout: float | None) -> list[Reply]:
        """Waits for the request that ``<name>_async`` started, and returns its replies."""
        self._workers.require_open()
        if self._pending is None or self._pending.name != name:
            raise NothingPendingError(
                f"{name}_wait needs a {name} in flight; call {name}_async", name
            )
        replies = self._pending.replies
        self._require_arrival(name, replies, timeout)
        # All waiting is done before the request is forgotten, so Ctrl-C leaves it pending.
        self._workers.wait_for_arrival(replies, math.inf)
        self._pending = None
        return replies

    def _require_arrival(self, name: str, replies: list[Reply], timeout: float | None) -> None:
        """Raises unless `replies` arrive within `timeout`. With None, it returns at once."""
        seconds = as_timeout(timeout)
        if seconds is not None and not self._workers.wait_for_arrival(replies, seconds):
            raise EnvTimeoutError(
                f"the {name} did not finish in {seconds:g} s: call {name}_wait again, or close"
            )

    def _wait_for_infos(self, replies: list[Reply]) -> EnvInfos:
        """Waits for the replies to a step or a reset, and returns the infos in them."""
        infos: EnvInfos = []
        for pickled_infos in self._workers.wait(replies):
            if pickled_infos:
                infos += unpickle_infos(pickled_infos)
        return infos

    def _observations(self) -> Nest:
        copy_or_view = np.ndarray.copy if self.copy else np.asarray
        return map_arrays(copy_or_view, self._pool.arrays["observation"])


def _as_autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InvalidValueError(
            f"autoreset_mode must be a gymnasium.vector.AutoresetMode, got {mode!r}"
        ) from None


def _seed_of_each_env(seed: int | Sequence[int | None] | None, num_envs: int) -> Seeds:
    """Checks the `seed` argument of a reset, and returns a seed or None for each env."""
    if seed is None:
        return [None] * num_envs
    given = range(seed, seed + num_envs) if isinstance(seed, int | np.integer) else seed
    try:
        seeds = [None if each is None else operator.index(each) for each in given]
    except TypeError:
        seeds = []
    if len(seeds) != num_envs or any(each is not None and each < 0 for each in seeds):
        raise InvalidValueError(
            f"seed must be None, an int >= 0, or {num_envs} of those; got {seed!r}"
        )
    return seeds


def _infos_of(env_ids: Array, reply: Reply) -> EnvInfos:
    """Returns the infos of `env_ids` from a reply, which may also cover envs reset since then."""
    wanted = set(env_ids.tolist())
    return [(env_id, info) for env_id, info in unpickle_infos(reply.results) if env_id in wanted]
