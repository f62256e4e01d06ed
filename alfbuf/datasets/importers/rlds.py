"""RLDS datasets, such as those of Open X-Embodiment: TFRecord shards with an episode a record."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alfbuf.datasets.importers.column_sources import note_stepless_episodes
from alfbuf.datasets.importers.columns import Unreadable, field_name_for, require_readable
from alfbuf.datasets.importers.episode_ends import make_flags
from alfbuf.datasets.importers.error_context import prefixing_errors, reporting_damage
from alfbuf.datasets.importers.rlds_features import Feature, Image, features_in
from alfbuf.datasets.importers.source import Piece, Source, rows_per_piece
from alfbuf.datasets.importers.tfrecords import Example, read_examples
from alfbuf.datasets.paths import drop_excluded, nest_by_dots
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.store.objects import Encoded
from alfbuf.system.memory import Array

_FEATURES_FILE = "features.json"
_INFO_FILE = "dataset_info.json"
_STEPS = "steps/"  # the keys of the features that have a value for each row begin with this
# These say where episodes begin and end. They become no fields, since a buffer has its flags.
_BOUNDARY_FEATURES = ("is_first", "is_last", "is_terminal")


class _Shard(NamedTuple):
    """A file of records, and the number of episodes that the dataset lists for it."""

    path: Path
    episodes: int


def read(
    root: Path,
    stack: contextlib.ExitStack,
    *,
    split: str | None = None,
    exclude: Sequence[str] = (),
    keeps_bytes: bool = False,
) -> Source:
    """Reads a dataset's folder. `from_rlds` describes the options.

    With `keeps_bytes`, images are handed over still encoded.
    """
    all_fields, boundaries = _sort_features(_read_json(root, _FEATURES_FILE), root)
    info = _read_json(root, _INFO_FILE)
    split, shards = _find_shards(root, info, split)
    left_out: dict[str, str] = {}
    fields = require_readable(drop_excluded(all_fields, exclude, left_out))
    decoder = _RecordDecoder(fields, boundaries, keeps_bytes)

    def pieces() -> Iterator[Piece]:
        stepless = 0
        for shard in shards:
            for origin, example in _read_shard(shard):
                with reporting_damage(shard.path), prefixing_errors(origin):
                    if decoder.count_rows(example) < 2:
                        stepless += 1
                    else:
                        yield from decoder.pieces_of(example, origin)
        note_stepless_episodes(stepless, left_out)

    codecs = {path: "zstd" for path, feature in fields.items() if isinstance(feature, Image)}
    source = Source("RLDS", Episodes("next_step"), None, pieces, left_out, fallback_codecs=codecs)
    return source.with_metadata(dataset=info.get("name"), split=split)


class _RecordDecoder:
    """Turns a record into the rows of its episode. What RLDS calls its last step is the final row.

    Args:
        fields: the features that become fields, by their paths.
        boundaries: those of `_BOUNDARY_FEATURES` that the dataset has, by their names.
        keeps_bytes: whether images stay encoded.
    """

    def __init__(
        self,
        fields: Mapping[str, Feature[Any]],
        boundaries: Mapping[str, Feature[Any]],
        keeps_bytes: bool,
    ) -> None:
        self._fields = fields
        self._boundaries = boundaries
        self._keeps_bytes = keeps_bytes
        self._most_rows = rows_per_piece(sum(feature.value_bytes for feature in fields.values()))

    def count_rows(self, example: Example) -> int:
        return len(example[self._boundaries["is_first"].key].int64_list.value)

    def pieces_of(self, example: Example, origin: str) -> Iterator[Piece]:
        """Yields the rows of a record, which must have at least two."""
        count = self.count_rows(example)
        extracted = {
            path: feature.extract(example, count if feature.key.startswith(_STEPS) else 1)
            for path, feature in self._fields.items()
        }
        terminated = np.zeros(1, bool)
        if "is_terminal" in self._boundaries:
            terminated = self._boundaries["is_terminal"].extract(example, count)[-1:] != 0
        flags = make_flags(count, last_steps=np.array([count - 2]), terminated=terminated)

        for start in range(0, count, self._most_rows):
            rows = slice(start, min(start + self._most_rows, count))
            piece: dict[str, Nest] = {
                path: self._decode_rows(feature, extracted[path], rows)
                for path, feature in self._fields.items()
            }
            piece |= {name: values[rows] for name, values in flags.items()}
            yield Piece(nest_by_dots(piece), origin)

    def _decode_rows(
        self, feature: Feature[Any], values: Array | list[bytes], rows: slice
    ) -> Array | Encoded:
        """Decodes a feature for some rows. A value of the whole episode is repeated in each."""
        if feature.key.startswith(_STEPS):
            return self._decode(feature, values[rows])
        repeats = np.zeros(rows.stop - rows.start, np.int64)
        return self._decode(feature, values)[repeats]

    def _decode(self, feature: Feature[Any], values: Any) -> Array | Encoded:
        if isinstance(feature, Image) and not self._keeps_bytes:
            return feature.decode_to_pixels(values)
        return feature.decode(values)


def _read_shard(shard: _Shard) -> Iterator[tuple[str, Example]]:
    """Yields each record after its name for errors, and at the end checks that none is missing."""
    found = 0
    for example in read_examples(shard.path):
        yield f"record {found} of {shard.path}", example
        found += 1
    if found != shard.episodes:
        raise FormatError(
            f"{shard.path} is truncated or damaged: it holds {found:,} episodes, "
            f"and {_INFO_FILE} lists {shard.episodes:,}"
        )


def _read_json(root: Path, name: str) -> Any:
    if not (root / name).is_file():
        raise FormatError(
            f"{root} is not an RLDS dataset: it has no {name}. Name the folder that holds the "
            "shards, such as bridge/0.1.0"
        )
    with reporting_damage(root / name):
        return json.loads((root / name).read_bytes())


def _sort_features(
    listing: Mapping[str, Any], root: Path
) -> tuple[dict[str, Feature[Any] | Unreadable], dict[str, Feature[Any]]]:
    """Returns the features that become fields, by path, and the boundary features, by name.

    `listing` is the content of ``features.json``.
    """
    top_level = dict(listing.get("featuresDict", {}).get("features", {}))
    if "sequence" not in top_level.get("steps", {}):
        raise FormatError(f"{root} is not an RLDS dataset: its {_FEATURES_FILE} lists no steps")
    top_level["steps"] = top_level["steps"]["sequence"]["feature"]
    fields: dict[str, Feature[Any] | Unreadable] = {}
    boundaries = {}
    for key, feature in features_in({"featuresDict": {"features": top_level}}, ""):
        path = field_name_for(key.removeprefix(_STEPS).replace("/", "."))
        if path in fields:
            raise FormatError(f"{root} has two features that would both be the field {path!r}")
        if path in _BOUNDARY_FEATURES and isinstance(feature, Feature):
            boundaries[path] = feature
        else:
            fields[path] = feature
    if "is_first" not in boundaries:
        raise FormatError(f"{root} is not an RLDS dataset: its steps have no is_first")
    return fields, boundaries


def _find_shards(
    root: Path, info: Mapping[str, Any], split: str | None
) -> tuple[str, list[_Shard]]:
    """Returns the name of the split to read, and its shards in order.

    `info` is the content of ``dataset_info.json``. `split` may be None if there is only one.
    """
    file_format = info.get("fileFormat", "tfrecord")
    if file_format != "tfrecord":
        raise FormatError(f"{root} is stored as {file_format!r:.40}: only tfrecord can be read")
    splits = {str(each["name"]): each["shardLengths"] for each in info["splits"]}
    if split is None and len(splits) == 1:
        (split,) = splits
    if split is None or split not in splits:
        raise InvalidValueError(f"pass split= with one of {list(splits)}, got {split!r:.80}")

    # The files are found among those that are there, so no name in the dataset can lead elsewhere.
    pattern = re.compile(rf"[^.].*-{re.escape(split)}\.tfrecord-(?P<number>\d+)-of-\d+")
    files = {}
    for file in root.iterdir():
        match = pattern.fullmatch(file.name)
        if match:
            files[int(match["number"])] = file
    lengths = splits[split]
    missing = [number for number in range(len(lengths)) if number not in files]
    if missing:
        raise FormatError(
            f"{root} lacks {len(missing):,} of the {len(lengths):,} shards of {split!r}, "
            f"such as number {missing[0]}"
        )
    return split, [_Shard(files[number], int(length)) for number, length in enumerate(lengths)]
