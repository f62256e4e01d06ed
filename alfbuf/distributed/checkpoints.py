"""A sharded checkpoint: a folder with a manifest, and a buffer file for each shard.

A save writes new files, replaces the manifest, and only then deletes the old files. So the
manifest names whole files, wherever a save is cut short. What such a save leaves behind is deleted
when the folder is next used. Each shard's files are numbered from 1, and each save takes the next
number.
"""

import contextlib
import errno
import json
import os
import re
import threading
import weakref
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import ClassVar, NamedTuple

from alfbuf.errors import FormatError, InvalidValueError, NoSpaceError, StateError
from alfbuf.formats.description import reading
from alfbuf.formats.disk import replacing
from alfbuf.store.inputs import as_count, as_number
from alfbuf.system import files

MANIFEST = "shards.json"
VERSION = 2

_LOCK_FILE = ".lock"
# Release 0.1.0 called the manifest's draft "shards.json.partial". `replacing` adds a random part.
_MANIFEST_DRAFT = re.compile(r"shards\.json(\.alfbuf-[0-9a-f]+)?\.partial")
_SHARD_FILE = re.compile(
    r"shard-(?P<shard>[0-9]+)\.(?P<number>[0-9]+)\.safetensors(?P<draft_suffix>\..*partial)?"
)
_MAX_MANIFEST_BYTES = 2**20
_MAX_COUNT = 2**60  # This leaves room to count on in an int64.


class Manifest(NamedTuple):
    """What a checkpoint holds beside the shards' rows. The fields are the keys of the JSON file.

    Attributes:
        num_environments: the number of envs in all shards together.
        saves: for each shard, the number of its file, or 0 if it has none.
        added: the number of rows added so far, for the limiter.
        drawn: the number of anchors drawn so far, for the limiter.
        largest_priority: the priority that a step gets if its writer gives none.
        settings: the parts' assigned settings, as a buffer stores them. Version 1 has none.
    """

    num_environments: int
    saves: list[int]
    added: int = 0
    drawn: int = 0
    largest_priority: float = 1.0
    settings: tuple[float, ...] = ()


