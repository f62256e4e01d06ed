"""Fits the rows of a saved buffer to another spec, or to another number of envs."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.engine.byte_fields import present
from alfbuf.engine.reading import read_as_written, read_rows
from alfbuf.errors import FieldError, FormatError
from alfbuf.nest.structure import Nest
from alfbuf.replay.copying import Fetch, route
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_values
from alfbuf.store.objects import as_objects
from alfbuf.store.record import Record, is_within
from alfbuf.system.memory import Array


def adapting_fetch(source: Path, old: RingBuffer, record: Record, fill: Nest) -> Fetch:
    """Returns a function that reads rows of `old` with the fields, dtypes and codecs of `record`.

    Args:
        source: the path that `old` was loaded from, for error messages.
        fill: the argument of `load` that gives the values of the fields that `old` lacks.

    Raises:
        FormatError: if a field has another shape in `old`, or is new and has no fill value.
        FieldError: if `fill` names a field that is not new.
    """
    stored = old.internals.store.record
    fill_rows = _fill_rows(source, stored, record, fill)

    def fetch(path: str, env_ids: Array, positions: Array) -> Nest:
        if path in fill_rows:
            return fill_rows[path].repeat(len(positions), 0)
        engine = old.internals.engine
        leaf = stored.indices[path]
        if record.shapes(path) == stored.shapes(path):
            spec = record.specs[record.indices[path]]
            return read_as_written(engine, leaf, env_ids, positions, spec)
        [rows] = read_rows(engine, [leaf], env_ids, positions)
        values = present(stored.specs[leaf], rows)
        [converted] = record.part(path).convert(values, positions.shape)
        return converted

    return fetch


def rows_per_env(old: RingBuffer, envs: int) -> Array:
    """Returns how many rows each env gets when `old` is copied to a buffer with `envs` envs.

    The caller must hold the lock of `old`.
    """
    episodes = getattr(old, "episodes", None)
    if episodes is None:
        return old.internals.store.sizes()
    routing = route(old.internals.store, episodes, episodes, envs)
    return np.bincount(routing.targets, weights=routing.counts, minlength=1).astype(np.int64)


def length_that_fits(old: RingBuffer, envs: int) -> int | None:
    """Returns a `max_length` at which `envs` envs hold every row of `old`, and have as many slots.

    The caller must hold the lock of `old`.
    """
    if getattr(old, "episodes", None) is None or old.max_length is None:
        return old.max_length
    total_slots = old.num_environments * old.max_length
    slots_per_env = (total_slots + envs - 1) // envs
    return max(slots_per_env, int(rows_per_env(old, envs).max()))


def _fill_rows(source: Path, stored: Record, wanted: Record, fill: Nest) -> dict[str, Array]:
    """Returns one row of fill for each new leaf, by path. It checks the other leaves' shapes."""
    added = [path for path in wanted.paths if path not in stored.indices]
    fills = _fills_by_path(fill)
    unused = [key for key in fills if key and not any(is_within(path, key) for path in added)]
    if unused:
        raise FieldError(f"fill names {unused}, and the fields that are added are {added}")
    rows = {}
    for path, spec in zip(wanted.paths, wanted.specs, strict=True):
        if path in stored.indices:
            shape = stored.specs[stored.indices[path]].shape
            if shape != spec.shape:
                raise FormatError(f"{source} has {path!r} of shape {shape}, and not {spec.shape}")
            continue
        enclosing_paths = [key for key in fills if is_within(path, key)]
        if not enclosing_paths:
            raise FormatError(
                f"{source} has the fields {stored.paths}, and data_spec has {wanted.paths}: "
                f"pass fill= with a value for {path!r}"
            )
        innermost = max(enclosing_paths, key=len)
        rows[path] = _as_row(path, fills[innermost], spec)
    return rows


def _fills_by_path(fill: Nest) -> dict[str, Nest]:
    """Returns `fill` as a dict by path. A single value gets the path "" of the whole record."""
    if fill is None:
        return {}
    return dict(fill) if isinstance(fill, Mapping) else {"": fill}


def _as_row(path: str, value: Nest, spec: TensorSpec) -> Array:
    """Converts a fill value to one row, ``[1, *shape]``. A scalar fills the whole row."""
    name = f"the fill of {path!r}"
    if is_ragged_or_text(spec):
        return as_objects(name, [value], spec, (1,))
    if np.ndim(value) == 0:
        value = np.full(spec.shape, value)
    row: Array = as_values(name, value, spec, (), None)[None]
    return row
