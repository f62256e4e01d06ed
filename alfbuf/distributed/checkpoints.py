"""A sharded checkpoint: a folder with a manifest, and a buffer file for each shard.

A save writes new files, replaces the manifest, and only then deletes the old files. So the
manifest names whole files, wherever a save is cut short.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from alfbuf.buffers.archive import reading
from alfbuf.buffers.inputs import as_count, as_number
from alfbuf.errors import FormatError, StateError

MANIFEST, VERSION = "shards.json", 1


class Manifest(NamedTuple):
    """What a checkpoint holds beside the shards' rows.

    Attributes:
        saves: for each shard, the number of its file; 0 if it has none.
        added: this and `drawn` are the limiter's counts.
    """

    num_environments: int
    saves: list[int]
    added: int = 0
    drawn: int = 0
    largest_priority: float = 1.0


class Checkpoints:
    """The folder `path`, and the manifest that it holds; if it has none, an empty one."""

    def __init__(self, path: Path, num_environments: int, num_shards: int) -> None:
        self.path = path.expanduser().resolve()
        self.manifest = Manifest(num_environments, [0] * num_shards)
        if (self.path / MANIFEST).exists():
            self.manifest = _read(self.path / MANIFEST)
        held = self.manifest.num_environments, len(self.manifest.saves)
        if held != (num_environments, num_shards):
            raise FormatError(
                f"{self.path} holds {held[0]} envs in {held[1]} shards, "
                f"and not {num_environments} in {num_shards}"
            )
        self.path.mkdir(parents=True, exist_ok=True)

    def last_file(self, shard: int) -> Path | None:
        number = self.manifest.saves[shard]
        return self._file(shard, number) if number else None

    def next_file(self, shard: int) -> Path:
        return self._file(shard, self.manifest.saves[shard] + 1)

    def commit(self, shards: list[int], added: int, drawn: int, largest_priority: float) -> None:
        """Makes the `next_file` of each of `shards` its last. The others keep theirs."""
        for file in map(self.next_file, shards):
            if not file.exists():
                raise StateError(f"a shard wrote {file} on its own disk: use a shared folder")
        stale = [*filter(None, map(self.last_file, shards))]
        saves = [number + (shard in shards) for shard, number in enumerate(self.manifest.saves)]
        manifest = Manifest(self.manifest.num_environments, saves, added, drawn, largest_priority)
        draft = self.path / f"{MANIFEST}.partial"
        with draft.open("w", encoding="utf-8") as stream:
            print(json.dumps({"version": VERSION, **manifest._asdict()}), file=stream, flush=True)
            os.fsync(stream.fileno())
        draft.replace(self.path / MANIFEST)
        self.manifest = manifest
        for shard in shards:  # what a shard that died while saving left behind
            stale += self.path.glob(f"shard-{shard}.*.partial")
        for file in stale:
            file.unlink(missing_ok=True)

    def _file(self, shard: int, number: int) -> Path:
        return self.path / f"shard-{shard}.{number}.safetensors"


def _read(file: Path) -> Manifest:
    with reading(file):
        fields = json.loads(file.read_text(encoding="utf-8-sig"))
        if as_count("version", fields["version"]) > VERSION:
            raise FormatError(
                f"{file} has format version {fields['version']}, and this alfbuf reads up to "
                f"{VERSION}: it was written by a newer release"
            )
        return Manifest(
            as_count("num_environments", fields["num_environments"]),
            [as_count("saves", number, 0) for number in fields["saves"]],
            as_count("added", fields["added"], 0),
            as_count("drawn", fields["drawn"], 0),
            as_number("largest_priority", fields["largest_priority"]),
        )
