"""A report on a saved file or a folder. It reads them where they lie, and changes nothing."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.ring_buffer import PathLike
from alfbuf.errors import FormatError
from alfbuf.formats import folder
from alfbuf.formats.description import bare_schema, reading
from alfbuf.formats.file import Archive, runs
from alfbuf.formats.state_dict import check_cursors
from alfbuf.specs import CARRIERS, TensorSpec, dtype_name
from alfbuf.store.index import CURSORS, EPISODE, EPISODE_MASK, NEXT, OLDEST
from alfbuf.store.inputs import widen_bfloat16
from alfbuf.store.schema import CURSORS_KEY, STATE, Entry, Kind, Place
from alfbuf.system.memory import Array

# The stored rows of an array, by its key and the spec of a row: for each env, in pieces.
Stored = Callable[[str, TensorSpec], Iterator[Iterator[Array]]]


def describe(path: PathLike) -> str:
    """The spec, fill, bytes, episodes and each field's range, as lines of text."""
    source = Path(path)
    with reading(source):
        description, cursors, size, stored = (_folder if source.is_dir() else _file)(source)
        schema = bare_schema(description)
        record = schema.record
        sizes, capacity = cursors[NEXT] - cursors[OLDEST], schema.envs * schema.max_length
        lines = [
            f"{_printable(description['class'])} in {source}",
            f"steps: {sizes.sum():,} of {schema.envs:,} x {schema.max_length:,} "
            f"({sizes.sum() / capacity:.1%}); from {sizes.min():,} to {sizes.max():,} an env",
            f"bytes: {size:,}",
        ]
        if description.get("episodes"):
            tags = stored(STATE + "episode_tags", TensorSpec((), torch.int32))
            count = sum(map(_episodes, tags, cursors[EPISODE].tolist()))
            lines.append(f"episodes: {count:,} stored, whole or in part")
        for name in ("episodes", "selector", "transforms", "limiter"):
            if description.get(name):
                label = "layout" if name == "episodes" else name
                lines.append(f"{label}: {_printable(_as_call(description[name]))}")
        table = [("field", "dtype", "shape", "range")]
        for field, key, spec in zip(record.paths, schema.data_keys, record.specs, strict=True):
            values = (piece for env in stored(key, spec) for piece in env)
            name = _printable(field or "(the record)")
            table.append((name, dtype_name(spec.dtype), str(spec.shape), _range(values, spec)))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([*lines, "", *rows])


def _file(source: Path) -> tuple[dict[str, Any], Array, int, Stored]:
    with source.open("rb") as stream:
        archive = Archive(stream)
        archive.verify()
        block = np.memmap(stream, mode="r")
    ends = (archive.cursors[NEXT] - archive.cursors[OLDEST]).cumsum().tolist()

    def stored(key: str, spec: TensorSpec) -> Iterator[Iterator[Array]]:
        offset = archive.data_start + archive.entries[key]["data_offsets"][0]
        rows = np.ndarray((ends[-1], *spec.shape), CARRIERS[spec.dtype], block, offset)
        return (runs(rows, *span) for span in zip([0, *ends], ends, strict=False))

    return archive.description, archive.cursors, len(block), stored


def _folder(source: Path) -> tuple[dict[str, Any], Array, int, Stored]:
    manifest = folder.read_manifest(source)
    schema = bare_schema(manifest["buffer"])
    if not (source / folder.BLOCK).is_file():
        raise FormatError(f"{source} is damaged: it has no {folder.BLOCK}")
    block = np.memmap(source / folder.BLOCK, mode="r")

    def view(key: str, entry: Entry) -> Array:
        listed = manifest["arrays"][key]
        return schema.view(block, entry, Place(listed["offset"], listed.get("time_major", False)))

    cursors = view(CURSORS_KEY, schema.entries[CURSORS_KEY]).copy()
    # A live writer may have been between its cursors.
    cursors[OLDEST] = cursors[OLDEST].clip(cursors[NEXT] - schema.max_length, cursors[NEXT])
    check_cursors(np.pad(cursors[: NEXT + 1], ((0, CURSORS - NEXT - 1), (0, 0))), schema.max_length)

    def stored(key: str, spec: TensorSpec) -> Iterator[Iterator[Array]]:
        rings = view(key, Entry(spec, Kind.BY_POSITION))
        return map(runs, rings, cursors[OLDEST].tolist(), cursors[NEXT].tolist())

    return manifest["buffer"], cursors, len(block), stored


def _episodes(tags: Iterator[Array], newest: int) -> int:
    oldest = next(tags, None)
    return 0 if oldest is None else ((newest - (int(oldest[0]) >> 1)) & EPISODE_MASK) + 1


def _range(pieces: Iterable[Array], spec: TensorSpec) -> str:
    extremes, nans = [], 0
    for piece in pieces:
        values = widen_bfloat16(piece) if spec.dtype is torch.bfloat16 else piece
        values = np.abs(values) if spec.dtype.is_complex else values
        if values.size:
            extremes += [np.fmin.reduce(values, None), np.fmax.reduce(values, None)]
            nans += 0 if spec.is_discrete else int(np.isnan(values).sum())
    if not extremes:
        return "no values"
    form = "d" if spec.is_discrete else ".6g"
    low, high = (format(edge.reduce(extremes).item(), form) for edge in (np.fmin, np.fmax))
    return f"{low} to {high}" + (f", and {nans:,} NaN" if nans else "")


def _as_call(part: Any) -> str:
    if isinstance(part, list):
        return ", ".join(map(_as_call, part))
    if not isinstance(part, dict):
        return repr(part)
    if "code" in part:
        return f"<{part['code']}>"
    arguments = (f"{name}={_as_call(value)}" for name, value in part["with"].items())
    return f"{part['part']}({', '.join(arguments)})"


def _printable(text: str) -> str:
    """A file's text must not be able to steer the terminal."""
    return text if text.isprintable() else repr(text)
