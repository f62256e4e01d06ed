"""Sending a user's functions and objects to another process, so that what is shared stays shared.

cloudpickle can send a lambda, but it copies a shared buffer that the lambda uses. multiprocessing
sends the buffer itself, but cannot send a lambda. The pickler here does both.
"""

import contextlib
import copyreg
import functools
import io
import multiprocessing.connection
import pickle
import sys
import types
from multiprocessing.connection import Connection, Listener
from multiprocessing.queues import Queue, SimpleQueue
from multiprocessing.reduction import ForkingPickler
from multiprocessing.sharedctypes import SynchronizedBase
from multiprocessing.synchronize import Barrier, Condition, Event, SemLock
from typing import Generic, TypeVar

import cloudpickle
import torch

from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.system.memory import SharedMemory

Value = TypeVar("Value")

# multiprocessing pickles these worse than cloudpickle does: it looks a method up by its name, and
# it moves every tensor into shared memory.
_LEFT_TO_CLOUDPICKLE = (
    types.MethodType,
    functools.partial,
    torch.Tensor,
    torch.TypedStorage,
    torch.UntypedStorage,
)
# The objects of these classes are always shared between processes.
_SHARED_CLASSES: tuple[type, ...] = (
    SharedMemory,
    Connection,
    getattr(multiprocessing.connection, "PipeConnection", Connection),  # Only Windows has it.
    Listener,
    Queue,
    SimpleQueue,
    SynchronizedBase,
    Barrier,
    Condition,
    Event,
    SemLock,  # the base class of the locks and semaphores
)


def dumps(value: object) -> bytes:
    """Pickles `value`, for one other process on this machine to ``pickle.loads`` once."""
    stream = io.BytesIO()
    _SharingPickler(stream).dump(value)
    return stream.getvalue()


class ProcessArgument(Generic[Value]):
    """Wraps an argument of a new process, so that it is pickled by `dumps`. A fork pickles nothing.

    Put all values that may hold the same shared object into one `ProcessArgument`, since a process
    cannot be given one file descriptor twice.
    """

    def __init__(self, value: Value) -> None:
        self.value = value

    def __getstate__(self) -> bytes:
        return dumps(self.value)

    def __setstate__(self, pickled: bytes) -> None:
        self.value = pickle.loads(pickled)


def shared_objects_in(value: object) -> list[object]:
    """Returns the shared buffers, tensors, locks and the like that pickling `value` would reach."""
    finder = _SharedObjectFinder()
    # `value` may never have to be pickled. If it has to be, the error is raised then.
    with contextlib.suppress(Exception):
        finder.dump(value)
    return finder.found


def is_shared_buffer(value: object) -> bool:
    return isinstance(value, RingBuffer) and value.is_shared


def _is_shared_tensor(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_cpu and value.layout is torch.strided and value.untyped_storage().is_shared()


def _is_ray_handle(value: object) -> bool:
    """Whether `value` refers to an object, an actor or code that Ray keeps."""
    ray = sys.modules.get("ray")
    if ray is None:
        return False
    handle_classes = (
        ray.ObjectRef,
        ray.ObjectRefGenerator,
        ray.actor.ActorClass,
        ray.actor.ActorHandle,
        ray.remote_function.RemoteFunction,
    )
    return isinstance(value, handle_classes)


class _SharingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that pickles shared objects as multiprocessing does."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        # multiprocessing's table also holds a copy of pickle's ordinary reducers.
        self._multiprocessing_reducers = {
            value_type: reducer
            for value_type, reducer in ForkingPickler(stream).dispatch_table.items()
            if reducer is not copyreg.dispatch_table.get(value_type)
            and not issubclass(value_type, _LEFT_TO_CLOUDPICKLE)
        }

    def reducer_override(self, value: object) -> object:
        reducer = self._multiprocessing_reducers.get(type(value))
        if reducer is not None:
            return reducer(value)
        if _is_shared_tensor(value):
            return pickle.loads, (bytes(ForkingPickler.dumps(value)),)
        return super().reducer_override(value)


class _SharedObjectFinder(cloudpickle.Pickler):  # type: ignore[misc]
    """Walks through a value by pickling it, and lists the shared objects in `found`."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[object] = []

    def persistent_id(self, value: object) -> bool | None:
        """Sees every object. Returns None to have pickle look inside it, and True to skip it."""
        if (
            is_shared_buffer(value)
            or _is_shared_tensor(value)
            or isinstance(value, _SHARED_CLASSES)
        ):
            self.found.append(value)
            return True
        # Pickling a tensor would copy it. Pickling a handle would make Ray keep its target alive.
        if isinstance(value, torch.Tensor) or _is_ray_handle(value):
            return True
        return None
