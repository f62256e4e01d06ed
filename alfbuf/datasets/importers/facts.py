"""What a source says of its whole dataset, as a buffer's metadata."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from alfbuf.errors import InvalidValueError
from alfbuf.store import json_values
from alfbuf.store.metadata_slots import MAX_BYTES

_ROOM = MAX_BYTES * 3 // 4  # the rest is for the user's own notes
_LARGEST_ARRAY = 64  # values; a larger one, such as a policy's weights, describes nothing

_logger = logging.getLogger("alfbuf")


def name_of(path: Path) -> str:
    """A dataset's name, which tells nothing of where it lies on this machine."""
    path = Path(os.path.abspath(path))  # not resolved: a link into a cache has the better name
    if path.match("datasets--*/snapshots/*"):  # Hugging Face's cache
        return path.parents[1].name.removeprefix("datasets--").replace("--", "/")
    return path.name


def is_small(array: Any) -> bool:
    """Whether an array of an HDF5 file is few enough numbers or texts to be a fact."""
    is_text = (array.dtype.metadata or {}).get("vlen") in (str, bytes)
    return bool(array.size <= _LARGEST_ARRAY and (is_text or array.dtype.kind in "biufSU"))


def attributes_of(group: Any) -> dict[str, Any]:
    """Those of an HDF5 group. One of a type that h5py cannot read is no reason to fail."""
    found = {}
    for key in group.attrs:
        with contextlib.suppress(OSError, TypeError):
            found[key] = with_text(group.attrs[key])
    return found


def with_text(value: Any) -> Any:
    """A value from h5py, with `str` in place of its bytes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        value = value.tolist()
    if isinstance(value, list):
        return [with_text(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def parsed(text: Any) -> Any:
    """The value that `text` spells as JSON. Anything else stays as it is."""
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return text


def at(value: Any, *keys: str) -> Any:
    """What lies under `keys` in nested dicts, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def that_fit(
    facts: Mapping[str, Any], present: Mapping[str, Any], left_out: dict[str, str]
) -> dict[str, Any]:
    """As many of `facts` as fit beside the metadata `present`. The largest go into `left_out`.

    Each item of a dict among them is kept or left out by itself. None is no fact.
    """
    sizes = {path: _size_of(path, value) for path, value in _items(facts)}
    fitting = set()
    total = len(json_values.encode(present, MAX_BYTES))
    for path in sorted(sizes, key=sizes.__getitem__):
        total += sizes[path]
        if total <= _ROOM:
            fitting.add(path)
    kept: dict[str, Any] = {}
    for path, value in _items(facts):
        if path in fitting:
            holder = kept.setdefault(path[0], {}) if len(path) > 1 else kept
            holder[path[-1]] = value
    if lost := [".".join(map(str, path)) for path in sizes if path not in fitting]:
        left_out |= dict.fromkeys(lost, "too large for metadata, or no JSON value")
        _logger.warning("metadata cannot hold %.300r, which the import leaves out", lost)
    return kept


def _items(facts: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in facts.items():
        if isinstance(value, dict):
            yield from (((key, name), item) for name, item in value.items())
        elif value is not None:
            yield (key,), value


def _size_of(path: tuple[str, ...], value: Any) -> int:
    """No fewer bytes than the value takes with its keys. More than all room, if it is no JSON."""
    for key in reversed(path):
        value = {key: value}
    try:
        return len(json_values.encode(value, _ROOM))
    except InvalidValueError:
        return _ROOM + 1
