"""The ways in which a model test goes on with another buffer that holds the same rows."""

import copy
import pickle
from pathlib import Path

import alfbuf


def copied_by(how, buffer, new_buffer, scratch):
    """Through "state", "file", "copy" or "pickle". `new_buffer` makes an empty one like it."""
    if how == "state":
        other = new_buffer()
        other.load_state_dict(buffer.state_dict())
        return other
    if how == "file":
        file = Path(scratch, "file")
        buffer.save(file)
        return alfbuf.load(file, allow_multiprocess=buffer.is_shared)
    return copy.deepcopy(buffer) if how == "copy" else pickle.loads(pickle.dumps(buffer))


def reopened(folder, after_restart):
    """For a folder whose buffers are gone. After a restart, its rows are checked and recovered."""
    if after_restart:
        (folder / "alfbuf.live").unlink()
    return alfbuf.load(folder)
