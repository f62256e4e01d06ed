"""``alfbuf convert``: a dataset in any known format becomes a buffer's folder or file."""

import shutil
import zipfile
from pathlib import Path
from typing import Any

from alfbuf.buffers.ring_buffer import PathLike
from alfbuf.byte_specs import CompressedSpec, TextSpec
from alfbuf.data.importers import diffusion_policy, hdf5, minari, ogbench
from alfbuf.data.importers.functions import lerobot_reader
from alfbuf.data.importers.source import Reader, Source, opened, reading
from alfbuf.data.importers.writer import write
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.formats import disk
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import dtype_name
from alfbuf.system import files

_FILE_SUFFIX, _DRAFT_SUFFIX = ".safetensors", ".alfbuf-partial"
_HDF5, _ZIP = b"\x89HDF", b"PK"


def convert(
    source: PathLike,
    target: PathLike,
    compress: str | None = None,
    max_length: int | None = None,
    max_bytes: int | None = None,
    **choices: Any,
) -> str:
    """Writes `target`, which appears only once it is whole. Returns a report, as lines of text.

    Args:
        target: a new folder, or a new file if it ends in ``.safetensors``.
        max_length: None for a buffer that grows. `max_bytes` is likewise.
        **choices: for the format's reader. Those that are None are not made.
    """
    source = Path(source).expanduser()
    target = Path(target).expanduser()
    _require_new(target)
    with opened(_reader_for(source), source, **choices) as dataset:
        draft = target.with_name(target.name + _DRAFT_SUFFIX)
        with disk.locked(draft):
            try:
                shutil.rmtree(draft / "buffer", ignore_errors=True)  # a killed conversion's
                buffer = write(
                    dataset,
                    compress=compress,
                    progress=True,
                    path=draft / "buffer",
                    max_length=max_length,
                    max_bytes=max_bytes,
                )
                report = _report(dataset, buffer)
                _require_new(target)
                if target.suffix == _FILE_SUFFIX:
                    buffer.save(target)
                else:
                    del buffer  # Windows moves no folder in which a file is open
                    (draft / "buffer").rename(target)
                    files.sync_folder(target.resolve().parent)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    size = sum(file.stat().st_size for file in (target.iterdir() if target.is_dir() else [target]))
    return f"{dataset.kind} to {target}: {size:,} bytes\n{report}"


def _require_new(target: Path) -> None:
    if target.exists() or target.is_symlink():
        raise InvalidValueError(f"{target} exists already, and is never replaced")


def _reader_for(path: Path) -> Reader:
    """By what the dataset holds, and never by its name."""
    if path.is_dir():
        if (path / "meta/info.json").exists():
            return lerobot_reader()
        if (path / "meta/episode_ends").exists():
            return diffusion_policy.read
        if (path / minari.METADATA).exists() or (path / "data" / minari.METADATA).exists():
            return minari.read
    else:
        with path.open("rb") as stream:
            start = stream.read(4)
        if start == _HDF5:
            return hdf5.read
        if start.startswith(_ZIP):
            with reading(path), zipfile.ZipFile(path) as archive:
                is_npz = all(name.endswith(".npy") for name in archive.namelist())
            return ogbench.read if is_npz else diffusion_policy.read
    raise FormatError(
        f"{path} is in no known format. Those are HDF5 (D4RL, d3rlpy, robomimic), zarr (Diffusion "
        "Policy), npz (OGBench), and the folders of LeRobot and Minari"
    )


def _report(dataset: Source, buffer: ReplayBuffer) -> str:
    """A dataset's own names are quoted, so that they cannot steer the terminal."""
    assert buffer.episodes
    record, episodes = buffer.core_store.record, buffer.list_episodes()
    count, terminated = len(episodes.lengths), int(episodes.terminated.sum())
    lines = [
        f"took {int(episodes.lengths.sum()):,} steps in {count:,} episodes, of which "
        f"{terminated:,} terminated, in the layout {buffer.episodes.layout!r}",
    ]
    width = max(len(repr(path)) for path in record.paths)
    for path, spec in zip(record.paths, record.specs, strict=True):
        kind = "text" if isinstance(spec, TextSpec) else f"{dtype_name(spec.dtype)} {spec.shape}"
        codec = f", as {spec.codec}" if isinstance(spec, CompressedSpec) else ""
        lines.append(f"  {path!r:<{width}}  {kind}{codec}")
    lines.append("left out" if dataset.left_out else "left out nothing")
    lines += [f"  {name!r}: {reason}" for name, reason in dataset.left_out.items()]
    return "\n".join(lines)
