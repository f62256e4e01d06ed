"""Sending a user's functions and objects to another process, so that what is shared stays shared.

cloudpickle can send a lambda, but copies a shared buffer that the lambda uses. multiprocessing
sends the buffer itself, but no lambda. The pickler here does both.
"""

import contextlib
import copyreg
import functools
import io
import pickle
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

import cloudpickle
import torch

from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.system.memory import SharedMemory

Content = TypeVar("Content")

# multiprocessing's way with these is worse than cloudpickle's: it looks a method up by name, and
# moves every tensor into shared memory.
_LEFT_TO_CLOUDPICKLE = (
    types.MethodType,
    functools.partial,
    torch.Tensor,
    torch.TypedStorage,
    torch.UntypedStorage,
)
_MODULES_OF_SHARED_OBJECTS = {
    "multiprocessing.connection",
    "multiprocessing.queues",
    "multiprocessing.sharedctypes",
    "multiprocessing.synchronize",
}


def dumps(value: object) -> bytes:
    """`value`, for one other process on this machine to read with ``pickle.loads``, once."""
    stream = io.BytesIO()
    _SharingPickler(stream).dump(value)
    return stream.getvalue()


class Parcel(Generic[Content]):
    """An argument of a new process, which goes through `dumps` unless the process is forked.

    Put all that may hold the same shared object into one parcel, since a process cannot be given
    one file descriptor twice.
    """

    def __init__(self, content: Content) -> None:
        self.content = content

    def __getstate__(self) -> bytes:
        return dumps(self.content)

    def __setstate__(self, pickled: bytes) -> None:
        self.content = pickle.loads(pickled)


def shared_objects_in(value: object) -> list[object]:
    """The shared buffers, tensors, locks and the like that cloudpickle would reach from `value`."""
    finder = _Finder()
    # `value` may never have to be pickled. If it has to be, the error comes then.
    with contextlib.suppress(Exception):
        finder.dump(value)
    return finder.found


def is_shared_buffer(value: object) -> bool:
    return isinstance(value, RingBuffer) and value.is_shared


def _is_shared_tensor(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_cpu and value.layout is torch.strided and value.untyped_storage().is_shared()


class _SharingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self._reducers = {
            kind: reducer
            for kind, reducer in ForkingPickler(stream).dispatch_table.items()
            if reducer is not copyreg.dispatch_table.get(kind)
            and not issubclass(kind, _LEFT_TO_CLOUDPICKLE)
        }

    def reducer_override(self, value: object) -> Any:
        if reducer := self._reducers.get(type(value)):
            return reducer(value)
        if _is_shared_tensor(value):
            return pickle.loads, (bytes(ForkingPickler.dumps(value)),)
        return super().reducer_override(value)


class _Finder(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[object] = []

    def persistent_id(self, value: object) -> bool | None:
        """True for an object that need not be looked into."""
        module = str(type(value).__module__)
        if (
            is_shared_buffer(value)
            or _is_shared_tensor(value)
            or isinstance(value, SharedMemory)
            or module in _MODULES_OF_SHARED_OBJECTS
        ):
            self.found.append(value)
            return True
        # Pickling a tensor would copy it, and pickling one of Ray's references would pin it.
        return isinstance(value, torch.Tensor) or module.startswith("ray.") or None
