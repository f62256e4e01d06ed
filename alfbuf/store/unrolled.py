"""Reading a ring in the form that a file holds: each env's items oldest first, env after env."""

from types import EllipsisType

import numpy as np

from alfbuf.system.memory import Array


class Unrolled:
    """A flat array of items that can be indexed as if it were the ring ``[envs, length, ...]``.

    It takes these indices:

    - ``[env_ids, slots]``, as two arrays or as two slices;
    - ``[env, slots]``, as an int and a slice;
    - ``[..., word]``, which gives that word of every item.

    Reading a slot that holds no item gives a value that means nothing.

    Args:
        items: ``[n, ...]``, the items of all envs.
        lows: the number of each env's first item, which is a position, an episode or an address.
        highs: the number after each env's last item.
        length: the length of the ring.

    Attributes:
        items: the items, or one item of zeros if there are none, so that every read finds one.
        firsts: where each env's items begin in `items`.
        counts: how many items each env has.
    """

    def __init__(self, items: Array, lows: Array, highs: Array, length: int) -> None:
        self.items = items if len(items) else np.zeros((1, *items.shape[1:]), items.dtype)
        self.lows = lows
        self.counts = highs - lows
        self.firsts = np.where(self.counts > 0, self.counts.cumsum() - self.counts, 0)
        self.shape = (len(lows), length, *items.shape[1:])
        self.dtype = items.dtype

    def find(self, env_ids: Array | int, slots: Array | int) -> Array:
        """Returns the index in `items` of each of some slots. It is always in range."""
        indices = self.firsts[env_ids] + (slots - self.lows[env_ids]) % self.shape[1]
        in_range: Array = np.minimum(indices, len(self.items) - 1)
        return in_range

    def between(self, env: int, low: int, high: int) -> Array:
        """Returns an env's items with the numbers, or in the slots, from `low` up to `high`.

        It is a view if they are one run of stored items. Otherwise it is a copy, with zeros for the
        slots that hold no item.
        """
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

    def __getitem__(
        self, index: tuple[Array | int | slice | EllipsisType, Array | int | slice]
    ) -> Array:
        envs, slots = index
        if isinstance(envs, EllipsisType):
            return self.items[..., slots]
        if isinstance(envs, slice):
            return np.stack([self[env, slots] for env in range(self.shape[0])[envs]])
        if isinstance(slots, slice):
            start, stop, _ = slots.indices(self.shape[1])
            return self.between(int(envs), start, stop)
        return self.items[self.find(envs, slots)]
