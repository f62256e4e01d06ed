"""All that alfbuf asks of Ray: objects in processes on chosen nodes, and the object store."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from alfbuf.envs.sending import shared_objects_in
from alfbuf.errors import AlfbufError, StateError, UnsupportedError, WorkerError
from alfbuf.extras import needs_extra


class AwayError(Exception):
    """A process did not answer, but may still be alive."""


class DeadError(AwayError):
    """A process has ended, or its node has."""


def import_ray() -> Any:
    with needs_extra("ray"):
        import ray
    return ray


def start_on_this_machine() -> None:
    """Starts a Ray that listens only on loopback, and answers only clients that have its token."""
    ray = import_ray()
    from ray._private import ray_constants
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    if not is_token_auth_enabled():  # type: ignore[no-untyped-call, unused-ignore]
        raise StateError(
            "Ray's token authentication is off, so every user of this machine could run code as "
            "you: set RAY_AUTH_MODE=token, or start Ray yourself and give its address"
        )
    # Ray replaces a loopback address that it is given, unless clusters are switched off, as they
    # are on macOS and Windows. This process has read the switch already; Ray's own will read it.
    switch = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    variable_before = os.environ.get(switch)
    constant_before = ray_constants.ENABLE_RAY_CLUSTER
    os.environ[switch] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        ray.init("local", include_dashboard=False)
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = constant_before
        if variable_before is None:
            del os.environ[switch]
        else:
            os.environ[switch] = variable_before


def is_rays_thread(thread: threading.Thread) -> bool:
    return thread.name.startswith("ray_") or type(thread).__module__.startswith("ray.")


def require_nothing_shared(name: str, value: object) -> None:
    """Raises if `value` holds what only the processes of one machine can share."""
    if found := shared_objects_in(value):
        raise UnsupportedError(
            f"{name} holds a shared {type(found[0]).__name__}, and a Ray actor would get only a "
            "copy of it. Leave it out, or make it where it is used. If a copy of a tensor is what "
            "you mean, pass tensor.clone()"
        )


def nodes() -> list[str]:
    """The ids of the live nodes that offer CPUs; if none does, of all live nodes."""
    ray = import_ray()
    if not ray.is_initialized():  # or Ray would start a cluster of its own accord
        raise StateError("Ray is not running: call ray.init() first")
    live = [node for node in ray.nodes() if node["Alive"]]
    return [node["NodeID"] for node in [n for n in live if n["Resources"].get("CPU")] or live]


def put(value: Any) -> Any:
    """Stores `value`, and gives a ticket for `get`. Sending the ticket does not send the value."""
    return [import_ray().put(value)]  # Ray would resolve a bare reference before each call


def get(ticket: Any) -> Any:
    return import_ray().get(ticket[0])


class Remote:
    """The object that ``make(*arguments)`` returns, in a process of its own on `node`.

    One caller's calls run one at a time, in order. If `make` raises, the first call does.
    """

    def __init__(self, node: str, make: Callable[..., Any], *arguments: Any) -> None:
        strategies = import_ray().util.scheduling_strategies
        # No CPU is reserved, so that a small cluster is slow rather than stuck. The affinity is
        # hard, because Ray ignores a soft one for an actor that reserves nothing.
        place = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        host = _host_class().options(num_cpus=0, scheduling_strategy=place)
        self._handle = host.remote(sys.path, put((make, arguments)))
        self._session = _session()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Returns at once. Read the future with `result`."""
        if self._session != _session():
            raise StateError(
                "Ray was shut down, and the shards and actors ended with it: make new ones"
            )
        future: Future[Any] = self._handle.call.remote(method, arguments).future()
        return future

    def kill(self) -> None:
        if self._session == _session():
            import_ray().kill(self._handle)


def _session() -> tuple[str, str] | None:
    """Names the time from one ``ray.init`` to its ``ray.shutdown``, within which a handle works."""
    ray = import_ray()
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_session_name(), context.get_job_id()


def result(future: Future[Any], timeout: float) -> Any:
    """What a call gave.

    Raises:
        AwayError: if there is no answer; a `DeadError` if there never will be one.
        AlfbufError: the call's own, or a `WorkerError` with the traceback of any other error.
    """
    try:
        error = future.exception(max(timeout, 0))
    except TimeoutError:
        raise AwayError("gave no answer in time") from None
    if error is None:
        return future.result()
    kinds = import_ray().exceptions
    if isinstance(error, kinds.RayTaskError):
        cause = error.cause
        raise cause if isinstance(cause, AlfbufError) else WorkerError(str(error))
    if isinstance(error, kinds.OutOfMemoryError):
        raise DeadError("died (Ray killed it, because its node was short of memory)")
    # Ray gives a death the class of its cause, and these have no base class of their own.
    deaths = (
        kinds.ActorDiedError,
        kinds.ActorUnschedulableError,
        kinds.NodeDiedError,
        kinds.RuntimeEnvSetupError,
        kinds.WorkerCrashedError,
    )
    if isinstance(error, deaths):
        last_line = str(error).strip().rpartition("\n")[2].strip()
        raise DeadError(f"died ({last_line or type(error).__name__})")
    raise AwayError(f"cannot be reached ({type(error).__name__})")


class _Host:
    """The Ray actor behind a `Remote`. It makes its object at the first call."""

    def __init__(self, paths: list[str], recipe: Any) -> None:
        # As multiprocessing does, so that the modules beside a user's config can be imported.
        sys.path.extend(path for path in paths if path not in sys.path)
        torch.set_num_threads(1)
        self._recipe = recipe
        self._guest = None

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            if self._guest is None:
                make, given = get(self._recipe)
                self._guest = make(*given)
            return getattr(self._guest, method)(*arguments)
        except AlfbufError:
            raise
        except Exception:  # as text, since a user's error may not survive pickling
            raise WorkerError(traceback.format_exc()) from None


@functools.cache
def _host_class() -> Any:
    return import_ray().remote(enable_task_events=False)(_Host)
