"""Fitting a saved buffer's rows to another spec, or another number of envs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.byte_specs import is_object
from alfbuf.engine.byte_fields import present
from alfbuf.engine.reading import read_as_written, read_rows
from alfbuf.errors import FieldError, FormatError
from alfbuf.replay.copying import Fetch, route
from alfbuf.store.inputs import as_values
from alfbuf.store.objects import as_objects
from alfbuf.store.record import Record, is_within
from alfbuf.system.memory import Array


def adapted(source: Path, old: RingBuffer, record: Record, fill: Any) -> Fetch:
    """Gives the rows of `old` as `record` has them, with `fill` in the fields that are new."""
    stored = old.internals.store.record
    added = [path for path in record.paths if path not in stored.indices]
    fills = dict(fill) if isinstance(fill, Mapping) else {} if fill is None else {"": fill}
    if unused := [key for key in fills if key and not any(is_within(p, key) for p in added)]:
        raise FieldError(f"fill names {unused}, and the fields that are added are {added}")
    rows = {}
    for path, spec in zip(record.paths, record.specs, strict=True):
        if path in stored.indices:
            if (shape := stored.specs[stored.indices[path]].shape) != spec.shape:
                raise FormatError(f"{source} has {path!r} of shape {shape}, and not {spec.shape}")
        elif keys := [key for key in fills if is_within(path, key)]:
            rows[path] = _row(path, fills[max(keys, key=len)], spec)
        else:
            raise FormatError(
                f"{source} has the fields {stored.paths}, and data_spec has {record.paths}: "
                f"pass fill= with a value for {path!r}"
            )

    def fetch(path: str, env_ids: Array, positions: Array) -> Any:
        if path in rows:
            return rows[path].repeat(len(positions), 0)
        leaf = stored.indices[path]
        spec = record.specs[record.indices[path]]
        if record.shapes(path) == stored.shapes(path):
            return read_as_written(old.internals.engine, leaf, env_ids, positions, spec)
        values = present(
            stored.specs[leaf], read_rows(old.internals.engine, [leaf], env_ids, positions)[0]
        )
        return record.part(path).convert(values, positions.shape)[0]

    return fetch


def _row(path: str, value: Any, spec: Any) -> Any:
    if is_object(spec):
        return as_objects(f"the fill of {path!r}", [value], spec, (1,))
    value = np.full(spec.shape, value) if np.ndim(value) == 0 else value
    return as_values(f"the fill of {path!r}", value, spec, (), None)[None]


def rows_for(old: RingBuffer, envs: int) -> Array:
    """Under the lock: how many rows the envs of a copy with `envs` envs are given."""
    episodes = getattr(old, "episodes", None)
    if episodes is None:
        return old.internals.store.sizes()
    way = route(old.internals.store, episodes, episodes, envs)
    return np.bincount(way.targets, way.counts, 1).astype(np.int64)


def length_that_fits(old: RingBuffer, envs: int) -> int | None:
    """Under the lock: a `max_length` for `envs` envs that loses neither rows nor room."""
    if getattr(old, "episodes", None) is None or old.max_length is None:
        return old.max_length
    return max(-(-old.num_environments * old.max_length // envs), int(rows_for(old, envs).max()))
