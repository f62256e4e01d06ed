"""A ring as a file holds it: each env's items oldest first, env after env."""

from typing import Any

import numpy as np

from alfbuf.system.memory import Array


class Unrolled:
    """It is read as the ring ``[envs, length, ...]`` would be. A slot with no item means nothing.

    It takes ``[env_ids, slots]`` as two arrays or two slices, ``[env, slice]`` and ``[..., word]``.

    Args:
        items: ``[n, ...]``, all that the envs hold.
        lows: the number of each env's first item: a position, an episode or an address.
        highs: the number after its last.
        length: of the ring.

    Attributes:
        items: never empty, so that there is always one to read.
        firsts: where each env's items begin in `items`.
        counts: how many it has.
    """

    def __init__(self, items: Array, lows: Array, highs: Array, length: int) -> None:
        self.items = items if len(items) else np.zeros((1, *items.shape[1:]), items.dtype)
        self.lows = lows
        self.counts = highs - lows
        self.firsts = np.where(self.counts > 0, self.counts.cumsum() - self.counts, 0)
        self.shape = (len(lows), length, *items.shape[1:])
        self.dtype = items.dtype

    def find(self, env_ids: Any, slots: Any) -> Array:
        """The indices in `items` of some slots."""
        indices = self.firsts[env_ids] + (slots - self.lows[env_ids]) % self.shape[1]
        return np.minimum(indices, len(self.items) - 1)  # type: ignore[no-any-return]

    def between(self, env: int, low: int, high: int) -> Array:
        """An env's items with these numbers or slots. It copies them only if it has to."""
        own = self.items[self.firsts[env] :][: self.counts[env]]
        start = int(low - self.lows[env]) % self.shape[1]
        before_wrapping = own[start : start + high - low]
        if len(before_wrapping) == high - low:
            return before_wrapping
        found = np.zeros((high - low, *self.shape[2:]), self.dtype)
        found[: len(before_wrapping)] = before_wrapping
        after_wrapping = found[self.shape[1] - start :]
        after_wrapping[: len(own)] = own[: len(after_wrapping)]
        return found

    def __getitem__(self, at: tuple[Any, Any]) -> Any:
        envs, slots = at
        if envs is Ellipsis:
            return self.items[at]
        if not isinstance(slots, slice):
            return self.items[self.find(envs, slots)]
        if isinstance(envs, slice):
            return np.stack([self[env, slots] for env in range(self.shape[0])[envs]])
        start, stop, _ = slots.indices(self.shape[1])
        return self.between(envs, start, stop)
