"""Small tensors that calls need again and again, so that no call has to make them."""

import contextvars
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from alfbuf.engine.plan import Setting
from alfbuf.errors import UnsupportedError
from alfbuf.store import tensors
from alfbuf.system.streams import Streams

# Before torch.compile captures a graph, it runs it once with memory that no tensor may outlive.
IN_COMPILED_GRAPH = contextvars.ContextVar("in_compiled_graph", default=False)


class Constants:
    """It never frees a tensor, since a CUDA graph may hold its address.

    A replayed graph runs no Python. So a tensor that depends on a setting is filled again, in
    place, whenever that setting is assigned.

    Attributes:
        real: the widest floating dtype of the device.
    """

    def __init__(self, device: torch.device, streams: Streams) -> None:
        self.device = device
        self.real = tensors.widest_float(device)
        self._streams = streams
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self._followers: dict[tuple[int, str], list[Callable[[], object]]] = {}

    def scalar(self, value: float, dtype: torch.dtype) -> torch.Tensor:
        """``[1]``. With an axis, its dtype counts when torch picks that of a result."""
        return self._kept(
            (value, dtype), lambda: torch.full((1,), value, dtype=dtype, device=self.device)
        )

    def counting(self, count: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """The numbers from 0, ``[count]``."""
        return self.prefix(
            dtype, count, lambda size: torch.arange(size, dtype=dtype, device=self.device)
        )

    def prefix(
        self, name: Hashable, count: int, make: Callable[[int], torch.Tensor]
    ) -> torch.Tensor:
        """The first `count` values of an endless sequence, of which ``make(n)`` gives n."""
        size = 1 << max(count - 1, 0).bit_length()
        return self._kept((name, size), lambda: make(size))[:count]

    def scratch(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Room that any call may write to, as `real`. It is zero where none has."""
        return self._kept(
            ("scratch", shape), lambda: tensors.zeros_on(self.device, shape, self.real)
        )

    def integers(self, values: Sequence[int]) -> torch.Tensor:
        """A range or a tuple, as int64."""
        if isinstance(values, range) and values.start >= 0 and values.step == 1:
            return self.counting(values.stop)[values.start :]
        if isinstance(values, range):
            bounds = values.start, values.stop, values.step
            return self._kept(values, lambda: torch.arange(*bounds, device=self.device))
        return self.uploaded(values, torch.int64)

    def uploaded(self, values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
        key = "uploaded", values, dtype
        if key not in self._tensors:
            self._refuse_capture()
            self._tensors[key] = tensors.upload(np.array(values), dtype, self.device)
        return self._tensors[key]

    def setting(self, setting: Setting, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Its value, ``[1]``; by default as `real`."""
        return self._following(setting, _value_of, dtype or self.real)

    def discounts(self, gamma: Setting, most: int, dtype: torch.dtype) -> torch.Tensor:
        """``gamma ** steps`` for 0 to `most` steps, but 0 for no steps."""
        return self._following(gamma, _discounts_of, most, self.real, dtype)

    def powers(self, gamma: Setting, count: int) -> torch.Tensor:
        """``gamma ** k`` for the first `count` numbers k, as `real`."""
        return self._following(gamma, _powers_of, count, self.real)

    def follow(self, setting: Setting, refresh: Callable[[], object]) -> None:
        """Has `refresh` called after each assignment to `setting`."""
        self._followers.setdefault((id(setting.owner), setting.name), []).append(refresh)

    def followers_of(self, setting: Setting) -> list[Callable[[], object]]:
        return self._followers.get((id(setting.owner), setting.name), [])

    def may_keep(self) -> bool:
        """Whether a tensor made now can serve later calls. In a capture, it has no values yet."""
        return not (self._streams.is_capturing() or IN_COMPILED_GRAPH.get())

    def _following(
        self, setting: Setting, make: Callable[..., torch.Tensor], *arguments: Hashable
    ) -> torch.Tensor:
        """What ``make(setting, device, *arguments)`` gives, as of the last assignment."""
        key = id(setting.owner), setting.name, make, arguments
        if key not in self._tensors:
            self._refuse_capture()
            current = functools.partial(make, setting, self.device, *arguments)
            with torch.inference_mode(False):
                tensor = current()
            self.follow(setting, lambda: tensor.copy_(current()))
            self._tensors[key] = tensor
        return self._tensors[key]

    def _kept(self, key: Hashable, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        if key in self._tensors:
            return self._tensors[key]
        tensor = make()
        if self.may_keep():
            self._tensors[key] = tensor
        return tensor

    def _refuse_capture(self) -> None:
        if self._streams.is_capturing():
            raise UnsupportedError(
                "a CUDA graph can capture only a kind of batch that was drawn once before: "
                "make the same call outside the graph first"
            )


def _value_of(setting: Setting, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((1,), getattr(setting.owner, setting.name), dtype=dtype, device=device)


def _powers_of(gamma: Setting, device: torch.device, count: int, real: torch.dtype) -> torch.Tensor:
    return torch.pow(gamma.value, torch.arange(count, dtype=real, device=device))


def _discounts_of(
    gamma: Setting, device: torch.device, most: int, real: torch.dtype, dtype: torch.dtype
) -> torch.Tensor:
    discounts = _powers_of(gamma, device, most + 1, real)
    discounts[:1].zero_()
    return discounts.to(dtype)
