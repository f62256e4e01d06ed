"""The plain twins of the C core's functions."""

import itertools
from typing import Any

import numpy as np

from alfbuf.kernels.protocol import (
    BEGIN,
    CLOSED,
    END,
    EPISODE_MASK,
    FANOUT,
    FIRST,
    IS_CLOSED,
    IS_TERMINATED,
    LAST,
    PHASE,
    ROW,
    START,
    STEPS_STOP,
    STOP,
    Array,
    tree_levels,
)


def gather(rows: Array, columns: tuple[Array, ...], outputs: tuple[Array, ...]) -> None:
    """``output[...] = column[rows]`` for each column.

    If each column has two outputs, side by side, they take ``rows[0]`` and ``rows[1]``.
    """
    ways = [*rows] if len(outputs) > len(columns) else [rows]
    for (column, way), output in zip(itertools.product(columns, ways), outputs, strict=True):
        # The default mode would copy through a temporary.
        np.take(column, way, axis=0, out=output, mode="clip")


def locate(
    low: Array, high: Array, first_env: int, max_length: int, fractions: Array, out: Array
) -> int:
    """Maps `fractions` in [0, 1) evenly onto the positions ``low[env] <= p < high[env]``.

    Fills `out`, ``[3, len(fractions)]``, with env ids (from `first_env`), positions and rows.
    Returns the number of such positions; if that is 0, `out` is left as it is.
    """
    sizes = np.maximum(high - low, 0)
    total = int(sizes.sum())
    if total:
        before = sizes.cumsum() - sizes
        ranks = np.minimum((fractions * total).astype(np.int64), total - 1)
        envs = np.searchsorted(before, ranks, side="right") - 1
        out[0] = envs + first_env
        out[1] = low[envs] + ranks - before[envs]
        out[2] = out[0] * max_length + out[1] % max_length
    return total


def resolve(cursors: Array, max_length: int, env_ids: Array, positions: Array, rows: Array) -> int:
    """Fills `rows` with the row of each env id and position, or -1 if there is none.

    Returns how many there are of those.
    """
    envs = np.clip(env_ids, 0, cursors.shape[1] - 1)
    stored = (envs == env_ids) & (cursors[START, envs] <= positions)
    stored &= positions < cursors[END, envs]
    rows[...] = np.where(stored, envs * max_length + positions % max_length, -1)
    return int(rows.size - np.count_nonzero(stored))


def episode_bounds(
    cursors: Array,
    tags: Array,
    starts: Array,
    final_rows: bool,
    env_ids: Array,
    positions: Array,
    out: Array,
) -> None:
    """Fills `out`, ``[BOUNDS, *positions.shape]``, for the episodes of stored rows."""
    max_length = len(tags) // cursors.shape[1]
    start, end, newest, _, phase = cursors[:, env_ids]

    def at(ring: Array, numbers: Array) -> Array:
        found: Array = ring[env_ids * max_length + numbers % max_length]
        return found

    age = (newest - (at(tags, positions) >> 1)) & EPISODE_MASK
    out[BEGIN] = begin = at(starts, newest - age)
    out[STOP] = stop = np.where(age > 0, at(starts, newest - age + 1), end)
    out[IS_CLOSED] = closed = (age > 0) | (phase == CLOSED)
    out[STEPS_STOP] = steps_stop = stop - (final_rows & closed & (at(tags, stop - 1) & 1 == 0))
    out[IS_TERMINATED] = at(tags, steps_stop - 1) & 1 & (steps_stop > np.maximum(begin, start))


def nearby_rows(rows: Array, edges: Array, offsets: Array, max_length: int, out: Array) -> None:
    """Fills `out`, ``[N, k]``, with the rows that lie `offsets` positions from `rows`, ``[N]``.

    `offsets` is ``[N, k]`` or ``[1, k]``, and stops at `edges`, ``[2, N]``, in the same env.
    """
    slots, (first, last) = rows[..., None] % max_length, edges[..., None]
    moved = (slots + np.minimum(np.maximum(offsets, first), last)) % max_length
    out[...] = rows[..., None] - slots + moved


def look_ahead(
    start: Array,
    rewards: Array,
    final_rows: bool,
    powers: Array,
    env_ids: Array,
    positions: Array,
    bounds: Array,
    places: Array,
    sums: Array,
    discounts: Array,
) -> None:
    """Follows stored rows for up to n steps of their episodes, whose `bounds` are given.

    Args:
        rewards: float32, one for each row.
        powers: of gamma, from 0 to n.
        places: filled, ``[PLACE, 2, *positions.shape]``, for the rows, and for those that hold
            the observation after their last step.
        sums: float32, filled with the discounted sums of the steps' rewards.
        discounts: float32, filled with what to discount that observation's value by.
    """
    max_length, counts = len(rewards) // len(start), np.arange(len(powers) - 1)
    left = bounds[STEPS_STOP] - positions
    steps = np.minimum(left, len(counts))
    ahead = env_ids[..., None] * max_length + (positions[..., None] + counts) % max_length
    used = np.where(counts < steps[..., None], rewards[ahead], 0)
    sums[...] = (used * powers[:-1]).cumsum(axis=-1)[..., -1]
    terminated = (steps == left) & (bounds[IS_TERMINATED] != 0)
    discounts[...] = np.where(terminated | (steps == 0), 0, powers[steps])
    first, last = np.maximum(bounds[BEGIN], start[env_ids]), bounds[STOP] - 1
    both = np.stack([positions, np.minimum(positions + steps - (not final_rows), last)])
    places[ROW] = env_ids * max_length + both % max_length
    places[FIRST], places[LAST] = first - both, last - both


