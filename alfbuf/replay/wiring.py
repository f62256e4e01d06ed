"""Checks a replay buffer's parts, and makes its schema and its engine from them."""

from collections.abc import Sequence
from types import UnionType
from typing import NamedTuple

import torch

from alfbuf import engine
from alfbuf.engine.interface import Engine
from alfbuf.engine.plan import EngineOptions, Statistics
from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.nest.records import from_config
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.layouts import Env, layout_for
from alfbuf.replay.limiter import SamplesPerInsert
from alfbuf.replay.part import Part
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.selectors.online import Online
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.selectors.uniform import Uniform
from alfbuf.replay.settings import SETTINGS_ENTRY
from alfbuf.replay.transforms.normalize import Normalize
from alfbuf.replay.transforms.transform import Transform
from alfbuf.store.inputs import as_count
from alfbuf.store.record import Record
from alfbuf.store.schema import Entry, Schema
from alfbuf.store.store import Store


class Parts(NamedTuple):
    """The parts of one buffer or reader, as `checked_parts` returns them."""

    episodes: Episodes | None
    selector: Selector
    transforms: tuple[Transform, ...]
    limiter: SamplesPerInsert | None

    def each(self) -> list[Part]:
        """Returns all the parts as one flat list."""
        parts = [self.episodes, self.selector, *self.transforms, self.limiter]
        return [part for part in parts if part is not None]


def require_type(name: str, value: object, expected: type | UnionType, hint: str) -> None:
    """Raises unless the argument `name` has the `expected` type, which `hint` puts in words."""
    if not isinstance(value, expected):
        raise InvalidValueError(f"{name}: expected {hint}, got {value!r}")


def checked_parts(
    episodes: Episodes | str | Env | None,
    selector: Selector | None,
    transforms: Sequence[Transform],
    limiter: SamplesPerInsert | None,
) -> Parts:
    """Checks the types of a caller's arguments, and turns shorthands and defaults into parts.

    The transforms themselves, and their order, are checked later by `Pipeline`.
    """
    if isinstance(episodes, Env):
        episodes = layout_for(episodes)
    if isinstance(episodes, str):
        episodes = Episodes(episodes)
    if selector is None:
        selector = Uniform()
    if isinstance(selector, torch.nn.Module):
        raise InvalidValueError("a selector cannot be an nn.Module; it may hold one, unsaved")
    require_type("episodes", episodes, Episodes | None, "an env, a layout or Episodes(...)")
    require_type("selector", selector, Selector, "a selector, such as Prioritized()")
    require_type("transforms", transforms, list | tuple, "a list")
    require_type("limiter", limiter, SamplesPerInsert | None, "SamplesPerInsert(...)")
    return Parts(episodes, selector, tuple(map(from_config, transforms)), limiter)


def schema_of(
    record: Record,
    envs: int,
    max_length: int | None,
    max_bytes: int | None,
    parts: Parts,
    sync: bool,
) -> Schema:
    """Returns the schema of a buffer with these parts.

    It raises for every combination of fields and parts that cannot work, so that such a buffer is
    refused before any memory is taken.
    """
    endings = parts.episodes.endings(record) if parts.episodes else None
    pipeline = Pipeline(record, parts.episodes, parts.transforms)
    envs = as_count("num_environments", envs)
    state = {"settings": SETTINGS_ENTRY} | state_of(parts, record, envs)
    is_weighted = parts.selector.weighting() is not None
    if not sync:
        reason = _why_host_is_needed(parts, pipeline)
        if reason:
            raise UnsupportedError(f"sync=False reads nothing back from a GPU, but {reason}")
    return Schema(record, envs, max_length, state, endings, is_weighted, max_bytes)


def state_of(parts: Parts, record: Record, envs: int) -> dict[str, Entry]:
    """Returns the declarations of all the arrays that the parts need, by name."""
    state: dict[str, Entry] = {}
    for part in parts.each():
        state |= part.entries()
        state |= part.entries_for(record, parts.episodes, envs)
    return state


def running_statistics(parts: Parts, record: Record) -> Statistics | None:
    """Returns the running statistics that a `Normalize` among the parts needs, if one does."""
    for transform in parts.transforms:
        if isinstance(transform, Normalize) and parts.episodes:
            moments = transform.moments(record, parts.episodes)
            return moments.statistics if moments.is_running else None
    return None


def engine_of(store: Store, parts: Parts, sync: bool) -> Engine:
    """Returns the engine that writes to and samples from `store` as the parts say."""
    rate_limiter = None
    if parts.limiter:
        notes = store.runtime.arrays["limiter"]
        rate_limiter = parts.limiter.rate_limiter(store.state["drawn"], notes)
    # This ignores the buffer's transforms, since a reader's may need the next observation too.
    final_rows = parts.episodes is not None and not parts.episodes.stores_next
    statistics = running_statistics(parts, store.record)
    options = EngineOptions(parts.selector.weighting(), rate_limiter, final_rows, statistics, sync)
    return engine.engine_for(store, options)


def _why_host_is_needed(parts: Parts, pipeline: Pipeline) -> str | None:
    """Returns, for an error message, why the parts must read back from a GPU, or else None."""
    if parts.limiter:
        return "a limiter has to know on the host how many rows were added"
    if isinstance(parts.selector, Online) or not parts.selector.draw_rule():
        return f"{type(parts.selector).__name__} draws on the host"
    if pipeline.transform_on_host:
        return f"{type(pipeline.transform_on_host).__name__} works on the host here"
    return None
