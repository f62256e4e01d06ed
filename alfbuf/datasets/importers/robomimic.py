"""robomimic's files: a group for each demonstration."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.datasets.importers import facts
from alfbuf.datasets.importers.groups import arrays_in, columns_of
from alfbuf.datasets.importers.source import Columns, Source, from_episodes, terminations, without
from alfbuf.errors import FormatError, InvalidValueError

_EVERY_DEMO = "all"


def read(
    file: Any,
    *,
    exclude: Sequence[str] = (),
    split: str | None = None,
    terminated: str | None = None,
) -> Source:
    left_out: dict[str, str] = {}
    demos = _demos(file, split)
    if others := len(file["data"]) - len(demos):
        left_out[f"{others:,} demos"] = f"not in the split {split!r}"

    def columns_in(demo: str) -> Columns:
        return columns_of(arrays_in(file["data"][demo]), demo, ("actions",), left_out)

    # A field that only some demos have can be excluded too.
    known = {path: None for demo in demos for path in columns_in(demo)} if exclude else {}
    dropped = known.keys() - without(known, exclude, left_out).keys()

    def read_demo(demo: str) -> tuple[Columns, bool]:
        columns = columns_in(demo)
        ends = np.array(file["data"][demo]["actions"].shape[:1], np.int64)
        is_terminated = bool(terminations(columns, terminated, ends[ends > 0]).any())
        return {path: columns[path] for path in columns if path not in dropped}, is_terminated

    source = from_episodes("robomimic", demos, read_demo, left_out)
    attributes = facts.attributes_of(file["data"])
    attributes.pop("total", None)  # the count of steps, which a split or a later write changes
    env_args = facts.parsed(attributes.pop("env_args", None))
    return source.with_facts(
        split=split,
        env_id=facts.at(env_args, "env_name"),
        fps=facts.at(env_args, "env_kwargs", "control_freq"),
        robot_type=_robot_type(facts.at(env_args, "env_kwargs", "robots")),
        env_args=env_args,
        attributes=attributes,
    )


def _robot_type(robots: Any) -> Any:
    """robosuite lists even a single robot."""
    return robots[0] if isinstance(robots, list) and len(robots) == 1 else robots


def _demos(file: Any, split: str | None) -> list[str]:
    """The names of the demos to take, by their numbers."""
    masks = file.get("mask", {})
    names = set(file["data"])
    if odd := [name for name in names if not re.fullmatch(r"demo_\d+", name)]:
        raise FormatError(f"{file.filename} is not robomimic's: {odd[0]!r} is no name of a demo")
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
        if missing := chosen - names:
            raise FormatError(f"{file.filename} lacks {min(missing)!r}, which {split!r} lists")
        names = chosen
    return sorted(names, key=lambda name: int(name.removeprefix("demo_")))
