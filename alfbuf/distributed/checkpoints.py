"""A sharded checkpoint: a folder with a manifest, and a buffer file for each shard.

A save writes new files, replaces the manifest, and only then deletes the old files. So the
manifest names whole files, wherever a save is cut short. What such a save leaves behind is deleted
when the folder is next used.
"""

import contextlib
import errno
import json
import os
import re
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

from alfbuf.errors import FormatError, InvalidValueError, NoSpaceError, StateError
from alfbuf.formats.description import reading
from alfbuf.store.inputs import as_count, as_number
from alfbuf.system import files

MANIFEST = "shards.json"
VERSION = 2

_LOCK = ".lock"
_MANIFEST_DRAFT = f"{MANIFEST}.partial"
_SHARD_FILE = re.compile(r"shard-([0-9]+)\.([0-9]+)\.safetensors(\..*partial)?")
_MAX_MANIFEST_BYTES = 2**20
_MAX_COUNT = 2**60  # leaves room to count on in an int64


class Manifest(NamedTuple):
    """What a checkpoint holds beside the shards' rows.

    Attributes:
        saves: for each shard, the number of its file; 0 if it has none.
        added: the rows added so far, for the limiter.
        drawn: the anchors drawn so far, for the limiter.
        settings: the parts' assigned settings, as a buffer stores them; or none.
    """

    num_environments: int
    saves: list[int]
    added: int = 0
    drawn: int = 0
    largest_priority: float = 1.0
    settings: tuple[float, ...] = ()


class _Claim:
    """Holds a folder against every other `ShardedReplay`, until `release` or its own end."""

    # The lock on the file keeps out only other processes, so this one's claims are listed too.
    _held: ClassVar[weakref.WeakValueDictionary[Path, "_Claim"]] = weakref.WeakValueDictionary()
    _held_lock: ClassVar = threading.Lock()

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        in_use = StateError(
            f"{folder} is in use by another ShardedReplay, whose checkpoints this one would "
            "delete: close() that one, or pass another checkpoint_dir"
        )
        with self._held_lock:
            if folder in self._held:
                raise in_use
            descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            self._close = weakref.finalize(self, os.close, descriptor)
            if not files.claim(descriptor):
                self._close()
                raise in_use
            self._held[folder] = self

    def release(self) -> None:
        with self._held_lock:
            if self._close.alive:
                self._close()
                del self._held[self._folder]


