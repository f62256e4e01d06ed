"""From a replay buffer's parts to its schema and its engine."""

from typing import Any, NamedTuple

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
from alfbuf.replay.transforms.normalize import Normalize
from alfbuf.replay.transforms.transform import Transform
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count
from alfbuf.store.record import Record
from alfbuf.store.schema import Entry, Schema
from alfbuf.store.store import Store


class Parts(NamedTuple):
    episodes: Episodes | None
    selector: Selector
    transforms: tuple[Transform, ...]
    limiter: SamplesPerInsert | None

    def each(self) -> list[Part]:
        parts = [self.episodes, self.selector, *self.transforms, self.limiter]
        return [part for part in parts if part is not None]


def require_kind(name: str, value: Any, kind: Any, hint: str) -> None:
    if not isinstance(value, kind):
        raise InvalidValueError(f"{name}: expected {hint}, got {value!r}")


def checked_parts(episodes: Any, selector: Any, transforms: Any, limiter: Any) -> Parts:
    episodes = layout_for(episodes) if isinstance(episodes, Env) else episodes
    episodes = Episodes(episodes) if isinstance(episodes, str) else episodes
    selector = Uniform() if selector is None else selector
    if isinstance(selector, torch.nn.Module):
        raise InvalidValueError("a selector cannot be an nn.Module; it may hold one, unsaved")
    require_kind("episodes", episodes, Episodes | None, "an env, a layout or Episodes(...)")
    require_kind("selector", selector, Selector, "a selector, such as Prioritized()")
    require_kind("transforms", transforms, list | tuple, "a list")
    require_kind("limiter", limiter, SamplesPerInsert | None, "SamplesPerInsert(...)")
    return Parts(episodes, selector, tuple(map(from_config, transforms)), limiter)


def schema_of(
    record: Record,
    envs: int,
    max_length: int | None,
    max_bytes: int | None,
    parts: Parts,
    sync: bool,
) -> Schema:
    """It refuses what cannot work before any memory is taken."""
    endings = parts.episodes.endings(record) if parts.episodes else None
    pipeline = Pipeline(record, parts.episodes, parts.transforms)
    envs = as_count("num_environments", envs)
    # The settings that were assigned after the parts were made. -1 means that one was not.
    state = {"settings": Entry(TensorSpec((16,), "float64"), initial=-1)}
    state |= state_of(parts, record, envs)
    is_weighted = parts.selector.weighting() is not None
    if not sync and (obstacle := _why_host_is_needed(parts, pipeline)):
        raise UnsupportedError(f"sync=False reads nothing back from a GPU, but {obstacle}")
    return Schema(record, envs, max_length, state, endings, is_weighted, max_bytes)


def state_of(parts: Parts, record: Record, envs: int) -> dict[str, Entry]:
    """The arrays that the parts need, by name."""
    state: dict[str, Entry] = {}
    for part in parts.each():
        state |= part.entries() | part.entries_for(record, parts.episodes, envs)
    return state


def running_statistics(parts: Parts, record: Record) -> Statistics | None:
    """Those that a buffer with these parts has to keep, if any."""
    for transform in parts.transforms:
        if isinstance(transform, Normalize) and parts.episodes:
            moments = transform.moments(record, parts.episodes)
            return moments.statistics if moments.is_running else None
    return None


def _why_host_is_needed(parts: Parts, pipeline: Pipeline) -> str | None:
    if parts.limiter:
        return "a limiter has to know on the host how many rows were added"
    if isinstance(parts.selector, Online) or not parts.selector.choice():
        return f"{type(parts.selector).__name__} draws on the host"
    if pipeline.needs_host:
        return f"{type(pipeline.needs_host).__name__} works on the host here"
    return None


def engine_of(store: Store, parts: Parts, sync: bool) -> Engine:
    limiter = parts.limiter
    rate_limiter = (
        limiter.rate_limiter(store.state["drawn"], store.runtime.arrays["limiter"])
        if limiter
        else None
    )
    # A reader's transforms may need the next observation, though the buffer's do not.
    final_rows = parts.episodes is not None and not parts.episodes.stores_next
    statistics = running_statistics(parts, store.record)
    needs = EngineOptions(parts.selector.weighting(), rate_limiter, final_rows, statistics, sync)
    return engine.engine_for(store, needs)
