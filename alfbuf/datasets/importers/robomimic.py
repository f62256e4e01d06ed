"""robomimic's files: a group for each demonstration."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from alfbuf.datasets.importers.column_sources import EpisodeColumns, source_from_episodes
from alfbuf.datasets.importers.columns import Columns
from alfbuf.datasets.importers.episode_ends import read_terminations
from alfbuf.datasets.importers.metadata import parse_if_json
from alfbuf.datasets.importers.named_arrays import arrays_in, as_columns, read_attributes
from alfbuf.datasets.importers.source import Source
from alfbuf.datasets.paths import drop_excluded, lookup
from alfbuf.errors import FormatError, InvalidValueError

if TYPE_CHECKING:
    import h5py

_EVERY_DEMO = "all"  # the value of split= that takes all of them


def read(
    file: "h5py.File",
    *,
    exclude: Sequence[str] = (),
    split: str | None = None,
    terminated: str | None = None,
) -> Source:
    """Reads a file. `from_hdf5` describes the options."""
    left_out: dict[str, str] = {}
    demos = _demos_in_split(file, split)
    other_demos = len(file["data"]) - len(demos)
    if other_demos:
        left_out[f"{other_demos:,} demos"] = f"not in the split {split!r}"

    def columns_of(demo: str) -> Columns:
        return as_columns(arrays_in(file["data"][demo]), demo, ("actions",), left_out)

    # The paths of all demos count, so that a field which only some have can be excluded too.
    all_paths: dict[str, None] = {}
    if exclude:
        for demo in demos:
            all_paths |= dict.fromkeys(columns_of(demo))
    dropped = all_paths.keys() - drop_excluded(all_paths, exclude, left_out).keys()

    def open_demo(demo: str) -> EpisodeColumns:
        columns = columns_of(demo)
        length = file["data"][demo]["actions"].shape[0]
        ends = np.array([length] if length else [], np.int64)
        is_terminated = bool(read_terminations(columns, terminated, ends).any())
        kept = {path: column for path, column in columns.items() if path not in dropped}
        return EpisodeColumns(kept, is_terminated)

    source = source_from_episodes("robomimic", demos, open_demo, left_out)
    return source.with_metadata(split=split, **_metadata_of(file))


def _metadata_of(file: "h5py.File") -> dict[str, object]:
    attributes = read_attributes(file["data"])
    attributes.pop("total", None)  # the count of steps, which a split or a later write changes
    env_args = parse_if_json(attributes.pop("env_args", None))
    robot_type = lookup(env_args, "env_kwargs", "robots")
    if isinstance(robot_type, list) and len(robot_type) == 1:  # robosuite lists even a single robot
        robot_type = robot_type[0]
    return {
        "env_id": lookup(env_args, "env_name"),
        "fps": lookup(env_args, "env_kwargs", "control_freq"),
        "robot_type": robot_type,
        "env_args": env_args,
        "attributes": attributes,
    }


def _demos_in_split(file: "h5py.File", split: str | None) -> list[str]:
    """Returns the names of the demos to take, in the order of their numbers.

    robomimic calls a split a mask. It is an array of the names of its demos.
    """
    masks = file.get("mask", {})
    names = set(file["data"])
    for name in names:
        if not re.fullmatch(r"demo_\d+", name):
            raise FormatError(f"{file.filename} is not robomimic's: {name!r} is no name of a demo")
    offered = [*masks, _EVERY_DEMO]
    if split is None and len(masks):
        raise InvalidValueError(
            f"{file.filename} sorts its demos into splits, which may keep training apart from "
            f"validation: pass split=, with one of {offered}"
        )
    if split is not None and split not in offered:
        raise InvalidValueError(f"split must be one of {offered}, got {split!r}")
    if split is not None and split in masks:
        chosen = set(masks[split].asstr()[()]) if masks[split].size else set()
        missing = chosen - names
        if missing:
            raise FormatError(f"{file.filename} lacks {min(missing)!r}, which {split!r} lists")
        names = chosen
    return sorted(names, key=lambda name: int(name.removeprefix("demo_")))
