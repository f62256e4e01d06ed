"""Checking what a replay buffer's write brings beside its steps: final observations, priorities."""

from typing import Any, NoReturn

import numpy as np
import torch

from alfbuf.buffers.writes import Write, convert_steps, require_fit
from alfbuf.byte_specs import carrier_of
from alfbuf.engine.interface import WHOLE_EPISODE
from alfbuf.engine.writing import flags_of
from alfbuf.errors import InvalidValueError, ShapeError, StateError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.selectors.selector import Selector
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_row_indices, as_values
from alfbuf.store.record import Record
from alfbuf.store.store import Store
from alfbuf.store.tensors import refuse_capture
from alfbuf.system.memory import Array

PRIORITY = TensorSpec((), torch.float64)


def convert(store: Store, episodes: Episodes | None, selector: Selector, given: Write) -> Write:
    """Checks a write whole, and changes nothing in the buffer."""
    layout = episodes.layout if episodes else None
    is_whole = bool(given.mode & WHOLE_EPISODE)
    if given.final is not None and not (
        layout == "same_step" or (is_whole and layout == "next_step")
    ):
        raise InvalidValueError(
            f"final_observation is for episodes='same_step', and not for {layout!r}"
        )
    write = convert_steps(store, given)
    has_env_axis = type(given.env_ids) is not int
    ids = write.env_ids
    steps = write.record[0].shape[1]
    final = None
    priorities = None
    if episodes:
        terminated, ends = flags_of(store, write.record)
        if is_whole:
            _require_one_episode(episodes, terminated[0], ends[0], given.final is not None)
        ending = np.logical_or(ends.any(axis=1), is_whole)
        if ending.any() and (layout == "same_step" or given.final is not None):
            observation = store.record.part(episodes.observation)
            final = _final_leaves(observation, given.final, ids, ending, has_env_axis)
        if is_whole:
            require_fit(store, steps + (final is not None))
    if given.priorities is not None:
        shape = (steps,) if is_whole else (len(ids),) if has_env_axis else ()
        priorities = as_values("priorities", given.priorities, PRIORITY, shape, None)
        priorities = priorities.reshape(len(ids), steps).copy()
        selector.check_priorities(priorities)
    return write._replace(final=final, priorities=priorities)


def convert_update(
    selector: Selector, env_ids: Any, positions: Any, priorities: Any
) -> tuple[Array, Array, Array]:
    """Checks the arguments of `update_priority`, and gives them with one axis."""
    refuse_capture()
    ids, places = as_row_indices(env_ids, positions)
    values = as_values("priorities", priorities, PRIORITY, ids.shape, None)
    selector.check_priorities(values)
    return ids.ravel(), places.ravel(), values.ravel()


def refuse_update(store: Store, env_ids: Array, positions: Array) -> NoReturn:
    """Says why the engine refused an update that was converted."""
    store.runtime.refuse_if_inherited()
    with store.lock:
        store.find_stored(env_ids, positions, may_be_gone=True)
    raise StateError("the inputs changed while they were being written")


def _require_one_episode(
    episodes: Episodes, terminated: Array, ends: Array, has_final: bool
) -> None:
    if not len(ends):
        raise InvalidValueError("an episode needs at least one step")
    may_have_final_row = episodes.layout == "next_step" and not has_final
    early = np.flatnonzero(ends[: max(len(ends) - 1 - may_have_final_row, 0)])
    if early.size:
        raise InvalidValueError(
            f"add_episode takes one episode, but row {early[0]} of {len(ends)} has a flag set"
        )
    if may_have_final_row and ends[-1] and not terminated[-1] and not ends[:-1].any():
        raise InvalidValueError(
            "the episode's last row is truncated, so the observation after it is needed: "
            "add a final row, or pass final_observation"
        )


def _final_leaves(
    observation: Record, given: Nest, ids: Array, ending: Array, has_env_axis: bool
) -> list[Array]:
    """The observation's leaves ``[envs, ...]``, which count where `ending` is true.

    `given` is one observation, a batch of them, or a sequence with one or None for each env.
    """
    if given is None:
        raise InvalidValueError(
            f"an episode ends in envs {ids[ending].tolist()}, and the layout is 'same_step': "
            "pass its final_observation to add, add_batch or add_episode"
        )
    try:
        if not has_env_axis:
            return [leaf[None] for leaf in observation.convert(given, ())]
        is_one_each = isinstance(given, list) and not isinstance(observation.spec, list)
        if not (is_one_each or (isinstance(given, np.ndarray) and given.dtype == object)):
            return observation.convert(given, (len(ids),))
        return _stack(observation, given, ids, np.flatnonzero(ending))
    except InvalidValueError as error:
        raise type(error)(f"final_observation: {error}") from None


def _stack(observation: Record, given: Any, ids: Array, ended: Array) -> list[Array]:
    if len(given) != len(ids):
        raise ShapeError(f"expected one for each of {len(ids)} envs, got {len(given)}")
    if lacking := [int(ids[index]) for index in ended if given[index] is None]:
        raise InvalidValueError(f"it is None for envs {lacking}, which ended")
    leaves = [np.zeros((len(ids), *spec.shape), carrier_of(spec)) for spec in observation.specs]
    for index in ended:
        for leaf, values in zip(leaves, observation.convert(given[index], ()), strict=True):
            leaf[index, ...] = values
    return leaves
