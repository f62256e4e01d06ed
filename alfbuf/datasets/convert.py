"""``alfbuf convert``: a dataset in any known format becomes one of ours, or one of LeRobot's."""

import json
import zipfile
from pathlib import Path
from typing import Any

from alfbuf import nest
from alfbuf.buffers.field_changes import without_field
from alfbuf.buffers.ring_buffer import PathLike, RingBuffer
from alfbuf.byte_specs import CompressedSpec, TextSpec, uncompressed
from alfbuf.datasets.exporters.functions import to_lerobot
from alfbuf.datasets.importers import diffusion_policy, hdf5, minari, ogbench
from alfbuf.datasets.importers.fields import COPY, take_h264_settings, with_compressed_images
from alfbuf.datasets.importers.functions import lerobot_reader, rlds_reader
from alfbuf.datasets.importers.source import Reader, Source, opened, reading, takes
from alfbuf.datasets.importers.writer import write
from alfbuf.errors import FieldError, FormatError, InvalidValueError
from alfbuf.files.drafts import drafting, require_new
from alfbuf.files.loading import description_of, load, load_rows
from alfbuf.formats import folder
from alfbuf.nest.structure import Nest
from alfbuf.replay.part import rebuild
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import dtype_name

_FILE_SUFFIX = ".safetensors"
_FORMATS = ("alfbuf", "lerobot")
_FOR_LEROBOT = ("fps", "task", "task_field")
_PLAIN = "none"  # as a value of compress, it stores pixels
_HDF5 = b"\x89HDF"
_ZIP = b"PK"


def convert(
    source: PathLike,
    target: PathLike,
    format: str | None = None,
    **options: Any,
) -> str:
    """Writes `target`, which appears only once it is whole. Returns a report, as lines of text.

    Args:
        source: a dataset, or a buffer's own folder or file.
        target: a new folder. In our format, it is a file if it ends in ``.safetensors``.
        format: ``"alfbuf"``, the default, or ``"lerobot"``.
        **options: for the importer and the exporter. Those that are None are not given.
    """
    source = Path(source).expanduser()
    target = Path(target).expanduser()
    options = {name: value for name, value in options.items() if value is not None}
    if format not in (None, *_FORMATS):
        raise InvalidValueError(f"format must be one of {_FORMATS}, got {format!r:.80}")
    if format != "lerobot" and (misplaced := options.keys() & _FOR_LEROBOT):
        raise InvalidValueError(f"{min(misplaced)}= is for --format=lerobot")
    require_new(target)
    reader = _reader_for(source)
    with drafting(target) as draft:
        if format == "lerobot":
            kind, report = _into_lerobot(reader, source, draft, options)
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
        left_out = dict.fromkeys(options.get("exclude", ()), "excluded")
    else:
        dataset, buffer = _import(reader, source, home, **options)
        kind = dataset.kind
        left_out = dataset.left_out
    if is_file:
        buffer.save(draft)
    return kind, _report_of(buffer, left_out)


def _into_lerobot(
    reader: Reader | None, source: Path, draft: Path, options: dict[str, Any]
) -> tuple[str, str]:
    """Another project's dataset goes by way of a buffer beside the draft."""
    arguments = {name: options.pop(name) for name in options.keys() & _FOR_LEROBOT}
    if reader is not None:
        rows = draft.with_name(f"{draft.name}.rows")
        dataset, buffer = _import(reader, source, rows, **options)
        kind = dataset.kind
        left_out = dataset.left_out
    else:
        _refuse_others(options, "exclude", "episodes", "compress", "crf", "block")
        kind = "alfbuf"
        left_out = dict.fromkeys(options.get("exclude", ()), "excluded")
        buffer = load_rows(source)
        arguments |= options
        if "episodes" in options:
            arguments["episodes"] = buffer.list_episodes().select(options["episodes"])
    to_lerobot(buffer, draft, **arguments)
    if buffer.episodes and buffer.episodes.has_final_rows:
        left_out["final rows"] = "LeRobot has no frame without an action"
    info = json.loads((draft / "meta/info.json").read_bytes())
    features = {
        name: f"{feature['dtype']} {tuple(feature['shape'])}"
        for name, feature in info["features"].items()
    }
    summary = f"took {info['total_frames']:,} steps in {info['total_episodes']:,} episodes"
    return kind, _report(summary, features, left_out)


