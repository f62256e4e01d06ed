"""Everything that alfbuf asks of Ray: objects in processes on chosen nodes, and stored values."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

import torch

from alfbuf.envs.sending import shared_objects_in
from alfbuf.errors import AlfbufError, StateError, UnsupportedError, WorkerError
from alfbuf.extras import needs_extra

Result = TypeVar("Result")
# Names a value in Ray's object store. It is Ray's reference in a list, since Ray would fetch the
# value of a bare reference before each call that it is passed to.
StoredValue: TypeAlias = list[object]


class NoAnswerError(Exception):
    """A process did not answer, but may still be alive."""


class ProcessDiedError(NoAnswerError):
    """A process has ended, or its node has."""


def import_ray() -> Any:
    """Returns the module ``ray``, or raises an error that says how to install it."""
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
    # are on macOS and Windows. This process has read that switch into a constant already, and the
    # processes that Ray starts will read it from the environment, so both are set.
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
    """Whether `thread` is one that Ray runs for itself in every process that uses it."""
    if thread.name.startswith("ray_"):
        return True
    gc_module = sys.modules.get("ray._private.gc_collect_manager")
    return gc_module is not None and isinstance(thread, gc_module.PythonGCThread)


def require_nothing_shared(name: str, value: object) -> None:
    """Raises if `value` holds something that only the processes of one machine can share."""
    found = shared_objects_in(value)
    if found:
        raise UnsupportedError(
            f"{name} holds a shared {type(found[0]).__name__}, and a Ray actor would get only a "
            "copy of it. Leave it out, or make it where it is used. If a copy of a tensor is what "
            "you mean, pass tensor.clone()"
        )


def nodes() -> list[str]:
    """Returns the ids of the live nodes that offer CPUs, or of all live nodes if none does."""
    ray = import_ray()
    if not ray.is_initialized():  # Otherwise Ray would start a cluster of its own accord.
        raise StateError("Ray is not running: call ray.init() first")
    alive = [node for node in ray.nodes() if node["Alive"]]
    with_cpus = [node for node in alive if node["Resources"].get("CPU")]
    return [node["NodeID"] for node in with_cpus or alive]


def put(value: object) -> StoredValue:
    """Puts `value` into Ray's object store. Sending the result does not send the value."""
    return [import_ray().put(value)]


def get(stored: StoredValue) -> Any:
    """Fetches a value that `put` has stored, in any process of the cluster."""
    return import_ray().get(stored[0])


class Remote:
    """Makes the object ``make(*arguments)`` in a new process on `node`, and calls its methods.

    One caller's calls run one at a time, in order. If `make` raises, the first call does.
    """

    def __init__(self, node: str, make: Callable[..., object], *arguments: object) -> None:
        strategies = import_ray().util.scheduling_strategies
        # No CPU is reserved, so that a small cluster is slow rather than stuck. The affinity is
        # hard, because Ray ignores a soft one for an actor that reserves nothing.
        on_node = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        actor_class = _ray_actor_class().options(num_cpus=0, scheduling_strategy=on_node)
        self._handle = actor_class.remote(sys.path, put((make, arguments)))
        self._session = _current_session()

    def call(self, method: str, *arguments: object) -> Future[Any]:
        """Starts a call of `method`, and returns at once. `result` reads the future."""
        if self._session != _current_session():
            raise StateError(
                "Ray was shut down, and the shards and actors ended with it: make new ones"
            )
        future: Future[Any] = self._handle.call.remote(method, arguments).future()
        return future

    def kill(self) -> None:
        """Ends the process, unless it has already ended with Ray."""
        if self._session == _current_session():
            import_ray().kill(self._handle)


def _current_session() -> tuple[str, str] | None:
    """Returns a value that identifies the latest ``ray.init``, or None if Ray is not running.

    The handle of a Ray actor works only in the session in which it was made.
    """
    ray = import_ray()
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_session_name(), context.get_job_id()


def result(future: Future[Result], timeout: float) -> Result:
    """Waits up to `timeout` seconds for a `Remote.call`, and returns what the method returned.

    Raises:
        NoAnswerError: if there is no answer. It is a `ProcessDiedError` if there never will be
            one. Its message is a predicate, such as "died (...)", to put after the process's name.
        AlfbufError: if the method raised one. Any other error of the method becomes a
            `WorkerError` with its traceback.
    """
    try:
        error = future.exception(max(timeout, 0))
    except TimeoutError:
        raise NoAnswerError("gave no answer in time") from None
    if error is None:
        return future.result()
    ray_errors = import_ray().exceptions
    if isinstance(error, ray_errors.RayTaskError):
        cause = error.cause
        raise cause if isinstance(cause, AlfbufError) else WorkerError(str(error))
    if isinstance(error, ray_errors.OutOfMemoryError):
        raise ProcessDiedError("died (Ray killed it, because its node was short of memory)")
    # Ray gives a death the class of its cause, and these have no base class of their own.
    death_classes = (
        ray_errors.ActorDiedError,
        ray_errors.ActorUnschedulableError,
        ray_errors.NodeDiedError,
        ray_errors.RuntimeEnvSetupError,
        ray_errors.WorkerCrashedError,
    )
    if isinstance(error, death_classes):
        last_line = str(error).strip().rpartition("\n")[2].strip()
        raise ProcessDiedError(f"died ({last_line or type(error).__name__})")
    raise NoAnswerError(f"cannot be reached ({type(error).__name__})")


class _RayActor:
    """The Ray actor behind a `Remote`. It makes its object at the first call."""

    def __init__(self, import_paths: list[str], make_and_arguments: StoredValue) -> None:
        # multiprocessing does this too. It lets the modules beside a user's config be imported.
        sys.path.extend(path for path in import_paths if path not in sys.path)
        torch.set_num_threads(1)
        self._make_and_arguments = make_and_arguments
        self._object: object = None

    def call(self, method: str, arguments: tuple[object, ...]) -> object:
        try:
            if self._object is None:
                make, make_arguments = get(self._make_and_arguments)
                self._object = make(*make_arguments)
            return getattr(self._object, method)(*arguments)
        except AlfbufError:
            raise
        except Exception:  # It is sent as text, since a user's error may not survive pickling.
            raise WorkerError(traceback.format_exc()) from None


@functools.cache
def _ray_actor_class() -> Any:
    return import_ray().remote(enable_task_events=False)(_RayActor)
