"""d3rlpy's files: flat arrays up to its release 1, and arrays for each episode since."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.datasets.importers.groups import arrays_in, columns_of, take_facts
from alfbuf.datasets.importers.source import (
    Columns,
    Source,
    ends_at,
    from_episodes,
    from_final_rows,
    from_steps,
    read_flags,
    require_readable,
    without,
)
from alfbuf.errors import FormatError

_KIND = "d3rlpy"
_REQUIRED = ("observations", "actions", "rewards")


def read_flat(file: Any, *, exclude: Sequence[str] = ()) -> Source:
    left_out: dict[str, str] = {}
    arrays = arrays_in(file)
    attributes = take_facts(arrays)
    columns = columns_of(arrays, file.filename, (*_REQUIRED, "terminals"), left_out)
    is_last = terminals = read_flags(columns.pop("terminals"), "terminals")
    if "episode_terminals" in columns:  # and then `terminals` may be set on earlier rows too
        is_last = read_flags(columns.pop("episode_terminals"), "episode_terminals")
    ends = ends_at(is_last)
    build = from_steps
    if "version" not in file:  # an action's reward then lies beside the observation after it
        columns["reward"], build = np.roll(columns["reward"][:], -1, axis=0), from_final_rows
        columns["reward"][ends - 1] = 0
    terminated = (terminals & is_last)[ends - 1]
    source = build(_KIND, without(columns, exclude, left_out), ends, terminated, left_out)
    return source.with_facts(attributes=attributes)


def read_episodes(file: Any, *, exclude: Sequence[str] = ()) -> Source:
    left_out: dict[str, str] = {}
    keys = [key for key in file["columns"].asstr()[()] if key != "terminated"]

    def read(name: str) -> tuple[Columns, bool]:
        index = name.removeprefix("episode ")
        arrays = Columns()
        tuples = Columns()
        for key in keys:
            if f"{key}_{index}" in file:
                arrays[key] = file[f"{key}_{index}"]
                continue
            parts = (file.get(f"{key}_{index}_{part}") for part in itertools.count())
            for part, array in enumerate(itertools.takewhile(lambda x: x is not None, parts)):
                arrays[f"{key}.{part}"] = array
        columns = without(columns_of(arrays, name, _REQUIRED, left_out), exclude, left_out)
        require_readable(columns)
        for path in [path for path in columns if "." in path]:
            head = path.partition(".")[0]
            tuples[head] = (*tuples.get(head, ()), columns.pop(path))
        return columns | tuples, bool(file[f"terminated_{index}"][()])

    count = int(file["num_episodes"][()])
    if count > len(file):
        raise FormatError(f"{file.filename} is damaged: it lacks some of its {count:,} episodes")
    source = from_episodes(_KIND, [f"episode {index}" for index in range(count)], read, left_out)
    version = {"version": file["version"]} if "version" in file else {}
    return source.with_facts(attributes=take_facts(arrays_in(version)))