def _import(
    reader: Reader, source: Path, home: Path, compress: str | None = None, **choices: Any
) -> tuple[Source, ReplayBuffer]:
    sizes = {name: choices.pop(name, None) for name in ("max_length", "max_bytes")}
    for_h264 = take_h264_settings(choices)
    if takes(reader, "keeps_bytes") and compress in (None, COPY):
        compress = COPY
        choices["keeps_bytes"] = True
    codec = None if compress == _PLAIN else compress
    with opened(reader, source, **choices) as dataset:
        return dataset, write(
            dataset, compress=codec, progress=True, path=home, **sizes, **for_h264
        )


def _copy(source: Path, home: Path, **options: Any) -> RingBuffer:
    """A saved buffer, with its parts, as a new folder. The source is only read."""
    _refuse_others(options, "compress", "crf", "block", "exclude", "max_length", "max_bytes")
    description = description_of(source)
    stored = load(source, read_only=True)
    sizes = {name: options[name] for name in options.keys() & {"max_length", "max_bytes"}}
    arguments = sizes | {"data_spec": _changed_spec(stored.data_spec, options)}
    if "max_length" in arguments and description["class"] == "DataBuffer":
        arguments["capacity"] = arguments.pop("max_length")
    if description.get("limiter"):  # which a read-only buffer lacks
        arguments["limiter"] = rebuild(description["limiter"])
    if source.is_dir():
        source = home.with_name(f"{home.name}.rows")
        stored.save(source)
    try:
        copy: RingBuffer = load(source, path=home, **arguments)
    except FieldError as error:
        raise FieldError(
            f"the saved buffer's episodes or transforms need an excluded field: without it, {error}"
        ) from None
    if _steps_in(copy) < _steps_in(stored):
        raise InvalidValueError(
            f"{sizes} can hold only {_steps_in(copy):,} of the {_steps_in(stored):,} steps: "
            "leave that out, or pass more"
        )
    return copy


def _steps_in(buffer: Any) -> int:
    has_episodes = getattr(buffer, "episodes", None)
    return int(buffer.list_episodes().lengths.sum()) if has_episodes else len(buffer)


def _changed_spec(spec: Nest, options: dict[str, Any]) -> Nest:
    for path in options.get("exclude", ()):
        spec = without_field(spec, path)
    codecs = {path: getattr(leaf, "codec", "") for path, leaf in nest.flatten_with_path(spec)}
    if (compress := options.get("compress", COPY)) != COPY:
        spec = nest.map_structure(_plain_if_image, spec)
    if compress == _PLAIN:
        return spec
    return with_compressed_images(spec, compress, codecs, take_h264_settings(dict(options)))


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


def _report_of(buffer: Any, left_out: dict[str, str]) -> str:
    summary = f"took {_steps_in(buffer):,} steps"
    if getattr(buffer, "episodes", None):
        terminated = buffer.list_episodes().terminated
        summary += (
            f" in {len(terminated):,} episodes, of which {int(terminated.sum()):,} terminated, "
            f"in the layout {buffer.episodes.layout!r}"
        )
    fields = {}
    for path, spec in nest.flatten_with_path(buffer.data_spec):
        kind = "text" if isinstance(spec, TextSpec) else f"{dtype_name(spec.dtype)} {spec.shape}"
        fields[path] = kind + (f", as {spec.codec}" if isinstance(spec, CompressedSpec) else "")
    return _report(summary, fields, left_out)


def _report(summary: str, fields: dict[str, str], left_out: dict[str, str]) -> str:
    """A dataset's own names are quoted, so that they cannot steer the terminal."""
    width = max(len(repr(name)) for name in fields)
    lines = [summary, *(f"  {name!r:<{width}}  {kind}" for name, kind in fields.items())]
    lines.append("left out" if left_out else "left out nothing")
    lines += [f"  {name!r}: {reason}" for name, reason in left_out.items()]
    return "\n".join(lines)
