"""A buffer's normalisation as a module, for policies."""

import functools
from collections.abc import Callable
from typing import Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from alfbuf import nest
from alfbuf.engine.device.moments import scale
from alfbuf.engine.plan import real_dtype
from alfbuf.errors import FieldError, InvalidValueError, ShapeError
from alfbuf.nest.records import as_nest
from alfbuf.nest.structure import Nest
from alfbuf.replay.moments import Moments, Place
from alfbuf.replay.reader import Reader
from alfbuf.replay.replay_buffer import ReplayBuffer, buffer_of
from alfbuf.replay.transforms.normalize import Normalize
from alfbuf.store.tensors import widest_float


class Scaler(nn.Module):
    """Does to any input what the `Normalize` of a buffer or a reader does to its batches.

    It starts on the buffer's device, with a copy of the statistics, and does not hold the buffer.
    So it stays as it is until `refresh`, and inside a policy it reaches actors and checkpoints with
    the weights. The statistics stay float64 when the policy is cast, if its device has that dtype.
    Under ``DistributedDataParallel`` each rank keeps its own.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, buffer: ReplayBuffer | Reader) -> None:
        super().__init__()
        moments, self._places, self._clip = _scaling_of(buffer)
        device = buffer.internals.store.device
        for name in ("mean", "std"):
            zeros = torch.zeros(moments.size, dtype=widest_float(device), device=device)
            self.register_buffer(name, zeros)
        self.refresh(buffer)

    def refresh(self, buffer: ReplayBuffer | Reader) -> None:
        """Takes the statistics that `buffer` scales by now."""
        moments, places, _ = _scaling_of(buffer)
        if places != self._places:
            raise InvalidValueError("that buffer normalises other fields than this Scaler")
        mean, std = buffer_of(buffer).internals.engine.scale_by(moments.statistics)
        self.mean.copy_(mean.to(self.mean.dtype) if mean.is_cpu else mean)
        self.std.copy_(std.to(self.std.dtype) if std.is_cpu else std)

    def statistics(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The center and the spread that a leaf is scaled by, in its shape."""
        if path not in self._places:
            raise FieldError(f"{path!r} is not among the scaled leaves, {[*self._places]}")
        place = self._places[path]
        return place.of(self.mean), place.of(self.std)

    def forward(self, steps: Nest) -> Nest:
        """Scales the fields that `steps` has, as in ``{"observation": x}``. Batch axes are free.

        A TensorDict or a dataclass comes back as a dict.
        """
        return self._map(steps, functools.partial(scale, clip=self._clip))

    def inverse(self, batch: Nest) -> Nest:
        """Undoes `forward`, as for ``{"action": output}``, except for what that has clipped.

        The result is float32, or float64 if the input is.
        """
        return self._map(batch, _unscale)

    def _map(
        self,
        steps: Nest,
        change: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor],
    ) -> Nest:
        steps = as_nest(steps)
        leaves = dict(nest.flatten_with_path(steps))
        if not (paths := leaves.keys() & self._places.keys()):
            raise FieldError(f"expected a nest with one of {[*self._places]}, got {[*leaves]}")
        for path in paths:
            values = torch.as_tensor(leaves[path], device=self.mean.device)
            mean, std = self.statistics(path)
            if values.shape[max(values.ndim - mean.ndim, 0) :] != mean.shape:
                raise ShapeError(
                    f"field {path!r}: expected [..., *{[*mean.shape]}], got {[*values.shape]}"
                )
            leaves[path] = change(values, mean, std)
        return nest.pack_sequence_as(steps, [*leaves.values()])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def sparing_statistics(tensor: torch.Tensor) -> torch.Tensor:
            if tensor is not self.mean and tensor is not self.std:
                return fn(tensor)
            device = fn(torch.zeros(1, device=tensor.device)).device
            dtype = widest_float(device)
            if dtype is not tensor.dtype:  # It is cast on the host, which has both dtypes.
                tensor = tensor.cpu().to(dtype)
            result = fn(tensor)
            return result if result.dtype is dtype else tensor.to(device)

        super()._apply(sparing_statistics, recurse)  # type: ignore[no-untyped-call]
        return self


def _unscale(values: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    return (values.to(mean.dtype) * std + mean).to(real_dtype(values.dtype))


def _exempt_from_broadcasts(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Each rank's batches are scaled by its own buffer's statistics, so its policy must be too.

    They stay registered buffers, so that they reach an averaged copy of the policy.
    """
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    for path, module in child.named_modules(remove_duplicate=False):
        if isinstance(module, Scaler):
            prefix = f"{path}." if path else ""
            parent.parameters_to_ignore.update([prefix + "mean", prefix + "std"])


# The wrapper takes its module after it has read that module's exemptions, and before it broadcasts.
register_module_module_registration_hook(_exempt_from_broadcasts)


def _scaling_of(source: ReplayBuffer | Reader) -> tuple[Moments, dict[str, Place], float | None]:
    for each in source.transforms if isinstance(source, ReplayBuffer | Reader) else ():
        if isinstance(each, Normalize) and (episodes := buffer_of(source).episodes):
            parts = source.internals.store.record, episodes
            return each.moments(*parts), each.scaled_paths(*parts), each.clip
    raise InvalidValueError(
        "expected a ReplayBuffer or a Reader with Normalize among its transforms"
    )