class Checkpoints:
    """The folder `path`, and the manifest that it holds; if it has none, an empty one.

    Nobody else can use the folder until `close`.
    """

    def __init__(self, path: Path, num_environments: int, num_shards: int) -> None:
        self.path = path.expanduser().resolve()
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            # A folder that cannot be written can still be loaded, and no reader can harm it.
            self._claim = _Claim(self.path) if os.access(self.path, os.W_OK) else None
        try:
            self.manifest = self._load_manifest(num_environments, num_shards)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._claim:
            self._claim.release()

    def last_file(self, shard: int) -> Path | None:
        number = self.manifest.saves[shard]
        return self._file(shard, number) if number else None

    def next_file(self, shard: int) -> Path:
        return self._file(shard, self.manifest.saves[shard] + 1)

    def commit(
        self,
        shards: list[int],
        added: int,
        drawn: int,
        largest_priority: float,
        settings: tuple[float, ...],
    ) -> None:
        """Makes the `next_file` of each of `shards` its last. The others keep theirs."""
        for file in map(self.next_file, shards):
            if not file.exists():
                raise StateError(f"a shard wrote {file} on its own disk: use a shared folder")
        saves = [number + (shard in shards) for shard, number in enumerate(self.manifest.saves)]
        envs = self.manifest.num_environments
        manifest = Manifest(envs, saves, added, drawn, largest_priority, settings)
        text = json.dumps({"version": VERSION, **manifest._asdict()})
        draft = self.path / _MANIFEST_DRAFT
        with _writing(self.path):
            with draft.open("w", encoding="utf-8") as stream:
                print(text, file=stream, flush=True)
                files.sync(stream.fileno())
            files.replace(draft, self.path / MANIFEST)
        self.manifest = manifest

    def remove_leftovers(self) -> None:
        """Deletes drafts, replaced files, and the files of a save that was never committed.

        Call it only when the manifest's own files are known to be whole.
        """
        # In a folder that cannot be changed, the leftovers stay and do no harm.
        with contextlib.suppress(OSError):
            leftovers = [file for file in self.path.iterdir() if self._is_leftover(file.name)]
            if leftovers:
                files.sync_folder(self.path)  # or a power cut could bring back the old manifest
            for file in leftovers:
                with contextlib.suppress(OSError):
                    file.unlink()

    def _load_manifest(self, num_environments: int, num_shards: int) -> Manifest:
        if not os.path.lexists(self.path / MANIFEST):
            self._require_no_lost_manifest()
            return Manifest(num_environments, [0] * num_shards)
        manifest = _read(self.path / MANIFEST)
        held = manifest.num_environments, len(manifest.saves)
        if held != (num_environments, num_shards):
            raise FormatError(
                f"{self.path} holds {held[0]} envs in {held[1]} shards, "
                f"and not {num_environments} in {num_shards}"
            )
        return manifest

    def _require_no_lost_manifest(self) -> None:
        """A first save that was cut short leaves files with the number 1, and no later ones."""
        for file in self.path.iterdir():
            match = _SHARD_FILE.fullmatch(file.name)
            if match and int(match[2]) > 1:
                raise FormatError(
                    f"{self.path} has {file.name} but no {MANIFEST}, so its rows would be lost: "
                    "restore that file, or pass an empty checkpoint_dir"
                )

    def _is_leftover(self, name: str) -> bool:
        if not (match := _SHARD_FILE.fullmatch(name)):
            return name == _MANIFEST_DRAFT
        shard = int(match[1])
        number = int(match[2])
        is_draft = bool(match[3])
        if is_draft or shard >= len(self.manifest.saves):
            return is_draft
        last = self.manifest.saves[shard]
        # Without a last save, or further beyond it, the file may belong to a manifest that was
        # lost. It is then the only copy of its rows.
        return number < last or (last > 0 and number == last + 1)

    def _file(self, shard: int, number: int) -> Path:
        return self.path / _file_name(shard, number)


def shard_files(manifest: Path) -> list[Path]:
    """The files that `manifest` names. Nothing is changed."""
    saves = enumerate(_read(manifest).saves)
    return [manifest.with_name(_file_name(shard, number)) for shard, number in saves if number]


def _file_name(shard: int, number: int) -> str:
    return f"shard-{shard}.{number}.safetensors"


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NoSpaceError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InvalidValueError
        raise kind(f"cannot save to {folder}: {error}") from None


def _read(file: Path) -> Manifest:
    try:
        if not file.is_file() or file.stat().st_size > _MAX_MANIFEST_BYTES:
            raise FormatError(f"{file} is damaged: expected a file of at most 1 MiB")
        content = file.read_bytes()
    except OSError as error:
        raise FormatError(f"{file} cannot be read: {error}") from None
    with reading(file):
        fields = json.loads(content.decode("utf-8-sig"))
        if as_count("version", fields["version"]) > VERSION:
            raise FormatError(
                f"{file} has format version {fields['version']}, and this alfbuf reads up to "
                f"{VERSION}: it was written by a newer release"
            )
        saves = fields["saves"]
        largest = fields["largest_priority"]
        if not isinstance(saves, list) or isinstance(largest, bool):
            raise FormatError(f"{file} is damaged: saves or largest_priority has the wrong type")
        settings = fields["settings"] if fields["version"] > 1 else ()
        return Manifest(
            as_count("num_environments", fields["num_environments"]),
            [as_count("saves", number, 0, _MAX_COUNT) for number in saves],
            as_count("added", fields["added"], 0, _MAX_COUNT),
            as_count("drawn", fields["drawn"], 0, _MAX_COUNT),
            as_number("largest_priority", largest),
            tuple(as_number("settings", value, -1) for value in settings),
        )
