"""Opening a run's checkpoints. A file is mapped and checked, and nothing in it is run.

A checkpoint is the ``state_dict`` of a `Learner`, as ``torch.save`` writes it: a zip archive with
one uncompressed member for each tensor's storage.
"""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

import torch
from torch.types import Storage

from alfbuf.experiments.file_errors import reading

StateDict: TypeAlias = dict[str, Any]

# The key of the learner's counts of steps, episodes, updates and samples.
COUNTS_KEY = "_extra_state"
# The key of what `Progress` holds: the rows of metrics, the times and the bindings.
PROGRESS_KEY = "progress._extra_state"
# The name of the learner's submodule that holds its buffer.
EXPERIENCE = "experience"

_READ_BYTES = 2**20
_MAX_COUNT = 2**63 - 1


@contextlib.contextmanager
def reading_checkpoint(file: Path, with_buffer: bool = True) -> Iterator[StateDict]:
    """Gives the block a checkpoint's ``state_dict``, whose tensors are mapped from `file`.

    If `with_buffer` is false, the buffer's entries are left out, and their bytes are never read.

    Raises:
        FormatError: if the file is missing or damaged, or if the block fails to use its content.
    """
    with reading(file):
        with zipfile.ZipFile(file) as archive:
            state = _load_and_verify(file, archive, with_buffer)
        _check_counts_and_metrics(state)
        yield state


def entries_under(prefix: str, state: StateDict) -> StateDict:
    """Returns the entries of `state` whose keys start with `prefix`, with that prefix removed."""
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }


def _load_and_verify(file: Path, archive: zipfile.ZipFile, with_buffer: bool) -> StateDict:
    """Maps the checkpoint, and verifies the checksums of all that it returns."""
    members = sorted(archive.infolist(), key=lambda member: member.header_offset)
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it has been compressed")  # torch would map the compressed bytes.
    storage_members = []
    for member in members:
        if member.file_size and PurePosixPath(member.filename).parent.name == "data":
            storage_members.append(member)
        else:
            _verify_checksum(archive, member)

    addresses = set()

    def record_address(storage: Storage, location: str) -> Storage:
        if storage.nbytes():
            addresses.add(storage.data_ptr())
        return storage

    state = torch.load(file, map_location=record_address, weights_only=True, mmap=True)
    if not (isinstance(state, dict) and COUNTS_KEY in state and PROGRESS_KEY in state):
        raise ValueError("it is no checkpoint of alfbuf train")
    skipped_addresses = set() if with_buffer else _remove_buffer(state)
    # The file is mapped whole, so the storages lie in memory in the order of their members.
    for address, member in zip(sorted(addresses), storage_members, strict=True):
        if address not in skipped_addresses:
            _verify_checksum(archive, member)
    return state


def _remove_buffer(state: StateDict) -> set[int]:
    """Removes the buffer's entries from `state`, and returns the addresses of their storages."""
    addresses = set()
    for key in list(state):
        if key.startswith(f"{EXPERIENCE}."):
            value = state.pop(key)
            if torch.is_tensor(value):
                addresses.add(value.untyped_storage().data_ptr())
    return addresses


def _verify_checksum(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Reads `member` to its end, where zipfile compares its checksum. ``torch.load`` does not."""
    try:
        with archive.open(member) as stream:
            while stream.read(_READ_BYTES):
                pass
    except zipfile.BadZipFile:
        raise ValueError(f"the checksum of {member.filename} is wrong") from None


def _check_counts_and_metrics(state: StateDict) -> None:
    """Checks the values that no module checks as it loads, and that would fail much later."""
    counts = state[COUNTS_KEY]
    progress = state[PROGRESS_KEY]
    rows = progress["rows"]

    integers = [counts[name] for name in ("updates", "samples", "steps", "episodes")]
    integers += [row["env_steps"] for row in rows]
    if not all(type(count) is int and 0 <= count <= _MAX_COUNT for count in integers):
        raise ValueError("its counts of steps and updates are not all whole numbers from 0")

    numbers = [counts["return_sum"], progress["seconds"], *progress.get("time", {}).values()]
    for row in rows:
        numbers += [row["eval_return"], *row.values()]  # Every row must have an eval_return.
    if type(rows) is not list or not all(isinstance(number, int | float) for number in numbers):
        raise ValueError("its metrics are not all numbers")
