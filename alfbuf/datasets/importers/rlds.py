"""RLDS datasets, such as those of Open X-Embodiment: TFRecord shards with an episode a record."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from alfbuf.datasets.importers.rlds_features import Feature, Image, features_in
from alfbuf.datasets.importers.source import (
    Columns,
    Piece,
    Source,
    flags_at,
    naming,
    nested,
    reading,
    require_readable,
    rows_in_a_piece,
    without,
)
from alfbuf.datasets.importers.tfrecords import examples_in
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.replay.episodes import Episodes

FEATURES = "features.json"
_INFO = "dataset_info.json"
_STEPS = "steps/"
# These say where episodes begin and end, which a buffer knows by its flags.
_MARKS = ("is_first", "is_last", "is_terminal")


def read(
    root: Path,
    stack: contextlib.ExitStack,
    *,
    split: str | None = None,
    exclude: Sequence[str] = (),
    keeps_bytes: bool = False,
) -> Source:
    fields, marks = _fields(_json_in(root, FEATURES), root)
    info = _json_in(root, _INFO)
    split, shards = _shards(root, info, split)
    left_out: dict[str, str] = {}
    fields = require_readable(without(fields, exclude, left_out))
    step = rows_in_a_piece(sum(feature.value_bytes for feature in fields.values()))

    def values(feature: Feature, stored: Any, rows: slice) -> Any:
        decode = (
            feature.pixels if isinstance(feature, Image) and not keeps_bytes else feature.decode
        )
        if feature.key.startswith(_STEPS):
            return decode(stored[rows])
        return decode(stored)[np.zeros(rows.stop - rows.start, np.int64)]  # the episode's one value

    def pieces_of(example: Mapping[str, Any], count: int, origin: str) -> Iterator[Piece]:
        stored = {
            path: feature.stored(example, count if feature.key.startswith(_STEPS) else 1)
            for path, feature in fields.items()
        }
        terminal = marks.get("is_terminal")
        terminated = terminal.stored(example, count)[-1:] != 0 if terminal else np.zeros(1, bool)
        flags = flags_at(count, np.array([count - 2]), terminated)
        for first in range(0, count, step):
            rows = slice(first, min(first + step, count))
            piece = {path: values(fields[path], each, rows) for path, each in stored.items()}
            piece |= {name: each[rows] for name, each in flags.items()}
            yield Piece(nested(piece), origin)

    def pieces() -> Iterator[Piece]:
        skipped = 0
        for shard, listed in shards.items():
            found = 0
            for found, example in enumerate(examples_in(shard), 1):
                origin = f"record {found - 1} of {shard}"
                with reading(shard), naming(origin):
                    count = len(example[marks["is_first"].key].int64_list.value)
                    skipped += count < 2
                    yield from pieces_of(example, count, origin) if count >= 2 else ()
            if found != listed:
                raise FormatError(
                    f"{shard} is truncated or damaged: it holds {found:,} episodes, "
                    f"and {_INFO} lists {listed:,}"
                )
        if skipped:
            left_out[f"{skipped:,} episodes"] = "one observation, and no step"

    codecs = {path: "zstd" for path, feature in fields.items() if isinstance(feature, Image)}
    source = Source("RLDS", Episodes("next_step"), None, pieces, left_out, codecs=codecs)
    return source.with_facts(dataset=info.get("name"), split=split)


def _json_in(root: Path, name: str) -> Any:
    if not (root / name).is_file():
        raise FormatError(
            f"{root} is not an RLDS dataset: it has no {name}. Name the folder that holds the "
            "shards, such as bridge/0.1.0"
        )
    with reading(root / name):
        return json.loads((root / name).read_bytes())


def _fields(listing: Mapping[str, Any], root: Path) -> tuple[Columns, dict[str, Feature]]:
    """The features that become fields, by path; and those that mark episodes, by name."""
    top = dict(listing.get("featuresDict", {}).get("features", {}))
    if "sequence" not in top.get("steps", {}):
        raise FormatError(f"{root} is not an RLDS dataset: its {FEATURES} lists no steps")
    top["steps"] = top["steps"]["sequence"]["feature"]
    fields: Columns = {}
    marks = {}
    for key, feature in features_in({"featuresDict": {"features": top}}, ""):
        path = key.removeprefix(_STEPS).replace("/", ".")
        if path in ("terminated", "truncated"):
            path = f"source_{path}"
        if path in fields:
            raise FormatError(f"{root} has two features that would both be the field {path!r}")
        if key.removeprefix(_STEPS) in _MARKS and isinstance(feature, Feature):
            marks[path] = feature
        else:
            fields[path] = feature
    if "is_first" not in marks:
        raise FormatError(f"{root} is not an RLDS dataset: its steps have no is_first")
    return fields, marks


def _shards(root: Path, info: Mapping[str, Any], split: str | None) -> tuple[str, dict[Path, int]]:
    """The split's name, and its files in order, each with the episodes that it should hold."""
    if (file_format := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise FormatError(f"{root} is stored as {file_format!r:.40}: only tfrecord can be read")
    splits = {str(each["name"]): each["shardLengths"] for each in info["splits"]}
    if split is None and len(splits) == 1:
        (split,) = splits
    if split is None or split not in splits:
        raise InvalidValueError(f"pass split= with one of {[*splits]}, got {split!r:.80}")
    # The files are found among those that are there, so no name in the dataset can lead elsewhere.
    pattern = re.compile(rf"[^.].*-{re.escape(split)}\.tfrecord-(\d+)-of-\d+")
    found = {
        int(match[1]): file for file in root.iterdir() if (match := pattern.fullmatch(file.name))
    }
    lengths = splits[split]
    if missing := sorted(set(range(len(lengths))) - found.keys()):
        raise FormatError(
            f"{root} lacks {len(missing):,} of the {len(lengths):,} shards of {split!r}, "
            f"such as number {missing[0]}"
        )
    return split, {found[number]: int(length) for number, length in enumerate(lengths)}
