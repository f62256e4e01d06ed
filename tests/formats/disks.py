"""What a disk may hold after a power cut, and kills at each step of a change to it."""

import itertools
import os
import sys
from pathlib import Path

from tests.buffers.processes.children import die, in_child

SECTOR = 512


class PowerCut(Exception):
    pass


class Disk:
    """Keeps each state that a folder and its files have had since each was last synced.

    Attributes:
        syncs_left: how many more syncs succeed before one raises `PowerCut`.
    """

    def __init__(self, monkeypatch):
        self._fsync = os.fsync
        self._path = None
        self.syncs_left = -1
        self._streams = {}
        self._states = {}
        self._listings = []
        monkeypatch.setattr(os, "fsync", self._sync)

    def watch(self, path):
        """Starts with a folder that is all on the disk."""
        self._path = path
        self.syncs_left = -1
        self.note()
        for states in [self._listings, *self._states.values()]:
            del states[:-1]

    def note(self):
        """Files are known by their inodes, and are kept open so that no inode is used again."""
        if self._path is None:
            return
        listing = {file.name: file.stat().st_ino for file in self._path.iterdir()}
        self._listings.append(listing)
        for name, inode in listing.items():
            if inode not in self._streams:
                self._streams[inode] = (self._path / name).open("rb", buffering=0)
                self._states[inode] = [b""]
        for inode, stream in self._streams.items():
            stream.seek(0)
            self._states[inode].append(stream.readall())

    def cut(self, image, rng):
        """Makes the folder `image`, in which each name, page or sector is of a time of its own."""
        if self._path:
            self.note()
        image.mkdir()
        unit = rng.choice([SECTOR, 8 * SECTOR])
        share = rng.choice([0, 0.5, 0.9])
        for name in sorted({name for listing in self._listings for name in listing}):
            if (inode := rng.choice(self._listings).get(name)) is None:
                continue
            states = self._states[inode]
            size = len(rng.choice(states))
            with (image / name).open("wb") as stream:
                for at in range(0, size, unit):
                    state = states[-1] if rng.random() < share else rng.choice(states)
                    stream.write(state[at : at + unit].ljust(unit, b"\0"))
                stream.truncate(size)
        for stream in self._streams.values():
            stream.close()
        self._path = None
        self._streams = {}
        self._states = {}
        self._listings = []
        return image

    def _sync(self, descriptor):
        self.note()
        self.syncs_left -= 1
        if self.syncs_left == -1:
            self._path = None  # what the program does from here on never reaches the disk
            raise PowerCut
        self._fsync(descriptor)
        inode = os.fstat(descriptor).st_ino
        is_folder = self._path and inode == self._path.stat().st_ino
        del (self._listings if is_folder else self._states.get(inode, []))[:-1]


def killed_at_each_line(prepare, change, names, packages=("formats",)):
    """Yields what `prepare(n)` gave, after `change` of it was killed at its n-th line.

    Only the lines of the functions with these `names` in alfbuf's `packages` count, each once. The
    last `change` is not killed.
    """

    def run(prepared, lines):
        seen = set()

        def trace(frame, event, argument):
            code = frame.f_code
            if code.co_name not in names or Path(code.co_filename).parent.name not in packages:
                return None
            seen.add((code, frame.f_lineno))
            return trace if len(seen) <= lines else die()

        sys.settrace(trace)
        change(prepared)

    for lines in itertools.count():
        prepared = prepare(lines)
        try:
            in_child(run, prepared, lines)
        except EOFError:
            yield prepared
        else:
            assert lines > len(names), "the functions have other names now"
            yield prepared
            return
