"""Checks and converts the writes and priority updates that a replay buffer's engine refused.

An engine takes well-formed inputs as they are, and refuses all others without saying why. The
functions here either convert such inputs to a form that it takes, or raise the error that a user
sees. `alfbuf.buffers.writes` does so for the steps. This adds final observations and priorities.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from alfbuf.buffers.writes import Write, convert_steps, require_fit
from alfbuf.byte_specs import numpy_dtype_of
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
from alfbuf.typing import Integers, Numbers

PRIORITY_SPEC = TensorSpec((), torch.float64)


class PriorityUpdate(NamedTuple):
    """The checked arguments of `update_priority`, each as a flat array ``[N]``."""

    env_ids: Array
    positions: Array
    priorities: Array


def convert(store: Store, episodes: Episodes | None, selector: Selector, given: Write) -> Write:
    """Checks all of a write, without changing the buffer, and returns it in converted form.

    The result has leaves ``[envs, time, ...]`` and priorities ``[envs, time]``. Its final
    observation is a list of leaves ``[envs, ...]``, or None if the write adds no final row.
    """
    is_whole_episode = bool(given.mode & WHOLE_EPISODE)
    if given.final is not None:
        _require_final_observation_is_taken(episodes, is_whole_episode)
    write = convert_steps(store, given)
    envs = len(write.env_ids)
    steps = write.record[0].shape[1]
    has_env_axis = type(given.env_ids) is not int

    final = None
    if episodes:
        final = _convert_endings(store, episodes, write, has_env_axis)
        if is_whole_episode:
            require_fit(store, steps if final is None else steps + 1)

    priorities = None
    if given.priorities is not None:
        shape: tuple[int, ...]
        if is_whole_episode:
            shape = (steps,)
        elif has_env_axis:
            shape = (envs,)
        else:
            shape = ()
        priorities = as_values("priorities", given.priorities, PRIORITY_SPEC, shape, None)
        priorities = priorities.reshape(envs, steps).copy()
        selector.check_priorities(priorities)
    return write._replace(final=final, priorities=priorities)


def convert_update(
    selector: Selector, env_ids: Integers, positions: Integers, priorities: Numbers
) -> PriorityUpdate:
    """Checks the arguments of `update_priority`, and returns them broadcast and flattened."""
    refuse_capture()
    env_id_array, position_array = as_row_indices(env_ids, positions)
    priority_array = as_values("priorities", priorities, PRIORITY_SPEC, env_id_array.shape, None)
    selector.check_priorities(priority_array)
    return PriorityUpdate(env_id_array.ravel(), position_array.ravel(), priority_array.ravel())


def refuse_update(store: Store, env_ids: Array, positions: Array) -> NoReturn:
    """Raises the error that says why the engine refused an update even after it was converted."""
    store.runtime.refuse_change_to_inherited_copy()
    with store.lock:
        store.find_stored(env_ids, positions, may_be_gone=True)
    raise StateError("the inputs changed while they were being written")


def _require_final_observation_is_taken(episodes: Episodes | None, is_whole_episode: bool) -> None:
    layout = episodes.layout if episodes else None
    if not (layout == "same_step" or (layout == "next_step" and is_whole_episode)):
        raise InvalidValueError(
            f"final_observation is for episodes='same_step', and not for {layout!r}"
        )


def _convert_endings(
    store: Store, episodes: Episodes, write: Write, has_env_axis: bool
) -> list[Array] | None:
    """Checks the flags of a write whose steps are converted, and converts its final observation.

    Returns that observation's leaves ``[envs, ...]``, or None if the write adds no final row.
    """
    has_final = write.final is not None
    terminated, has_flag = flags_of(store, write.record)
    ends_episode = np.any(has_flag, axis=1)
    if write.mode & WHOLE_EPISODE:
        _require_one_episode(episodes, terminated[0], has_flag[0], has_final)
        ends_episode[:] = True
    if not ends_episode.any() or not (has_final or episodes.layout == "same_step"):
        return None
    observation = store.record.part(episodes.observation)
    if not has_final:
        raise InvalidValueError(
            f"an episode ends in envs {write.env_ids[ends_episode].tolist()}, and the layout is "
            "'same_step': pass its final_observation to add, add_batch or add_episode"
        )
    try:
        return _final_leaves(observation, write.final, write.env_ids, ends_episode, has_env_axis)
    except InvalidValueError as error:
        raise type(error)(f"final_observation: {error}") from None


def _require_one_episode(
    episodes: Episodes, terminated: Array, has_flag: Array, has_final: bool
) -> None:
    """Raises unless rows with these flags ``[time]`` are one episode, as `add_episode` needs."""
    rows = len(has_flag)
    if not rows:
        raise InvalidValueError("an episode needs at least one step")
    # Only the last step may have a flag. A final row may come after it.
    may_have_final_row = episodes.layout == "next_step" and not has_final
    rows_before_last_step = max(rows - 2, 0) if may_have_final_row else rows - 1
    flagged_too_early = np.flatnonzero(has_flag[:rows_before_last_step])
    if flagged_too_early.size:
        row = flagged_too_early[0]
        raise InvalidValueError(
            f"add_episode takes one episode, but row {row} of {rows} has a flag set"
        )
    if may_have_final_row and has_flag[-1] and not terminated[-1] and not has_flag[:-1].any():
        raise InvalidValueError(
            "the episode's last row is truncated, so the observation after it is needed: "
            "add a final row, or pass final_observation"
        )


def _final_leaves(
    observation: Record, given: Nest, env_ids: Array, ends_episode: Array, has_env_axis: bool
) -> list[Array]:
    """Converts a caller's `final_observation` to leaves ``[envs, ...]``.

    `given` is one observation, a batch of them, or a sequence with an observation or None for each
    env. Only the values for the envs in which `ends_episode` is true matter.
    """
    if not has_env_axis:
        return [leaf[None] for leaf in observation.convert(given, ())]
    is_list_by_env = isinstance(given, list) and not isinstance(observation.spec, list)
    is_array_by_env = isinstance(given, np.ndarray) and given.dtype == object
    if is_list_by_env or is_array_by_env:
        return _stack_observations(observation, given, env_ids, np.flatnonzero(ends_episode))
    return observation.convert(given, (len(env_ids),))


def _stack_observations(
    observation: Record, given: Sequence[Nest] | Array, env_ids: Array, ended: Array
) -> list[Array]:
    """Stacks the observations at the indices `ended` of `given`, with zeros at the others."""
    envs = len(env_ids)
    if len(given) != envs:
        raise ShapeError(f"expected one for each of {envs} envs, got {len(given)}")
    lacking = [int(env_ids[index]) for index in ended if given[index] is None]
    if lacking:
        raise InvalidValueError(f"it is None for envs {lacking}, which ended")
    leaves = [np.zeros((envs, *spec.shape), numpy_dtype_of(spec)) for spec in observation.specs]
    for index in ended:
        for leaf, values in zip(leaves, observation.convert(given[index], ()), strict=True):
            leaf[index, ...] = values
    return leaves
