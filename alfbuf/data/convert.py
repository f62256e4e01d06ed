"""``alfbuf convert``: a dataset in any known format becomes one of ours, or one of LeRobot's."""

import zipfile
from pathlib import Path
from typing import Any

from alfbuf import nest
from alfbuf.buffers.field_changes import without_field
from alfbuf.buffers.ring_buffer import PathLike, RingBuffer
from alfbuf.byte_specs import CompressedSpec, TextSpec, uncompressed
from alfbuf.data.drafts import drafting, require_new
from alfbuf.data.exporters.functions import to_lerobot
from alfbuf.data.files import description_of, load, load_rows
from alfbuf.data.importers import diffusion_policy, hdf5, minari, ogbench
from alfbuf.data.importers.fields import COPY, with_compressed_images
from alfbuf.data.importers.functions import lerobot_reader, rlds_reader
from alfbuf.data.importers.source import Reader, opened, reading, takes
from alfbuf.data.importers.writer import write
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.formats import folder
from alfbuf.replay.part import rebuild
from alfbuf.specs import dtype_name

_FILE_SUFFIX = ".safetensors"
_FORMATS = ("alfbuf", "lerobot")
_PLAIN = "none"  # as a value of compress, it stores pixels
_HDF5 = b"\x89HDF"
_ZIP = b"PK"


def convert(
    source: PathLike,
    target: PathLike,
    format: str | None = None,
    fps: float | None = None,
    task: str | None = None,
    **options: Any,
) -> str:
    """Writes `target`, which appears only once it is whole. Returns a report, as lines of text.

    Args:
        source: a dataset, or a buffer's own folder or file.
        target: a new folder. In our format, it is a file if it ends in ``.safetensors``.
        format: ``"alfbuf"``, the default, or ``"lerobot"``, which also takes `fps` and `task`.
        **options: for the source's importer. Those that are None are not given.
    """
    source = Path(source).expanduser()
    target = Path(target).expanduser()
    options = {name: value for name, value in options.items() if value is not None}
    if format not in (None, *_FORMATS):
        raise InvalidValueError(f"format must be one of {_FORMATS}, got {format!r:.80}")
    if format != "lerobot" and (fps, task) != (None, None):
        raise InvalidValueError("fps and task are for --format=lerobot")
    require_new(target)
    reader = _reader_for(source)
    with drafting(target) as draft:
        if format == "lerobot":
            kind, report = _into_lerobot(reader, source, draft, fps, task, options)
        else:
            kind, report = _into_ours(reader, source, draft, options)
    written = [file for file in [target, *target.rglob("*")] if file.is_file()]
    size = sum(file.stat().st_size for file in written)
    return f"{kind} to {target}: {size:,} bytes\n{report}"


def _into_ours(
    reader: Reader | None, source: Path, draft: Path, options: dict[str, Any]
) -> tuple[str, str]:
    """Gives the name of the source's format, and a report. No file of the draft stays open."""
    is_file = draft.suffix == _FILE_SUFFIX
    home = draft.with_name("buffer") if is_file else draft
    if reader is None:
        kind = "alfbuf"
        buffer = _copy(source, home, **options)
        report = _report(buffer, dict.fromkeys(options.get("exclude", ()), "excluded"))
    else:
        kind, buffer, report = _import(reader, source, home, **options)
    if is_file:
        buffer.save(draft)
    return kind, report


def _into_lerobot(
    reader: Reader | None,
    source: Path,
    draft: Path,
    fps: float | None,
    task: str | None,
    options: dict[str, Any],
) -> tuple[str, str]:
    if reader is not None:
        kind, buffer, report = _import(
            reader, source, draft.parent / f"{draft.name}.rows", **options
        )
        to_lerobot(buffer, draft, fps, task=task)
        return kind, report
    _refuse_others(options, "exclude", "compress")
    buffer = load_rows(source)
    to_lerobot(buffer, draft, fps, task=task, **options)
    return "alfbuf", _report(buffer, dict.fromkeys(options.get("exclude", ()), "excluded"))


def _import(
    reader: Reader,
    source: Path,
    home: Path,
    compress: str | None = None,
    crf: int | None = None,
    max_length: int | None = None,
    max_bytes: int | None = None,
    **choices: Any,
) -> tuple[str, Any, str]:
    if takes(reader, "keeps_bytes") and compress in (None, COPY):
        compress = COPY
        choices["keeps_bytes"] = True
    with opened(reader, source, **choices) as dataset:
        buffer = write(
            dataset,
            compress=None if compress == _PLAIN else compress,
            crf=crf,
            progress=True,
            path=home,
            max_length=max_length,
            max_bytes=max_bytes,
        )
        return dataset.kind, buffer, _report(buffer, dataset.left_out)


