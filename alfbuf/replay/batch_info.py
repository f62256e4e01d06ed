"""What comes with a batch."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch

from alfbuf.kernels.protocol import BEGIN, IS_CLOSED, STEPS_STOP, STOP, Array
from alfbuf.kernels.tensors import to_device


@dataclasses.dataclass(eq=False)
class BatchInfo:
    """Where a batch came from, and how to learn from it. Each tensor is made when first read.

    The last three are ``[B]`` for single steps, and ``[B, burn_in + T]`` for windows. With
    `groups`, all have one more axis in front.

    Attributes:
        env_ids: of the anchors, ``[B]``.
        positions: of the anchors, ``[B]``.
        probabilities: that one draw gives the anchor, ``[B]``.
        importance_weights: at most 1, ``[B]``.
        mask: true on the rows to learn from: not padding, burn-in or final rows.
        is_first: true on an episode's first row.
        is_last: true on a closed episode's last row, which is its final row if it has one.
    """

    env_ids: torch.Tensor
    positions: torch.Tensor
    probabilities: torch.Tensor
    importance_weights: torch.Tensor
    mask: torch.Tensor
    is_first: torch.Tensor
    is_last: torch.Tensor

    @classmethod
    def _of(cls, origin: tuple[Any, ...]) -> Self:
        """From the fields of an `Origin`. A plain tuple is quicker to make."""
        info = cls.__new__(cls)
        info.__dict__["_origin"] = origin
        return info

    if not TYPE_CHECKING:  # or every misspelt attribute would pass the type check

        def __getattr__(self, name: str) -> torch.Tensor:
            if name not in _MAKERS or "_origin" not in self.__dict__:
                raise AttributeError(f"BatchInfo has no attribute {name!r}")
            origin = Origin._make(self._origin)
            array, device = _MAKERS[name](origin), origin.device
            tensor = torch.from_numpy(array) if device is None else to_device(array, device)
            self.__dict__[name] = tensor
            return tensor


class Origin(NamedTuple):
    """All that a `BatchInfo` is made from, taken under the lock.

    Attributes:
        picks: the anchors, ``[3, ..., B]``.
        chances: an array ``[..., B]``, or what broadcasts to it.
        beta: the exponent of the importance weights.
        positions: of the rows, ``[..., B]`` or ``[..., B, T]``.
        bounds: of their episodes; None without episodes.
        is_real: false on padding; None if there is none.
        device: where the tensors go; None for the host.
    """

    picks: Array
    chances: Any
    beta: float
    positions: Array
    bounds: Array | None
    is_real: Array | None
    burn_in: int
    device: torch.device | None


def _probabilities(origin: Origin) -> Array:
    return np.full(origin.picks.shape[1:], origin.chances, np.float32)


def _importance_weights(origin: Origin) -> Array:
    if not origin.beta:
        return np.ones(origin.picks.shape[1:], np.float32)
    # N cancels out, and the largest weight is that of the least likely anchor.
    chances = origin.chances
    least = chances[chances.argmin()] if chances.ndim == 1 else chances.min(-1, keepdims=True)
    weights: Array = least / chances
    return np.power(weights, origin.beta, out=weights).astype(np.float32)


def _on_real_rows(origin: Origin, test: Callable[[Array], Array], default: bool) -> Array:
    found = (
        np.full(origin.positions.shape, default) if origin.bounds is None else test(origin.bounds)
    )
    return found if origin.is_real is None else found & origin.is_real


def _mask(origin: Origin) -> Array:
    mask = _on_real_rows(origin, lambda bounds: origin.positions < bounds[STEPS_STOP], True)
    mask[..., : origin.burn_in] = False
    return mask


def _is_first(origin: Origin) -> Array:
    return _on_real_rows(origin, lambda bounds: origin.positions == bounds[BEGIN], False)


def _is_last(origin: Origin) -> Array:
    def test(bounds: Array) -> Array:
        is_last: Array = (origin.positions + 1 == bounds[STOP]) & (bounds[IS_CLOSED] != 0)
        return is_last

    return _on_real_rows(origin, test, False)


_MAKERS: dict[str, Callable[[Origin], Array]] = {
    "env_ids": lambda origin: origin.picks[0].copy(),
    "positions": lambda origin: origin.picks[1].copy(),
    "probabilities": _probabilities,
    "importance_weights": _importance_weights,
    "mask": _mask,
    "is_first": _is_first,
    "is_last": _is_last,
}
