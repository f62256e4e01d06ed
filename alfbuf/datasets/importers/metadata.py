"""Turning what a dataset says of itself as a whole into a buffer's metadata."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alfbuf.errors import InvalidValueError
from alfbuf.store import json_values
from alfbuf.store.metadata_slots import MAX_BYTES

_BUDGET_BYTES = MAX_BYTES * 3 // 4  # the rest is for the user's own notes

# A dataset's folder in Hugging Face's cache. Its files are links to other places in the cache.
HUB_SNAPSHOT = "datasets--*/snapshots/*"

_logger = logging.getLogger("alfbuf")


def dataset_name(path: Path) -> str:
    """Returns a name for the dataset at `path` that does not tell where it lies on this machine."""
    path = Path(os.path.abspath(path))  # not resolved: a link into a cache has the better name
    if path.match(HUB_SNAPSHOT):
        return path.parents[1].name.removeprefix("datasets--").replace("--", "/")
    return path.name


def parse_if_json(text: Any) -> Any:
    """Returns the value that `text` spells as JSON. Anything else is returned as it is."""
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return text


def items_that_fit(
    wanted: Mapping[str, object], present: Mapping[str, Any], left_out: dict[str, str]
) -> dict[str, Any]:
    """Returns as much of the metadata `wanted` as fits beside the metadata that is `present`.

    The smallest items are kept. The others are noted in `left_out`, and a warning is logged. Each
    item of a dict in `wanted` is kept or left out by itself. A value of None is dropped.
    """
    items = _split_into_items(wanted)
    sizes = {keys: _encoded_size(keys, value) for keys, value in items.items()}
    fitting = set()
    total = len(json_values.encode(present, MAX_BYTES))
    for keys in sorted(sizes, key=lambda keys: sizes[keys]):
        total += sizes[keys]
        if total <= _BUDGET_BYTES:
            fitting.add(keys)

    kept: dict[str, Any] = {}
    lost = []
    for keys, value in items.items():
        if keys not in fitting:
            lost.append(".".join(str(key) for key in keys))
        elif len(keys) == 1:
            kept[keys[0]] = value
        else:
            outer, inner = keys
            kept.setdefault(outer, {})[inner] = value
    if lost:
        left_out |= dict.fromkeys(lost, "too large for metadata, or no JSON value")
        _logger.warning("metadata cannot hold %.300r, which the import leaves out", lost)
    return kept


def _split_into_items(metadata: Mapping[str, object]) -> dict[tuple[str, ...], object]:
    """Returns each value by its key, or if it is a dict, each value in that by both keys."""
    items: dict[tuple[str, ...], object] = {}
    for key, value in metadata.items():
        if isinstance(value, dict):
            for inner_key, inner_value in value.items():
                items[key, inner_key] = inner_value
        elif value is not None:
            items[(key,)] = value
    return items


def _encoded_size(keys: tuple[str, ...], value: object) -> int:
    """Returns an upper bound on the bytes that a value takes with its keys.

    For a value that is too large, or is no JSON value, it returns more than the whole budget.
    """
    item: Any = value
    for key in reversed(keys):
        item = {key: item}
    try:
        return len(json_values.encode(item, _BUDGET_BYTES))
    except InvalidValueError:
        return _BUDGET_BYTES + 1