def _copy(source: Path, home: Path, **options: Any) -> RingBuffer:
    """A saved buffer, with its parts, as a new folder. The source is only read."""
    _refuse_others(options, "compress", "crf", "exclude", "max_length", "max_bytes")
    description = description_of(source)
    stored = load(source, read_only=True)
    arguments = {name: options[name] for name in options.keys() & {"max_length", "max_bytes"}}
    if "max_length" in arguments and description["class"] == "DataBuffer":
        arguments["capacity"] = arguments.pop("max_length")
    if description.get("limiter"):  # which a read-only buffer lacks
        arguments["limiter"] = rebuild(description["limiter"])
    spec = stored.data_spec
    for path in options.get("exclude", ()):
        spec = without_field(spec, path)
    codecs = {path: getattr(leaf, "codec", "") for path, leaf in nest.flatten_with_path(spec)}
    if (compress := options.get("compress", COPY)) != COPY:
        spec = nest.map_structure(_plain_if_image, spec)
    if compress != _PLAIN:
        spec = with_compressed_images(spec, compress, codecs, options.get("crf"))
    if source.is_dir():
        source = home.with_name(f"{home.name}.rows")
        stored.save(source)
    copy: RingBuffer = load(source, path=home, data_spec=spec, **arguments)
    return copy


def _plain_if_image(spec: Any) -> Any:
    return uncompressed(spec) if spec.ndim >= 2 else spec


def _refuse_others(options: dict[str, Any], *known: str) -> None:
    if unknown := sorted(options.keys() - {*known}):
        raise InvalidValueError(f"{unknown[0]}= is not for this conversion, which takes {[*known]}")


def _reader_for(path: Path) -> Reader | None:
    """By what the dataset holds, and never by its name. None for a buffer's own folder or file."""
    if path.is_dir():
        if (path / folder.MANIFEST).exists():
            return None
        if (path / "meta/info.json").exists():
            return lerobot_reader()
        if (path / "features.json").exists():
            return rlds_reader()
        if (path / "meta/episode_ends").exists():
            return diffusion_policy.read
        if (path / minari.METADATA).exists() or (path / "data" / minari.METADATA).exists():
            return minari.read
    else:
        with path.open("rb") as stream:
            start = stream.read(9)
        if start.startswith(_HDF5):
            return hdf5.read
        if start[7:] == b"\0{":  # the end of a header's length, and then that header
            return None
        if start.startswith(_ZIP):
            with reading(path), zipfile.ZipFile(path) as archive:
                is_npz = all(name.endswith(".npy") for name in archive.namelist())
            return ogbench.read if is_npz else diffusion_policy.read
    raise FormatError(
        f"{path} is in no known format. Those are HDF5 (D4RL, d3rlpy, robomimic), zarr (Diffusion "
        "Policy), npz (OGBench), the folders of LeRobot, RLDS and Minari, and alfbuf's own"
    )


def _report(buffer: Any, left_out: dict[str, str]) -> str:
    """A dataset's own names are quoted, so that they cannot steer the terminal."""
    record = buffer.core_store.record
    lines = [f"took {len(buffer):,} rows"]
    if getattr(buffer, "episodes", None):
        episodes = buffer.list_episodes()
        lines = [
            f"took {int(episodes.lengths.sum()):,} steps in {len(episodes.lengths):,} episodes, "
            f"of which {int(episodes.terminated.sum()):,} terminated, "
            f"in the layout {buffer.episodes.layout!r}",
        ]
    width = max(len(repr(path)) for path in record.paths)
    for path, spec in zip(record.paths, record.specs, strict=True):
        kind = "text" if isinstance(spec, TextSpec) else f"{dtype_name(spec.dtype)} {spec.shape}"
        codec = f", as {spec.codec}" if isinstance(spec, CompressedSpec) else ""
        lines.append(f"  {path!r:<{width}}  {kind}{codec}")
    lines.append("left out" if left_out else "left out nothing")
    lines += [f"  {name!r}: {reason}" for name, reason in left_out.items()]
    return "\n".join(lines)
