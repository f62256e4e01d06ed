"""Describing the buffer of a run. It reads the files where they lie, and runs no config."""

import re
import urllib.parse
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from alfbuf.data import inspection
from alfbuf.distributed.checkpoints import MANIFEST, shard_files
from alfbuf.errors import FormatError
from alfbuf.experiments.run_folder import (
    CHECKPOINT,
    MARK,
    SHARDS,
    RunFolder,
    printable,
    reading_checkpoint,
)

_CURSORS, _DATA = "state|cursors", "data|"
_PARTS = ("selector", "transforms", "limiter")
_PIECE_BYTES = 2**24


def describe(path: str | Path) -> str:
    """A report on a run folder, on its checkpoint, or on a buffer's own file or folder."""
    source = Path(path).expanduser()
    if (source / MARK).exists():
        RunFolder(source).require_run()
        return _describe_checkpoint(source / CHECKPOINT)
    if source.name == CHECKPOINT or _is_from_torch(source):
        return _describe_checkpoint(source)
    return inspection.describe(source)


def _is_from_torch(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(4) == b"PK\x03\x04" and zipfile.is_zipfile(stream)


def _describe_checkpoint(file: Path) -> str:
    with reading_checkpoint(file) as state:
        counts, bindings = state["_extra_state"], state["progress._extra_state"]["bindings"]
        reports = [f"a run at {counts['steps']:,} env steps and {counts['updates']:,} updates"]
        for prefix in [key.removesuffix(_CURSORS) for key in state if key.endswith(_CURSORS)]:
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            title = f"{printable(prefix.rstrip('.'))} in {file}"
            reports.append(_describe_buffer(title, own, bindings))
    if (manifest := file.parent / SHARDS / MANIFEST).exists():
        reports += map(inspection.describe, shard_files(manifest))
    if len(reports) == 1:
        reports.append(f"{file} holds no buffer")
    return "\n\n".join(reports)


def _describe_buffer(title: str, state: dict[str, Any], bindings: dict[str, str]) -> str:
    """`state` has the keys that docs/checkpoints.md gives for a buffer's state_dict."""
    if (version := int(state["state|version"])) != 1:
        raise FormatError(f"its buffer has format version {version}, and this alfbuf reads 1")
    fields = {key.removeprefix(_DATA): state[key] for key in state if key.startswith(_DATA)}
    [(envs, length)] = {rings.shape[:2] for rings in fields.values()}
    starts, ends, newest = state[_CURSORS][:3].tolist()
    sizes = [end - start for start, end in zip(starts, ends, strict=True)]
    if len(sizes) != envs or not 0 <= min(sizes) <= max(sizes) <= length:
        raise FormatError(f"its buffer's cursors do not fit {envs} rings of {length} rows")
    lines = [
        title,
        f"steps: {sum(sizes):,} of {envs:,} x {length:,} ({sum(sizes) / (envs * length):.1%}); "
        f"from {min(sizes):,} to {max(sizes):,} an env",
        f"bytes: {sum(each.nbytes for each in state.values() if torch.is_tensor(each)):,}",
    ]
    if (tags := state.get("state|episode_tags")) is not None:
        oldest = {env: int(tags[env, starts[env] % length]) // 2 for env in range(envs)}
        count = sum((newest[env] - oldest[env]) % 2**30 + 1 for env in oldest if sizes[env])
        lines.append(f"episodes: {count:,} stored, whole or in part")
    for part in _PARTS:
        if (bound := bindings.get(f"OffPolicy.{part}", "None")) != "None":
            lines.append(f"{part}: {printable(_with_arguments(bound, bindings))}")
    table = [("field", "dtype", "shape", "range")]
    for key, rings in fields.items():
        name = printable(urllib.parse.unquote(key.replace("|", "."))) or "(the record)"
        dtype, shape = str(rings.dtype).removeprefix("torch."), str(tuple(rings.shape[2:]))
        table.append((name, dtype, shape, _range(_stored(rings, starts, sizes))))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join([*lines, "", *("  ".join(map(str.ljust, r, widths)).rstrip() for r in table)])


def _with_arguments(bound: str, bindings: dict[str, str]) -> str:
    """Writes ``@NStep()`` as ``NStep(n=3)``, if `bindings` say so."""

    def spell(match: re.Match[str]) -> str:
        owner = f"{match[1]}."
        given = [f"{k.removeprefix(owner)}={v}" for k, v in bindings.items() if k.startswith(owner)]
        return f"{match[1]}({', '.join(given)})"

    return re.sub(r"@([\w./]+)\(\)", spell, bound).removeprefix("[").removesuffix("]")


def _stored(rings: torch.Tensor, starts: list[int], sizes: list[int]) -> Iterator[torch.Tensor]:
    """The rows that are in use, in pieces that are small enough to convert."""
    rows = max(_PIECE_BYTES // max(rings[0, 0].nbytes, 1), 1)
    for ring, start, size in zip(rings, starts, sizes, strict=True):
        before_the_wrap = ring[start % len(ring) :][:size]
        for run in (before_the_wrap, ring[: size - len(before_the_wrap)]):
            yield from (piece for piece in run.split(rows) if piece.numel())


def _range(pieces: Iterator[torch.Tensor]) -> str:
    extremes, nans = [], 0
    for piece in pieces:
        piece = piece.abs() if piece.is_complex() else piece
        if piece.is_floating_point():
            is_nan = piece.float().isnan()
            piece, nans = piece.double()[~is_nan], nans + int(is_nan.sum())
        if piece.numel():
            extremes += [piece.numpy().min().item(), piece.numpy().max().item()]
    if not extremes:
        return f"{nans:,} NaN" if nans else "no values"
    form = ".6g" if isinstance(extremes[0], float) else "d"
    return f"{min(extremes):{form}} to {max(extremes):{form}}" + f", and {nans:,} NaN" * bool(nans)
