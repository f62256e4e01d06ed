"""Adding and removing fields. The buffer gets a new store, over the columns that it keeps."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from alfbuf import nest
from alfbuf.buffers.edits import store_values
from alfbuf.byte_specs import is_ragged_or_text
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

# A dict in a spec.
_Dict: TypeAlias = dict[Hashable, Nest]


def with_field(data_spec: Nest, path: str, spec: Nest) -> Nest:
    """Returns `data_spec` with one more field. Dicts that are missing on its path are made."""
    _require_path(path)
    if any(is_within(each, path) for each in Record(data_spec).paths):
        raise FieldError(f"there is a field {path!r} already. set_field changes its values")
    if not Record(spec, path).paths:
        raise InvalidValueError(f"the spec of {path!r} has no fields")

    def add(node: _Dict, rest: str) -> Nest:
        first, dot, later = rest.partition(".")
        # Beside a flat key such as "a.b", a new "a.c" is a flat key too.
        has_dotted_keys = any(is_within(str(key), first) for key in node)
        if has_dotted_keys or not dot:
            return node | {rest: spec}
        return node | {first: add({}, later)}

    return _changed(data_spec, path, add)


def fills_of(path: str, spec: Nest, fill: Nest) -> dict[str, Nest]:
    """Returns the fill of each leaf of a new field, by the leaf's path.

    For a nested `spec`, a `fill` that is a dict has a value for each leaf. Any other serves all.
    """
    record = Record(spec, path)
    has_one_for_each = isinstance(fill, Mapping) and nest.is_nested(record.spec)
    values = record.flatten(fill) if has_one_for_each else [fill] * len(record.paths)
    return dict(zip(record.paths, values, strict=True))


def without_field(data_spec: Nest, path: str) -> Nest:
    """Returns `data_spec` without a field, and without the dicts that held nothing else."""
    _require_path(path)
    record = Record(data_spec)
    if not record.paths_in(path):
        raise FieldError(f"there is no field {path!r}, only {record.paths}")

    def remove(node: _Dict, rest: str) -> Nest:
        named = [key for key in node if str(key) == rest]
        if not named:
            named = [key for key in node if is_within(str(key), rest)]
        return {key: value for key, value in node.items() if key not in named}

    return _changed(data_spec, path, remove)


def change_fields(
    old: Store,
    schema: Schema,
    description: dict[str, object],
    fills: Mapping[str, Nest],
    attach: Callable[[Store], None],
) -> None:
    """Makes a store with the fields of `schema`, which shares the columns that stay with `old`.

    If anything fails, the buffer goes on with `old`.

    Args:
        description: of the new buffer, for a folder's manifest.
        fills: the value of each new leaf, by its path.
        attach: gives the buffer a store.
    """
    refuse_capture()
    old.runtime.require_writable()
    if old.lock.held():
        raise StateError("fields cannot change inside frozen(), since the buffer gets another lock")
    record = schema.record
    fill_rows = {}
    for path, fill in fills.items():
        leaf = record.indices[path]
        fill_rows[leaf] = _fill_row(path, record.specs[leaf], fill)

    def switch(new: Store, publish: Callable[[], None]) -> None:
        try:
            attach(new)
            old.invalidate()  # This comes first, so that no child writes rows that lack a field.
            publish()
        except BaseException:
            # If `publish` failed, `old` is invalid by now, and the folder has to be opened again.
            attach(old)
            raise

    with old.lock_when_no_write_is_open():
        old.runtime.cancel_claims()
        with _reshaped(old, schema, description) as (new, publish):
            new.activate()
            new.runtime.take_over_from(old.runtime)
            with new.lock:
                _fill_columns(new, fill_rows)
                if durability.is_on_disk(new):
                    _update_checksums(old, new, list(fill_rows))
                    durability.sync(new)
                run_uninterrupted(lambda: switch(new, publish))
                new.runtime.note_edits()
                reshaping.free_old_arrays(old, new)


def _require_path(path: str) -> None:
    if not isinstance(path, str) or not all(path.split(".")):
        raise InvalidValueError(f"path: expected a field's name, such as 'label', got {path!r:.80}")


def _changed(node: Nest, path: str, change: Callable[[_Dict, str], Nest]) -> Nest:
    """Returns a copy of `node` in which the deepest container on the way to `path` is changed.

    `change` gets that container and the rest of the path, and returns the new container.
    """
    items = children(node) if nest.is_nested(node) else {}
    for key, child in items.items():
        if nest.is_nested(child) and path.startswith(f"{key}."):
            changed = _changed(child, path.removeprefix(f"{key}."), change)
            if changed or not isinstance(node, dict):
                return with_children(node, {**items, key: changed})
            return change(node, str(key))  # This removes the dict that is empty now.
    if not isinstance(node, dict):
        raise UnsupportedError(
            f"only a dict can gain or lose a field, and {path!r} is in a {type(node).__name__}"
        )
    return change(node, path)


def _fill_row(path: str, spec: TensorSpec, fill: Nest) -> Array | None:
    """Converts `fill` to one row ``[1, *shape]``. Returns None for 0, which a new column has."""
    name = f"the fill of {path!r}"
    if type(fill) in (int, bool) and not fill:
        return None
    if is_ragged_or_text(spec):
        return as_objects(name, [fill], spec, (1,))
    is_number = np.isscalar(fill) or getattr(fill, "ndim", None) == 0
    fill_spec = TensorSpec((), spec.dtype) if is_number else spec
    return np.broadcast_to(as_values(name, fill, fill_spec, (), None), (1, *spec.shape))


@contextlib.contextmanager
def _reshaped(
    old: Store, schema: Schema, description: dict[str, object]
) -> Iterator[tuple[Store, Callable[[], None]]]:
    """Yields a store for `schema` over the columns of `old`, and a function that publishes it.

    For a folder, publishing replaces the manifest. In memory, there is nothing to publish.
    """
    if durability.is_on_disk(old):
        with folder.reshaped(old, schema, description) as (new, publish):
            yield new, publish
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


def _fill_columns(store: Store, fills: dict[int, Array | None]) -> None:
    """Gives every stored row that is not dropped the fill of each new leaf. Hold the lock."""
    if store.bytes:
        store.bytes.ends[:] = STALE
    for leaf, row in fills.items():
        if row is None:
            continue
        for env_ids, positions in Runs(store.oldest, store.next).in_chunks(row.nbytes):
            is_kept = ~store.are_dropped(env_ids, positions)
            env_ids = env_ids[is_kept]
            positions = positions[is_kept]
            if not len(positions):
                continue
            values = row.repeat(len(positions), 0)
            if leaf in store.schema.byte_leaves:
                values = store_values(store, env_ids, {leaf: values}, may_evict=False)[leaf]
            scatter((env_ids, positions % store.max_length), [store.columns[leaf]], [values])


def _update_checksums(old: Store, new: Store, added: list[int]) -> None:
    """Works out the checksums of the new store's rows, reading only the leaves that come or go.

    A row's checksum is a sum with a term for each leaf, so the old sum can be corrected.
    """
    assert old.checksums is not None and new.checksums is not None
    removed = [leaf for leaf, path in enumerate(old.record.paths) if path not in new.record.indices]
    row_bytes = sum(new.columns[leaf][:1, :1].nbytes for leaf in added)
    row_bytes += sum(old.columns[leaf][:1, :1].nbytes for leaf in removed)
    for env_ids, positions in Runs(new.oldest, new.next).in_chunks(row_bytes):
        # A dropped row gets the checksum of a blank one, since it may be blank already.
        sums = durability.place_terms(new, new.cursors, env_ids, positions)
        is_kept = ~new.are_dropped(env_ids, positions)
        kept_ids = env_ids[is_kept]
        kept_positions = positions[is_kept]
        sums[is_kept] = old.checksums[kept_ids, kept_positions % old.max_length]
        sums[is_kept] -= durability.stored_terms(old, removed, kept_ids, kept_positions)
        sums[is_kept] += durability.stored_terms(new, added, kept_ids, kept_positions)
        new.checksums[env_ids, positions % new.max_length] = sums
