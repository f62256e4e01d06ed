"""`Scaler`, a module that scales a policy's inputs as `Normalize` scales a buffer's batches."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from alfbuf import nest
from alfbuf.engine.device.moments import scale
from alfbuf.engine.plan import Statistics, real_dtype
from alfbuf.errors import FieldError, InvalidValueError, ShapeError
from alfbuf.nest.records import as_nest
from alfbuf.nest.structure import Nest
from alfbuf.replay.moments import Place
from alfbuf.replay.reader import Reader
from alfbuf.replay.replay_buffer import ReplayBuffer, buffer_of
from alfbuf.replay.transforms.normalize import Normalize
from alfbuf.store.tensors import widest_float


class Scaler(nn.Module):
    """Scales any input as the `Normalize` of a buffer or a reader scales its batches.

    It starts on the buffer's device, with a copy of the statistics, and does not hold the buffer.
    So it stays as it is until `refresh`, and inside a policy it reaches actors and checkpoints with
    the weights. The statistics stay float64 when the policy is cast, if its device has that dtype.
    Under ``DistributedDataParallel`` each rank keeps its own.

    Args:
        buffer: a `ReplayBuffer` or a `Reader` with `Normalize` among its transforms.

    Raises:
        InvalidValueError: if `buffer` is anything else.
    """

    # The centers and the spreads of all the scaled leaves, laid end to end.
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, buffer: ReplayBuffer | Reader) -> None:
        super().__init__()
        scaling = _scaling_of(buffer)
        self._places = scaling.places
        self._clip = scaling.clip
        device = buffer.internals.store.device
        for name in ("mean", "std"):
            zeros = torch.zeros(scaling.statistics.size, dtype=widest_float(device), device=device)
            self.register_buffer(name, zeros)
        self.refresh(buffer)

    def refresh(self, buffer: ReplayBuffer | Reader) -> None:
        """Copies the statistics that a buffer or a reader scales by now.

        Args:
            buffer: the one that this was made from, or another that scales the same fields.

        Raises:
            InvalidValueError: if it has no `Normalize`, or one for other fields or shapes.
        """
        scaling = _scaling_of(buffer)
        if scaling.places != self._places:
            raise InvalidValueError("that buffer normalises other fields than this Scaler")
        mean, std = buffer_of(buffer).internals.engine.statistics_to_scale_by(scaling.statistics)
        # Values on the host are cast there, since this module's device may lack float64.
        self.mean.copy_(mean.to(self.mean.dtype) if mean.is_cpu else mean)
        self.std.copy_(std.to(self.std.dtype) if std.is_cpu else std)

    def statistics(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the center and the spread that one leaf is scaled by, both in the leaf's shape.

        Args:
            path: the path of the leaf.

        Raises:
            FieldError: if that leaf is not scaled.
        """
        if path not in self._places:
            raise FieldError(f"{path!r} is not among the scaled leaves, {[*self._places]}")
        place = self._places[path]
        return place.values_in(self.mean), place.values_in(self.std)

    def forward(self, steps: Nest) -> Nest:
        """Scales the leaves that `Normalize` scales, and passes all others through.

        Args:
            steps: a nest with some of the buffer's fields, such as ``{"observation": x}``. Its
                leaves may have any batch axes, or none.

        Returns:
            A nest of the same structure, in which a TensorDict or a dataclass has become a dict.
            The scaled leaves are float32, or float64 if the input is.

        Raises:
            FieldError: if `steps` has none of the scaled leaves.
            ShapeError: if the shape of such a leaf does not end in that of its spec.
        """
        return self._map_scaled_leaves(steps, functools.partial(scale, clip=self._clip))

    def inverse(self, batch: Nest) -> Nest:
        """Undoes `forward`, except for the values that it clipped, and raises the same errors.

        Args:
            batch: a nest of scaled values, such as ``{"action": output}``.

        Returns:
            A nest of the same structure. The unscaled leaves are float32, or float64 if the input
            is.
        """
        return self._map_scaled_leaves(batch, _unscale)

    def _map_scaled_leaves(
        self,
        steps: Nest,
        function: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor],
    ) -> Nest:
        """Returns `steps` with ``function(leaf, mean, std)`` in place of each scaled leaf."""
        steps = as_nest(steps)
        leaves = dict(nest.flatten_with_path(steps))
        scaled_paths = leaves.keys() & self._places.keys()
        if not scaled_paths:
            got = "a value with no name" if "" in leaves else [*leaves]
            raise FieldError(f"expected a nest with one of {[*self._places]}, got {got}")
        for path in scaled_paths:
            values = torch.as_tensor(leaves[path], device=self.mean.device)
            mean, std = self.statistics(path)
            batch_axes = max(values.ndim - mean.ndim, 0)
            if values.shape[batch_axes:] != mean.shape:
                raise ShapeError(
                    f"field {path!r}: expected a shape that ends in {[*mean.shape]}, "
                    f"got {[*values.shape]}"
                )
            leaves[path] = function(values, mean, std)
        return nest.pack_sequence_as(steps, list(leaves.values()))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Lets `to`, `half` and the like move the statistics, but not lower their precision."""

        def move_without_casting(tensor: torch.Tensor) -> torch.Tensor:
            if tensor is not self.mean and tensor is not self.std:
                return fn(tensor)
            # `fn` does not say where it moves tensors, so try it on a dummy.
            device = fn(torch.zeros(1, device=tensor.device)).device
            dtype = widest_float(device)
            if dtype is not tensor.dtype:  # It is cast on the host, which has both dtypes.
                tensor = tensor.cpu().to(dtype)
            result = fn(tensor)
            return result if result.dtype is dtype else tensor.to(device)

        super()._apply(move_without_casting, recurse)  # type: ignore[no-untyped-call]
        return self


class _Scaling(NamedTuple):
    """What a `Scaler` takes from a `Normalize`. `places` includes the next observation's leaves."""

    statistics: Statistics
    places: dict[str, Place]
    clip: float | None


def _scaling_of(source: ReplayBuffer | Reader) -> _Scaling:
    if isinstance(source, ReplayBuffer | Reader):
        record = source.internals.store.record
        episodes = buffer_of(source).episodes
        for transform in source.transforms:
            if isinstance(transform, Normalize) and episodes:
                statistics = transform.moments(record, episodes).statistics
                places = transform.scaled_paths(record, episodes)
                return _Scaling(statistics, places, transform.clip)
    raise InvalidValueError(
        "expected a ReplayBuffer or a Reader with Normalize among its transforms"
    )


def _unscale(values: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    return (values.to(mean.dtype) * std + mean).to(real_dtype(values.dtype))


def _exempt_from_broadcasts(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Keeps `DistributedDataParallel` from copying rank 0's statistics to the other ranks.

    Each rank's batches are scaled by its own buffer's statistics, so its policy must be too. The
    statistics still have to be registered buffers, so that they reach an averaged copy of a policy.
    """
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    for path, module in child.named_modules(remove_duplicate=False):
        if isinstance(module, Scaler):
            prefix = f"{path}." if path else ""
            parent.parameters_to_ignore.update([prefix + "mean", prefix + "std"])


# DistributedDataParallel registers its module after it has made its set of exemptions, and before
# its first broadcast. So this hook runs at just the right time.
register_module_module_registration_hook(_exempt_from_broadcasts)