def survey(
    cursors: Array,
    tags: Array,
    rule: tuple[int, int, bool],
    low: Array,
    high: Array,
    census: Array,
    valid: Array,
    rows: Array,
) -> int:
    """Updates `valid`, a bool for each row, and `census` to the intervals from `low` to `high`.

    Both ends must only have moved up. Lists the rows that it set in `rows`, and returns how many.
    If they fill it, call again.

    Args:
        rule: a row in its interval is valid if the rows this far behind it and this far ahead are
            in one episode, and, if the bool is true, it is not a final row.
    """
    (seen_low, seen_high, counts), (behind, ahead, must_be_step) = census, rule
    max_length, done = len(valid) // len(low), 0

    def take(first: Array, stop: Array) -> tuple[Array, Array, Array]:
        """As many of those positions as `rows` has room for, and how many of each env's."""
        ends = np.minimum(np.maximum(stop - first, 0).cumsum(), len(rows) - done)
        sizes = np.diff(ends, prepend=0)
        envs = np.arange(len(low)).repeat(sizes)
        return envs, np.arange(ends[-1]) + (first - ends + sizes)[envs], sizes

    def mark(envs: Array, positions: Array, passes: Any) -> int:
        rows[done : done + len(envs)] = marked = envs * max_length + positions % max_length
        np.add.at(counts, envs, np.subtract(passes, valid[marked], dtype=np.int64))
        valid[marked] = passes
        return done + len(envs)

    def tag(offset: int) -> Array:
        found: Array = tags[envs * max_length + (positions + offset) % max_length]
        return found

    envs, positions, sizes = take(seen_low, np.minimum(low, seen_high))
    done = mark(envs, positions, False)
    if done == len(rows):
        seen_low += sizes
        return done
    seen_low[:] = low
    first = np.maximum(low, seen_high - must_be_step)
    envs, positions, sizes = take(first, high)
    passes = np.ones(len(envs), bool)
    if behind or ahead:
        passes &= tag(-behind) >> 1 == tag(ahead) >> 1
    if must_be_step:
        is_newest, is_open = positions + 1 == cursors[END, envs], cursors[PHASE, envs] != CLOSED
        passes &= (tag(0) & 1 == 1) | np.where(is_newest, is_open, tag(0) >> 1 == tag(1) >> 1)
    np.copyto(seen_high, first + sizes, where=sizes > 0)
    return mark(envs, positions, passes)


def tree_set(trees: Array, max_length: int, rows: Array, weights: Array) -> None:
    """Sets leaves of the sum trees ``[envs, nodes]``, and adds their ancestors up again."""
    offsets = tree_levels(max_length)[:-1]
    envs, indices = np.divmod(rows, max_length)
    trees[envs, indices] = weights
    blocks = trees.reshape(len(trees), -1, FANOUT)
    for below, above in itertools.pairwise(offsets):
        indices = indices // FANOUT
        distinct = np.ones(len(envs), bool)
        distinct[1:] = (envs[1:] != envs[:-1]) | (indices[1:] != indices[:-1])
        envs, indices = envs[distinct], indices[distinct]
        # cumsum adds in the order that C does; sum does not.
        trees[envs, above + indices] = blocks[envs, below // FANOUT + indices].cumsum(axis=1)[:, -1]


def tree_find(
    trees: Array,
    low: Array,
    first_env: int,
    max_length: int,
    fractions: Array,
    out: Array,
    shares: Array,
) -> float:
    """Maps `fractions` in [0, 1) onto leaves, in proportion to their weight.

    Fills `out` as `locate` does, and `shares` with each leaf's share of the total weight.
    Returns that total; if it is 0, the outputs are left as they are.
    """
    *offsets, root, _ = tree_levels(max_length)
    if not trees[:, root].any():
        return 0.0
    sums = np.concatenate([[0.0], trees[:, root].cumsum()])
    targets = fractions * sums[-1]
    last_env = np.flatnonzero(trees[:, root])[-1]
    envs = np.minimum(np.searchsorted(sums, targets, side="right") - 1, last_env)
    targets -= sums[envs]
    indices, each = np.zeros_like(envs), np.arange(len(envs))
    blocks = trees.reshape(len(trees), -1, FANOUT)
    for offset in reversed(offsets):
        children = blocks[envs, offset // FANOUT + indices]
        running = children.cumsum(axis=1)
        last_child = FANOUT - 1 - (children[:, ::-1] > 0).argmax(axis=1)
        chosen = np.minimum((running <= targets[:, None]).sum(axis=1), last_child)
        targets -= np.where(chosen > 0, running[each, chosen - 1], 0)
        indices = indices * FANOUT + chosen
    out[0] = envs + first_env
    out[1] = low[envs] + (indices - low[envs]) % max_length
    out[2] = out[0] * max_length + indices
    shares[:] = trees[envs, indices] / sums[-1]
    return float(sums[-1])