class _FolderLock:
    """Keeps every other `ShardedReplay` out of a folder, until it is released or collected."""

    # The lock on the file keeps out only other processes, so this process's are also listed here.
    _held: ClassVar[MutableMapping[Path, "_FolderLock"]] = weakref.WeakValueDictionary()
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
            descriptor = os.open(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            self._close_file = weakref.finalize(self, os.close, descriptor)
            if not files.try_lock(descriptor):
                self._close_file()
                raise in_use
            self._held[folder] = self

    def release(self) -> None:
        with self._held_lock:
            if self._close_file.alive:
                self._close_file()
                del self._held[self._folder]


class Checkpoints:
    """The checkpoint folder of a `ShardedReplay`. Nobody else can use the folder until `close`.

    Attributes:
        path: the folder, which is made if it does not exist.
        manifest: the folder's manifest, or an empty one if nothing has been saved yet.
    """

    def __init__(self, path: Path, num_environments: int, num_shards: int) -> None:
        self.path = path.expanduser().resolve()
        with _converting_os_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            # A folder that cannot be written can still be loaded, and no reader can harm it.
            self._folder_lock = _FolderLock(self.path) if os.access(self.path, os.W_OK) else None
        try:
            self.manifest = self._load_manifest(num_environments, num_shards)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._folder_lock:
            self._folder_lock.release()

    def last_file(self, shard: int) -> Path | None:
        """Returns the shard's file in the current checkpoint, or None if it has none."""
        number = self.manifest.saves[shard]
        return self._file(shard, number) if number else None

    def next_file(self, shard: int) -> Path:
        """Returns the file that the shard has to write for the next checkpoint."""
        return self._file(shard, self.manifest.saves[shard] + 1)

    def commit(
        self,
        shards: list[int],
        *,
        added: int,
        drawn: int,
        largest_priority: float,
        settings: tuple[float, ...],
    ) -> None:
        """Replaces the manifest by one that names the `next_file` of each of `shards`.

        The other shards keep their last files. The other arguments are fields of `Manifest`.
        """
        saves = list(self.manifest.saves)
        for shard in shards:
            file = self.next_file(shard)
            if not file.exists():
                raise StateError(f"a shard wrote {file} on its own disk: use a shared folder")
            saves[shard] += 1
        manifest = self.manifest._replace(
            saves=saves,
            added=added,
            drawn=drawn,
            largest_priority=largest_priority,
            settings=settings,
        )
        text = json.dumps({"version": VERSION, **manifest._asdict()})
        try:
            with _converting_os_errors(self.path), replacing(self.path / MANIFEST) as stream:
                stream.write(f"{text}\n".encode())
        except BaseException:
            # `replacing` syncs the folder last, so it can fail with the new manifest in place.
            # `remove_leftovers` must then not take that manifest's files for leftovers.
            with contextlib.suppress(FormatError):
                self.manifest = _read_manifest(self.path / MANIFEST)
            raise
        self.manifest = manifest

    def remove_leftovers(self) -> None:
        """Deletes drafts, replaced files, and the files of a save that was never committed.

        Call it only when the manifest's own files are known to be whole.
        """
        # In a folder that cannot be changed, the leftovers stay and do no harm.
        with contextlib.suppress(OSError):
            leftovers = [file for file in self.path.iterdir() if self._is_leftover(file.name)]
            if leftovers:
                files.sync_folder(self.path)  # Or a power cut could bring back the old manifest.
            for file in leftovers:
                with contextlib.suppress(OSError):
                    file.unlink()

    def _load_manifest(self, num_environments: int, num_shards: int) -> Manifest:
        """Returns the folder's manifest or an empty one. It raises if the sizes do not match."""
        if not os.path.lexists(self.path / MANIFEST):
            self._require_no_lost_manifest()
            return Manifest(num_environments, [0] * num_shards)
        manifest = _read_manifest(self.path / MANIFEST)
        saved_envs = manifest.num_environments
        saved_shards = len(manifest.saves)
        if saved_envs != num_environments or saved_shards != num_shards:
            raise FormatError(
                f"{self.path} holds {saved_envs} envs in {saved_shards} shards, "
                f"and not {num_environments} in {num_shards}"
            )
        return manifest

    def _require_no_lost_manifest(self) -> None:
        """Raises if the folder, which has no manifest, shows that it once had one.

        Files with the number 1 do not show that, since a first save that was cut short leaves them.
        """
        for file in self.path.iterdir():
            match = _SHARD_FILE.fullmatch(file.name)
            if match and int(match["number"]) > 1:
                raise FormatError(
                    f"{self.path} has {file.name} but no {MANIFEST}, so its rows would be lost: "
                    "restore that file, or pass an empty checkpoint_dir"
                )

    def _is_leftover(self, name: str) -> bool:
        """Whether the file of this name is one that `remove_leftovers` should delete."""
        if _MANIFEST_DRAFT.fullmatch(name):
            return True
        match = _SHARD_FILE.fullmatch(name)
        if match is None:
            return False
        if match["draft_suffix"]:
            return True
        shard = int(match["shard"])
        number = int(match["number"])
        if shard >= len(self.manifest.saves):
            return False
        last = self.manifest.saves[shard]
        was_replaced = number < last
        # If the shard has no last file, or this one is further beyond it, this one may belong to
        # a manifest that was lost. It is then the only copy of its rows, and stays.
        was_never_committed = last > 0 and number == last + 1
        return was_replaced or was_never_committed

    def _file(self, shard: int, number: int) -> Path:
        return self.path / _file_name(shard, number)


def shard_files(manifest: Path) -> list[Path]:
    """Returns the files that `manifest` names. It does not lock or change the folder."""
    saves = enumerate(_read_manifest(manifest).saves)
    return [manifest.with_name(_file_name(shard, number)) for shard, number in saves if number]


def _file_name(shard: int, number: int) -> str:
    return f"shard-{shard}.{number}.safetensors"


@contextlib.contextmanager
def _converting_os_errors(folder: Path) -> Iterator[None]:
    """Turns an `OSError` from writing to `folder` into one of alfbuf's errors."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        error_class = NoSpaceError if is_full else InvalidValueError
        raise error_class(f"cannot save to {folder}: {error}") from None


def _read_manifest(file: Path) -> Manifest:
    """Reads and checks a manifest of any version. Whatever is wrong, it raises `FormatError`."""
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
            num_environments=as_count("num_environments", fields["num_environments"]),
            saves=[as_count("saves", number, 0, _MAX_COUNT) for number in saves],
            added=as_count("added", fields["added"], 0, _MAX_COUNT),
            drawn=as_count("drawn", fields["drawn"], 0, _MAX_COUNT),
            largest_priority=as_number("largest_priority", largest),
            settings=tuple(as_number("settings", value, -1) for value in settings),
        )
