"""d3rlpy's files: flat arrays up to its release 1, and arrays for each episode since."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from alfbuf.datasets.importers.column_sources import (
    EpisodeColumns,
    source_from_episodes,
    source_from_steps,
    source_with_final_rows,
)
from alfbuf.datasets.importers.columns import Column, read_flags, require_readable
from alfbuf.datasets.importers.episode_ends import ends_from_last_rows
from alfbuf.datasets.importers.named_arrays import arrays_in, as_columns, pop_metadata
from alfbuf.datasets.importers.source import Source
from alfbuf.datasets.paths import drop_excluded
from alfbuf.errors import FormatError
from alfbuf.nest.structure import Nest

if TYPE_CHECKING:
    import h5py

_FORMAT_NAME = "d3rlpy"
_REQUIRED = ("observations", "actions", "rewards")


def read_flat(file: "h5py.File", *, exclude: Sequence[str] = ()) -> Source:
    """Reads a file whose arrays hold all episodes end to end."""
    left_out: dict[str, str] = {}
    arrays = arrays_in(file)
    attributes = pop_metadata(arrays)
    columns = as_columns(arrays, file.filename, (*_REQUIRED, "terminals"), left_out)
    terminals = read_flags(columns.pop("terminals"), "terminals")
    is_last = terminals
    if "episode_terminals" in columns:  # and then `terminals` may be set on earlier rows too
        is_last = read_flags(columns.pop("episode_terminals"), "episode_terminals")
    ends = ends_from_last_rows(is_last)
    terminated = (terminals & is_last)[ends - 1]

    if "version" in file:
        make_source = source_from_steps
    else:
        # In the oldest files, an action's reward lies beside the observation after it.
        make_source = source_with_final_rows
        stored_rewards = require_readable({"reward": columns["reward"]})["reward"]
        rewards = np.roll(stored_rewards[:], -1, axis=0)
        rewards[ends - 1] = 0
        columns["reward"] = rewards
    columns = drop_excluded(columns, exclude, left_out)
    source = make_source(_FORMAT_NAME, columns, ends, terminated, left_out)
    return source.with_metadata(attributes=attributes)


def read_episodes(file: "h5py.File", *, exclude: Sequence[str] = ()) -> Source:
    """Reads a file that has arrays for each episode, such as ``actions_7``."""
    left_out: dict[str, str] = {}
    keys = [key for key in file["columns"].asstr()[()] if key != "terminated"]
    count = int(file["num_episodes"][()])
    if count > len(file):
        raise FormatError(f"{file.filename} is damaged: it lacks some of its {count:,} episodes")
    indices = {f"episode {index}": index for index in range(count)}

    def open_episode(name: str) -> EpisodeColumns:
        index = indices[name]
        columns = as_columns(_arrays_of_episode(file, keys, index), name, _REQUIRED, left_out)
        kept = require_readable(drop_excluded(columns, exclude, left_out))
        return EpisodeColumns(_join_tuples(kept), bool(file[f"terminated_{index}"][()]))

    source = source_from_episodes(_FORMAT_NAME, list(indices), open_episode, left_out)
    version = {"version": file["version"]} if "version" in file else {}
    return source.with_metadata(attributes=pop_metadata(arrays_in(version)))


def _arrays_of_episode(file: "h5py.File", keys: Sequence[str], index: int) -> dict[str, Column]:
    """Returns an episode's arrays by their keys. Item 0 of a tuple has the key ``<key>.0``."""
    arrays = {}
    for key in keys:
        if f"{key}_{index}" in file:
            arrays[key] = file[f"{key}_{index}"]
            continue
        for item in itertools.count():
            array = file.get(f"{key}_{index}_{item}")
            if array is None:
                break
            arrays[f"{key}.{item}"] = array
    return arrays


def _join_tuples(columns: dict[str, Column]) -> dict[str, Nest]:
    """Makes one tuple of the columns ``<field>.0``, ``<field>.1`` and so on."""
    single = {}
    tuples: dict[str, tuple[Column, ...]] = {}
    for path, column in columns.items():
        field, dot, _ = path.partition(".")
        if dot:
            tuples[field] = (*tuples.get(field, ()), column)
        else:
            single[path] = column
    return {**single, **tuples}
