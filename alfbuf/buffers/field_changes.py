"""Adding and removing fields. The buffer gets a new store, over the columns that it keeps."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from alfbuf import nest
from alfbuf.buffers.edits import store_values
from alfbuf.byte_specs import is_object
from alfbuf.engine.writing import scatter
from alfbuf.errors import FieldError, InvalidValueError, StateError, UnsupportedError
from alfbuf.formats import durability, folder
from alfbuf.nest.structure import Nest, children, with_children
from alfbuf.specs import TensorSpec
from alfbuf.store import reshaping
from alfbuf.store.byte_ring import STALE
from alfbuf.store.index import Runs
from alfbuf.store.inputs import as_values
from alfbuf.store.objects import as_objects
from alfbuf.store.record import Record, is_within
from alfbuf.store.runtime import runtime_bytes
from alfbuf.store.schema import Schema
from alfbuf.store.store import Store, new_memory
from alfbuf.store.tensors import refuse_capture
from alfbuf.system.memory import Array
from alfbuf.system.signals import run_uninterrupted


def with_field(data_spec: Nest, path: Any, spec: Nest) -> Nest:
    """`data_spec` with one more field. Dicts that are missing on the way to it are made."""
    _require_path(path)
    if any(is_within(each, path) for each in Record(data_spec).paths):
        raise FieldError(f"there is a field {path!r} already. set_field changes its values")
    if not Record(spec, path).paths:
        raise InvalidValueError(f"the spec of {path!r} has no fields")

    def add(node: dict[Any, Any], rest: str) -> Nest:
        first, dot, later = rest.partition(".")
        has_dotted_keys = any(is_within(str(key), first) for key in node)
        if has_dotted_keys or not dot:
            return node | {rest: spec}
        return node | {first: add({}, later)}

    return _changed(data_spec, path, add)


def fills_of(path: str, spec: Nest, fill: Any) -> dict[str, Any]:
    """The value of each leaf of a new field, by its path. A dict has one for each."""
    record = Record(spec, path)
    is_one_each = isinstance(fill, Mapping) and nest.is_nested(record.spec)
    values = record.flatten(fill) if is_one_each else [fill] * len(record.paths)
    return dict(zip(record.paths, values, strict=True))


def without_field(data_spec: Nest, path: Any) -> Nest:
    """`data_spec` without a field, and without the dicts that held nothing else."""
    _require_path(path)
    record = Record(data_spec)
    if not record.paths_in(path):
        raise FieldError(f"there is no field {path!r}, only {record.paths}")

    def remove(node: dict[Any, Any], rest: str) -> Nest:
        named = [key for key in node if str(key) == rest]
        named = named or [key for key in node if is_within(str(key), rest)]
        return {key: value for key, value in node.items() if key not in named}

    return _changed(data_spec, path, remove)


def change_fields(
    old: Store,
    schema: Schema,
    description: dict[str, Any],
    fills: Mapping[str, Any],
    attach: Callable[[Store], None],
) -> None:
    """Has `attach` take a store with the fields of `schema`. If it raises, `old` goes on.

    Args:
        fills: the value of each new leaf, by its path.
    """
    refuse_capture()
    old.runtime.require_writable()
    if old.lock.held():
        raise StateError("fields cannot change inside frozen(), since the buffer gets another lock")
    record = schema.record
    values = {record.indices[path]: value for path, value in fills.items()}
    rows = {leaf: _row(record.paths[leaf], record.specs[leaf], values[leaf]) for leaf in values}

    def switch(new: Store, publish: Callable[[], None]) -> None:
        try:
            attach(new)
            old.retire()  # first, so that no child goes on writing rows that lack a field
            publish()
        except BaseException:
            attach(old)  # If a rename failed, it is retired, and the folder has to be opened again.
            raise

    with old.lock_when_no_write_is_open():
        old.runtime.cancel_claims()
        with _reshaped(old, schema, description) as (new, publish):
            new.begin_alone()
            new.runtime.take_over_from(old.runtime)
            with new.lock:
                _fill(new, rows)
                if durability.is_on_disk(new):
                    _sum_again(old, new, [*rows])
                    durability.sync(new)
                run_uninterrupted(lambda: switch(new, publish))
                new.runtime.note_edits()
                reshaping.free_old_arrays(old, new)


def _require_path(path: Any) -> None:
    if not isinstance(path, str) or not all(path.split(".")):
        raise InvalidValueError(f"path: expected a field's name, such as 'label', got {path!r:.80}")


def _changed(node: Nest, path: str, change: Callable[[dict[Any, Any], str], Nest]) -> Nest:
    """`node`, with `change` made to the deepest container on the way to `path`."""
    items = children(node) if nest.is_nested(node) else {}
    for key, child in items.items():
        if nest.is_nested(child) and path.startswith(f"{key}."):
            changed = _changed(child, path.removeprefix(f"{key}."), change)
            if changed or not isinstance(node, dict):
                return with_children(node, {**items, key: changed})
            return change(node, str(key))  # which removes the dict that is empty now
    if not isinstance(node, dict):
        raise UnsupportedError(
            f"only a dict can gain or lose a field, and {path!r} is in a {type(node).__name__}"
        )
    return change(node, path)


def _row(path: str, spec: TensorSpec, fill: Any) -> Array | None:
    """`fill` as one converted value ``[1, *shape]``, or None if a new column has it already."""
    name = f"the fill of {path!r}"
    if type(fill) in (int, bool) and not fill:
        return None
    if is_object(spec):
        return as_objects(name, [fill], spec, (1,))
    is_number = np.isscalar(fill) or getattr(fill, "ndim", None) == 0
    one = TensorSpec((), spec.dtype) if is_number else spec
    return np.broadcast_to(as_values(name, fill, one, (), None), (1, *spec.shape))


@contextlib.contextmanager
def _reshaped(
    old: Store, schema: Schema, description: dict[str, Any]
) -> Iterator[tuple[Store, Callable[[], None]]]:
    """As `folder.reshaped`, for any store."""
    if durability.is_on_disk(old):
        with folder.reshaped(old, schema, description) as both:
            yield both
        return
    schema = reshaping.with_sizes_of(old, schema)
    if not old.on_host and schema.stays_on_host:
        raise UnsupportedError(
            f"a field of no fixed size is stored on the host, not on {old.device}"
        )
    allocation = reshaping.reshaped_allocation(
        old,
        schema,
        schema.block_entries(old.on_host),
        lambda _, size: new_memory(size, old.is_shared, can_grow=True),
        new_memory(runtime_bytes(schema), old.is_shared, can_grow=True),
    )
    new = Store(schema, old.device, allocation, old.on_device)
    reshaping.fill_new_arrays(old, new)
    yield new, lambda: None


def _fill(store: Store, fills: dict[int, Array | None]) -> None:
    if store.bytes:
        store.bytes.ends[:] = STALE
    for leaf, row in fills.items():
        if row is None:
            continue
        for env_ids, positions in Runs(store.oldest, store.next).in_chunks(row.nbytes):
            is_kept = ~store.are_dropped(env_ids, positions)
            env_ids = env_ids[is_kept]
            positions = positions[is_kept]
            values = row.repeat(len(positions), 0)
            if leaf in store.schema.byte_leaves and len(positions):
                values = store_values(store, env_ids, {leaf: values}, may_evict=False)[leaf]
            if len(positions):
                scatter((env_ids, positions % store.max_length), [store.columns[leaf]], [values])


def _sum_again(old: Store, new: Store, added: list[int]) -> None:
    """The new checksums, from the old ones and from only the leaves that come or go."""
    assert old.checksums is not None and new.checksums is not None
    removed = [leaf for leaf, path in enumerate(old.record.paths) if path not in new.record.indices]
    row_bytes = sum(new.columns[leaf][:1, :1].nbytes for leaf in added)
    row_bytes += sum(old.columns[leaf][:1, :1].nbytes for leaf in removed)
    for env_ids, positions in Runs(new.oldest, new.next).in_chunks(row_bytes):
        # A dropped row gets the checksum of a blank one, since it may be blank already.
        sums = durability.place_terms(new, new.cursors, env_ids, positions)
        is_kept = ~new.are_dropped(env_ids, positions)
        kept = env_ids[is_kept], positions[is_kept]
        sums[is_kept] = old.checksums[kept[0], kept[1] % old.max_length]
        sums[is_kept] -= durability.stored_terms(old, removed, *kept)
        sums[is_kept] += durability.stored_terms(new, added, *kept)
        new.checksums[env_ids, positions % new.max_length] = sums
