"""Diffusion Policy's zarr stores: flat arrays in ``data``, and ``meta/episode_ends``."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from alfbuf.datasets.importers.column_sources import source_from_steps
from alfbuf.datasets.importers.columns import (
    NOT_FOR_EACH_ROW,
    Column,
    ScalarColumn,
    Unreadable,
    count_rows,
    require_readable,
)
from alfbuf.datasets.importers.episode_ends import checked_ends, read_terminations
from alfbuf.datasets.importers.source import Source
from alfbuf.datasets.importers.zarr_store import ZarrStore, holds_numbers
from alfbuf.datasets.paths import drop_excluded
from alfbuf.errors import FormatError

EPISODE_ENDS = "meta/episode_ends"


def read(
    path: Path,
    stack: contextlib.ExitStack,
    *,
    exclude: Sequence[str] = (),
    terminated: str | None = None,
    allow_missing_chunks: bool = False,
) -> Source:
    """Reads a folder or a zip file. `from_zarr` describes the options."""
    store = ZarrStore(path, stack, allow_missing_chunks)
    prefix = _dataset_prefix(store.arrays, path)
    left_out: dict[str, str] = {}

    def open_array(key: str) -> Any:
        return store.open_array(prefix + key, origin=f"{path}: {key!r}")

    keys = _keys_of_fields(store, prefix, left_out)
    kept = require_readable(drop_excluded(keys, exclude, left_out))
    columns: dict[str, Column] = {}
    for field, key in keys.items():
        if field in kept or field == terminated:  # that field is read even if it is excluded
            if isinstance(key, Unreadable):
                raise FormatError(f"terminated: {field!r} {key.reason}")
            columns[field] = open_array(key)
    if "reward" in columns:
        columns["reward"] = ScalarColumn(columns["reward"])

    stored_ends = open_array(EPISODE_ENDS)[...]
    ends = checked_ends(stored_ends, count_rows(columns, str(path)), f"{path}: {EPISODE_ENDS}")
    is_terminated = read_terminations(columns, terminated, ends)
    columns = {field: columns[field] for field in kept}
    source = source_from_steps("Diffusion Policy", columns, ends, is_terminated, left_out)

    attributes: dict[str, object] = {}
    for group in ("", "data/", "meta/"):
        attributes |= store.attributes_of(prefix + group)
    return source.with_metadata(attributes=attributes)


def _dataset_prefix(keys: Iterable[str], path: Path) -> str:
    """Returns the folders that the dataset lies in, such as ``"pusht.zarr/"``, or ``""``.

    A zip file that was made of a folder has that folder's name before every key.
    """
    prefixes = [
        key.removesuffix(EPISODE_ENDS)
        for key in keys
        if key == EPISODE_ENDS or key.endswith(f"/{EPISODE_ENDS}")
    ]
    if not prefixes:
        raise FormatError(f"{path} is not in Diffusion Policy's layout: it has no {EPISODE_ENDS}")
    if "" in prefixes:
        return ""
    if len(prefixes) > 1:
        raise FormatError(f"{path} holds several datasets, {prefixes!r:.200}: name one's folder")
    return prefixes[0]


def _keys_of_fields(
    store: ZarrStore, prefix: str, left_out: dict[str, str]
) -> dict[str, str | Unreadable]:
    """Returns for each field the key of its array, without `prefix`.

    Every array in ``data`` but ``action`` and ``reward`` becomes a field of the observation. The
    arrays outside ``data`` are noted in `left_out`.
    """
    keys: dict[str, str | Unreadable] = {}
    for full_key, metadata in store.arrays.items():
        key = full_key.removeprefix(prefix)
        if not full_key.startswith(prefix) or key == EPISODE_ENDS:
            continue
        if not key.startswith("data/"):
            left_out[key] = NOT_FOR_EACH_ROW
            continue
        name = key.removeprefix("data/").replace("/", ".")
        field = name if name in ("action", "reward") else f"observation.{name}"
        keys[field] = key if holds_numbers(metadata) else Unreadable("does not hold numbers")
    return keys
