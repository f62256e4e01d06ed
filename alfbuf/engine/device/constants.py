"""A cache of the small tensors that calls need again and again."""

import collections
import contextvars
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from alfbuf.engine.plan import Setting
from alfbuf.errors import UnsupportedError
from alfbuf.store import tensors
from alfbuf.system.streams import Streams

# This is true during a call from a compiled graph. Before torch.compile captures such a graph, it
# runs it once with memory that no tensor may outlive, so nothing made then may be cached.
IN_COMPILED_GRAPH = contextvars.ContextVar("in_compiled_graph", default=False)


class Constants:
    """Makes each small tensor once. It never frees one, since a CUDA graph may hold its address.

    A replayed graph runs no Python. So a tensor that depends on a setting is filled again, in
    place, whenever that setting is assigned.

    Attributes:
        device: The device of the tensors.
        real: The widest floating dtype that the device has.
    """

    def __init__(self, device: torch.device, streams: Streams) -> None:
        self.device = device
        self.real = tensors.widest_float(device)
        self._streams = streams
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self._callbacks: dict[Hashable, list[Callable[[], object]]] = collections.defaultdict(list)

    def scalar(self, value: float, dtype: torch.dtype) -> torch.Tensor:
        """Returns `value` as ``[1]``. With that axis, its dtype counts in type promotion."""
        return self._cached(
            (value, dtype), lambda: torch.full((1,), value, dtype=dtype, device=self.device)
        )

    def arange(self, count: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Returns the numbers from 0 up to `count`."""
        return self.prefix(
            dtype, count, lambda size: torch.arange(size, dtype=dtype, device=self.device)
        )

    def prefix(
        self, name: Hashable, count: int, make: Callable[[int], torch.Tensor]
    ) -> torch.Tensor:
        """Returns the first `count` values of the endless sequence whose first n are ``make(n)``.

        Only lengths that are powers of 2 are cached, so that few tensors serve every `count`.
        """
        size = 1 << max(count - 1, 0).bit_length()
        return self._cached((name, size), lambda: make(size))[:count]

    def scratch(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Returns a `real` tensor that any call may write to. It is zero where none has written."""
        return self._cached(
            ("scratch", shape), lambda: tensors.zeros_on(self.device, shape, self.real)
        )

    def integers(self, values: Sequence[int]) -> torch.Tensor:
        """Returns a range or a tuple as an int64 tensor."""
        if not isinstance(values, range):
            return self.uploaded(values, torch.int64)
        if values.start >= 0 and values.step == 1:
            return self.arange(values.stop)[values.start :]
        return self._cached(
            values, lambda: torch.arange(values.start, values.stop, values.step, device=self.device)
        )

    def uploaded(self, values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
        """Returns a tuple as a tensor. The first use of each tuple cannot be captured."""
        key = ("uploaded", values, dtype)
        if key not in self._tensors:
            self._refuse_capture()
            self._tensors[key] = tensors.upload(np.array(values), dtype, self.device)
        return self._tensors[key]

    def setting(self, setting: Setting, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns the value of `setting` as ``[1]``. The default dtype is `real`."""
        return self._tracking(setting, _value_of, dtype or self.real)

    def discounts(self, gamma: Setting, most_steps: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns ``gamma ** n`` for each n from 0 to `most_steps`, but with 0 for n = 0."""
        return self._tracking(gamma, _discounts_of, most_steps, self.real, dtype)

    def powers(self, gamma: Setting, count: int) -> torch.Tensor:
        """Returns ``gamma ** n`` for each n from 0 up to `count`, as `real`."""
        return self._tracking(gamma, _powers_of, count, self.real)

    def on_assignment(self, setting: Setting, callback: Callable[[], object]) -> None:
        """Registers a function that the engine calls after each assignment to `setting`."""
        self._callbacks[_key_of(setting)].append(callback)

    def callbacks_for(self, setting: Setting) -> list[Callable[[], object]]:
        """Returns the functions that `on_assignment` has registered for `setting`."""
        return self._callbacks.get(_key_of(setting), [])

    def may_cache(self) -> bool:
        """Says whether a tensor made now can serve later calls. In a capture, it has no values."""
        return not (self._streams.is_capturing() or IN_COMPILED_GRAPH.get())

    def _tracking(
        self, setting: Setting, make: Callable[..., torch.Tensor], *arguments: Hashable
    ) -> torch.Tensor:
        """Returns ``make(setting, device, *arguments)``, which each assignment fills again."""
        key = (_key_of(setting), make, arguments)
        if key not in self._tensors:
            self._refuse_capture()
            compute = functools.partial(make, setting, self.device, *arguments)
            with torch.inference_mode(False):
                tensor = compute()
            self.on_assignment(setting, lambda: tensor.copy_(compute()))
            self._tensors[key] = tensor
        return self._tensors[key]

    def _cached(self, key: Hashable, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        if key in self._tensors:
            return self._tensors[key]
        tensor = make()
        if self.may_cache():
            self._tensors[key] = tensor
        return tensor

    def _refuse_capture(self) -> None:
        if self._streams.is_capturing():
            raise UnsupportedError(
                "a CUDA graph can capture only a kind of batch that was drawn once before: "
                "make the same call outside the graph first"
            )


def _key_of(setting: Setting) -> Hashable:
    """Returns a key that tells settings apart by the identity of their owners."""
    return id(setting.owner), setting.name


def _value_of(setting: Setting, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    value = getattr(setting.owner, setting.name)  # `Setting.value` would make an int a float.
    return torch.full((1,), value, dtype=dtype, device=device)


def _powers_of(gamma: Setting, device: torch.device, count: int, real: torch.dtype) -> torch.Tensor:
    return torch.pow(gamma.value, torch.arange(count, dtype=real, device=device))


def _discounts_of(
    gamma: Setting, device: torch.device, most_steps: int, real: torch.dtype, dtype: torch.dtype
) -> torch.Tensor:
    discounts = _powers_of(gamma, device, most_steps + 1, real)
    discounts[:1].zero_()
    return discounts.to(dtype)
