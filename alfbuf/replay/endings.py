"""Preparing writes in which an episode ends: checking flags, and adding final rows.

All of it works on checked leaves ``[envs, time, ...]``, and changes nothing in the buffer.
"""

from typing import Any

import numpy as np
import torch

from alfbuf.buffers.ring import Ring
from alfbuf.errors import InvalidValueError, ShapeError
from alfbuf.kernels.protocol import Array
from alfbuf.kernels.tensors import as_array
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes


def flagged(ring: Ring, leaves: list[Any]) -> Array:
    """Where either flag is set, ``[envs, time]``."""
    assert ring.layout.flags
    flags = [_on_host(leaves[index]) for index in ring.layout.flags[:2] if index >= 0]
    either: Array = flags[0] | flags[-1]
    return either


def ends_truncated(ring: Ring, leaves: list[Any]) -> bool:
    """Whether one env's last row is a step that was truncated, and did not terminate."""
    assert ring.layout.flags
    ends, terminated = flagged(ring, leaves)[0], _on_host(leaves[ring.layout.flags.terminated])[0]
    return bool(ends[-1] and not terminated[-1] and not ends[:-1].any())


def require_one_episode(episodes: Episodes, ends: Array, has_final_observation: bool) -> None:
    """Raises unless only the last step among the flags `ends` is set."""
    may_have_final_row = episodes.layout == "next_step" and not has_final_observation
    early = np.flatnonzero(ends[: max(len(ends) - 1 - may_have_final_row, 0)])
    if early.size:
        raise InvalidValueError(
            f"add_episode takes one episode, but row {early[0]} of {len(ends)} has a flag set"
        )


def missing_final_observation(env_ids: Any) -> InvalidValueError:
    return InvalidValueError(
        f"an episode ends in envs {[*map(int, env_ids)]}, and the layout is 'same_step': "
        "pass its final_observation to add, add_batch or add_episode"
    )


def final_leaves(
    ring: Ring, episodes: Episodes, given: Nest, ids: Array, ends: Array, has_env_axis: bool
) -> list[Array]:
    """The observation's leaves for the envs where `ends` is true, ``[ends.sum(), ...]``.

    `given` is one observation, a batch of them, or a sequence with one or None for each env.
    """
    observation = ring.record.part(episodes.observation)
    if given is None:
        raise missing_final_observation(ids[ends])
    try:
        if not has_env_axis:
            return [leaf[None] for leaf in observation.convert(given, ())]
        is_one_each = isinstance(given, list) and not isinstance(observation.spec, list)
        if not (is_one_each or (isinstance(given, np.ndarray) and given.dtype == object)):
            return [leaf[ends] for leaf in observation.convert(given, (len(ids),))]
        if len(given) != len(ids):
            raise ShapeError(f"expected one for each of {len(ids)} envs, got {len(given)}")
        if lacking := [ids[index] for index in np.flatnonzero(ends) if given[index] is None]:
            raise InvalidValueError(f"it is None for envs {[*map(int, lacking)]}, which ended")
        each = [observation.convert(given[index], ()) for index in np.flatnonzero(ends)]
        return [np.array(leaves) for leaves in zip(*each, strict=True)]
    except InvalidValueError as error:
        raise type(error)(f"final_observation: {error}") from None


def with_final_rows(
    ring: Ring, episodes: Episodes, leaves: list[Any], finals: list[Array], ends: Array
) -> tuple[list[Array], Array]:
    """`leaves` with one more row, zero but for its observation, and how many rows each env has."""
    steps, longer = leaves[0].shape[1], []
    for leaf in map(_on_host, leaves):
        longer.append(np.zeros((len(leaf), steps + 1, *leaf.shape[2:]), leaf.dtype))
        longer[-1][:, :steps] = leaf
    for path, final in zip(ring.record.part(episodes.observation).paths, finals, strict=True):
        longer[ring.record.indices[path]][ends, steps] = final
    for priorities in longer[len(ring.columns) :]:
        priorities[:, steps] = priorities[:, steps - 1]
    return longer, steps + ends.astype(np.int64)


def _on_host(leaf: Any) -> Array:
    return as_array(leaf) if isinstance(leaf, torch.Tensor) else leaf
