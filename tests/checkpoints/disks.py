"""What a disk may hold after a power cut, and kills at each step of a change to it."""

import itertools
import os
import sys
from pathlib import Path

from alfbuf.formats import folder
from tests.processes.children import die, in_child

SECTOR = 512


class PowerCut(Exception):
    pass


class Disk:
    """Keeps each state that a folder's files have had since they were last synced.

    Attributes:
        syncs_left: how many more syncs succeed before one raises `PowerCut`.
    """

    def __init__(self, monkeypatch):
        self._fsync, self._states, self.syncs_left = os.fsync, {}, -1
        monkeypatch.setattr(os, "fsync", self._sync)

    def watch(self, path):
        """Starts with a folder that is all on the disk."""
        self._path, self.syncs_left = path, -1
        self._states = {path / name: [] for name in (folder.BLOCK, folder.LOG, folder.LIVE)}
        self.note()

    def note(self):
        for file, states in self._states.items():
            states.append(file.read_bytes())

    def cut(self, image, rng):
        """Makes the folder `image`, in which each page or sector is of a time of its own."""
        self.note()
        image.mkdir()
        (image / folder.MANIFEST).write_bytes((self._path / folder.MANIFEST).read_bytes())
        unit, share = rng.choice([SECTOR, 8 * SECTOR]), rng.choice([0, 0.5, 0.9])
        for file, states in self._states.items():
            size = len(rng.choice(states))
            with (image / file.name).open("wb") as stream:
                for at in range(0, size, unit):
                    state = states[-1] if rng.random() < share else rng.choice(states)
                    stream.write(state[at : at + unit].ljust(unit, b"\0"))
                stream.truncate(size)
        self._states = {}
        return image

    def _sync(self, descriptor):
        self.note()
        self.syncs_left -= 1
        if self.syncs_left == -1:
            raise PowerCut
        self._fsync(descriptor)
        del self._states.get(Path(os.readlink(f"/proc/self/fd/{descriptor}")), [])[:-1]


def killed_at_each_line(prepare, change, names):
    """Yields what `prepare(n)` gave, after `change` of it was killed at its n-th line.

    Only the lines of the functions in alfbuf/formats with these `names` count, each once. The last
    `change` is not killed.
    """

    def run(prepared, lines):
        seen = set()

        def trace(frame, event, argument):
            code = frame.f_code
            if code.co_name not in names or Path(code.co_filename).parent.name != "formats":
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
