"""Opening a run's checkpoints. They are mapped and checked, and nothing in them is run."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from alfbuf.experiments.run_folder import reading

# The part of a learner that holds its buffer.
EXPERIENCE = "experience"

_BLOCK_BYTES = 2**20


@contextlib.contextmanager
def reading_checkpoint(file: Path, with_buffer: bool = True) -> Iterator[dict[str, Any]]:
    """The mapped checkpoint. If it does not fit what it is loaded into, that is reported.

    Without `with_buffer`, the buffer's entries are left out, and their bytes are never read.
    """
    with reading(file):
        with zipfile.ZipFile(file) as archive:
            state = _load_checked(file, archive, with_buffer)
        _check_records(state)
        yield state


def _load_checked(file: Path, archive: zipfile.ZipFile, with_buffer: bool) -> dict[str, Any]:
    parts = sorted(archive.infolist(), key=lambda part: part.header_offset)
    if any(part.compress_type != zipfile.ZIP_STORED for part in parts):
        raise ValueError("it has been compressed")  # torch would map the packed bytes
    tensor_parts = []
    for part in parts:
        if part.file_size and PurePosixPath(part.filename).parent.name == "data":
            tensor_parts.append(part)
        else:
            _check_sum(archive, part)

    addresses = set()

    def note_address(storage: Any, location: str) -> Any:
        if storage.nbytes():
            addresses.add(storage.data_ptr())
        return storage

    state = torch.load(file, note_address, weights_only=True, mmap=True)
    if not (isinstance(state, dict) and {"_extra_state", "progress._extra_state"} <= state.keys()):
        raise ValueError("it is no checkpoint of alfbuf train")
    unwanted = [key for key in state if not with_buffer and key.startswith(f"{EXPERIENCE}.")]
    dropped = filter(torch.is_tensor, map(state.pop, unwanted))
    unread = {tensor.untyped_storage().data_ptr() for tensor in dropped}
    # The file is mapped whole, so the tensors lie in memory in the order of their parts.
    for address, part in zip(sorted(addresses), tensor_parts, strict=True):
        if address not in unread:
            _check_sum(archive, part)
    return state


def _check_sum(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> None:
    """``torch.load`` reads no checksums. zipfile compares one at the end of its part."""
    try:
        with archive.open(part) as stream:
            while stream.read(_BLOCK_BYTES):
                pass
    except zipfile.BadZipFile:
        raise ValueError(f"the checksum of {part.filename} is wrong") from None


def _check_records(state: dict[str, Any]) -> None:
    """No module checks these as it loads them, and training would fail on them much later."""
    counts = state["_extra_state"]
    progress = state["progress._extra_state"]
    whole = [counts[name] for name in ("updates", "samples", "steps", "episodes")]
    whole += [row["env_steps"] for row in progress["rows"]]
    if not all(type(count) is int and 0 <= count < 2**63 for count in whole):
        raise ValueError("its counts of steps and updates are not all whole numbers from 0")
    reals = [counts["return_sum"], progress["seconds"], *progress.get("time", {}).values()]
    for row in progress["rows"]:
        reals += [row["eval_return"], *row.values()]
    if type(progress["rows"]) is not list or not all(isinstance(x, int | float) for x in reals):
        raise ValueError("its metrics are not all numbers")
