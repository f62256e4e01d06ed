"""``alfbuf convert``: a dataset in any known format becomes one of ours, or one of LeRobot's."""

import json
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from alfbuf import nest
from alfbuf.buffers.field_changes import without_field
from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.byte_specs import CompressedSpec, TextSpec, uncompressed
from alfbuf.datasets.exporting import to_lerobot
from alfbuf.datasets.importers import diffusion_policy, hdf5, minari, ogbench
from alfbuf.datasets.importers.error_context import reporting_damage
from alfbuf.datasets.importers.field_specs import COPY, pop_h264_settings, with_compressed_images
from alfbuf.datasets.importers.source import FormatReader, open_source, options_of
from alfbuf.datasets.importers.writer import write_buffer
from alfbuf.datasets.importing import import_lerobot_reader, import_rlds_reader
from alfbuf.datasets.lerobot_format import INFO_FILE
from alfbuf.errors import FieldError, FormatError, InvalidValueError
from alfbuf.files.drafts import drafting, require_new
from alfbuf.files.loading import description_of, load, load_rows
from alfbuf.formats import folder
from alfbuf.nest.structure import Nest
from alfbuf.replay.part import rebuild
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import TensorSpec, dtype_name
from alfbuf.typing import PathLike

_OUR_FORMAT = "alfbuf"
_TARGET_FORMATS = (_OUR_FORMAT, "lerobot")
_FILE_SUFFIX = ".safetensors"
_NO_COMPRESSION = "none"  # the value of compress= that stores pixels

_LEROBOT_OPTIONS = ("fps", "task", "task_field")
_CODEC_OPTIONS = ("compress", "crf", "block")
_SIZE_OPTIONS = ("max_length", "max_bytes")

# How the files of each kind begin. A safetensors file has the length of its header in 8 bytes, of
# which the last is always 0, and then that header in JSON.
_HDF5_START = b"\x89HDF"
_ZIP_START = b"PK"
_SAFETENSORS_MARK = b"\0{"
_SAFETENSORS_MARK_OFFSET = 7


class _Report(NamedTuple):
    """What a conversion tells the user.

    Attributes:
        source_format: the name of the format that was read.
        summary: a line with the numbers of steps and episodes.
        fields: the dtype and shape of each field that was written.
        left_out: for each part of the source that was not written, the reason.
    """

    source_format: str
    summary: str
    fields: dict[str, str]
    left_out: dict[str, str]


class _Imported(NamedTuple):
    """A source's rows in a buffer, with the name of its format and what was left out of it."""

    buffer: ReplayBuffer
    source_format: str
    left_out: dict[str, str]


def convert(source: PathLike, target: PathLike, format: str | None = None, **options: Any) -> str:
    """Writes `target`, which appears only once it is whole. Returns a report, as lines of text.

    Args:
        source: a dataset, or a buffer's own folder or file.
        target: a new folder. In our format, it is a file if it ends in ``.safetensors``.
        format: that of the target: ``"alfbuf"``, the default, or ``"lerobot"``.
        **options: for the importer and the exporter. Those that are None are ignored.
    """
    source = Path(source).expanduser()
    target = Path(target).expanduser()
    options = {name: value for name, value in options.items() if value is not None}
    if format not in (None, *_TARGET_FORMATS):
        raise InvalidValueError(f"format must be one of {_TARGET_FORMATS}, got {format!r:.80}")
    lerobot_options = options.keys() & _LEROBOT_OPTIONS
    if lerobot_options and format != "lerobot":
        raise InvalidValueError(f"{min(lerobot_options)}= is for --format=lerobot")
    require_new(target)
    reader = _reader_for(source)
    # Each conversion is a function of its own, so that its buffer has closed its files by the time
    # that the draft is renamed.
    with drafting(target) as draft:
        if format == "lerobot":
            report = _convert_to_lerobot(reader, source, draft, options)
        else:
            report = _convert_to_ours(reader, source, draft, options)
    return _format_report(report, target)


def _reader_for(path: Path) -> FormatReader | None:
    """Returns the reader for a dataset, or None for a buffer's own folder or file.

    It goes by what the dataset holds, and never by its name.
    """
    if path.is_dir():
        if (path / folder.MANIFEST).exists():
            return None
        if (path / INFO_FILE).exists():
            return import_lerobot_reader()
        if (path / "features.json").exists():
            return import_rlds_reader()
        if (path / diffusion_policy.EPISODE_ENDS).exists():
            return diffusion_policy.read
        if any((each / minari.METADATA_FILE).exists() for each in (path, path / "data")):
            return minari.read
    else:
        with path.open("rb") as stream:
            start = stream.read(_SAFETENSORS_MARK_OFFSET + len(_SAFETENSORS_MARK))
        if start.startswith(_HDF5_START):
            return hdf5.read
        if start[_SAFETENSORS_MARK_OFFSET:] == _SAFETENSORS_MARK:
            return None
        if start.startswith(_ZIP_START):
            with reporting_damage(path), zipfile.ZipFile(path) as archive:
                is_npz = all(name.endswith(".npy") for name in archive.namelist())
            return ogbench.read if is_npz else diffusion_policy.read
    raise FormatError(
        f"{path} is in no known format. Those are HDF5 (D4RL, d3rlpy, robomimic), zarr (Diffusion "
        "Policy), npz (OGBench), the folders of LeRobot, RLDS and Minari, and alfbuf's own"
    )


def _convert_to_ours(
    reader: FormatReader | None, source: Path, draft: Path, options: dict[str, Any]
) -> _Report:
    """Writes a buffer's folder or file at `draft`. A file is saved from a folder beside it."""
    is_file = draft.suffix == _FILE_SUFFIX
    buffer_folder = draft.with_name("buffer") if is_file else draft
    if reader is None:
        buffer = _copy_buffer(source, buffer_folder, options)
        source_format = _OUR_FORMAT
        left_out = _excluded_fields(options)
    else:
        buffer, source_format, left_out = _import(reader, source, buffer_folder, **options)
    if is_file:
        buffer.save(draft)
    fields = {path: _describe(spec) for path, spec in nest.flatten_with_path(buffer.data_spec)}
    return _Report(source_format, _summarize(buffer), fields, left_out)


def _convert_to_lerobot(
    reader: FormatReader | None, source: Path, draft: Path, options: dict[str, Any]
) -> _Report:
    """Writes a LeRobot dataset at `draft`. Another project's goes by way of a buffer beside it."""
    export_options = {name: options.pop(name) for name in options.keys() & _LEROBOT_OPTIONS}
    if reader is None:
        _refuse_other_options(options, ("exclude", "episodes", *_CODEC_OPTIONS))
        buffer = load_rows(source)
        source_format = _OUR_FORMAT
        left_out = _excluded_fields(options)
        export_options |= options
        if "episodes" in options:
            export_options["episodes"] = buffer.list_episodes().select(options["episodes"])
    else:
        buffer_folder = draft.with_name(f"{draft.name}.rows")
        buffer, source_format, left_out = _import(reader, source, buffer_folder, **options)
    to_lerobot(buffer, draft, **export_options)
    if buffer.episodes and buffer.episodes.has_final_rows:
        left_out["final rows"] = "LeRobot has no frame without an action"

    info = json.loads((draft / INFO_FILE).read_bytes())
    summary = f"took {info['total_frames']:,} steps in {info['total_episodes']:,} episodes"
    features = {
        name: f"{listing['dtype']} {tuple(listing['shape'])}"
        for name, listing in info["features"].items()
    }
    return _Report(source_format, summary, features, left_out)


def _import(
    reader: FormatReader,
    source: Path,
    buffer_folder: Path,
    compress: str | None = None,
    **options: Any,
) -> _Imported:
    """Reads another project's dataset into a new folder. By default, pictures keep their bytes."""
    settings = {name: options.pop(name, None) for name in _SIZE_OPTIONS}
    settings |= pop_h264_settings(options)
    if compress in (None, COPY) and "keeps_bytes" in options_of(reader):
        compress = COPY
        options["keeps_bytes"] = True
    if compress == _NO_COMPRESSION:
        compress = None
    with open_source(reader, source, **options) as dataset:
        buffer = write_buffer(
            dataset, compress=compress, progress=True, path=buffer_folder, **settings
        )
    return _Imported(buffer, dataset.format_name, dataset.left_out)


def _copy_buffer(source: Path, buffer_folder: Path, options: Mapping[str, Any]) -> RingBuffer:
    """Copies a saved buffer, with its parts, to a new folder. The source is only read."""
    _refuse_other_options(options, (*_CODEC_OPTIONS, "exclude", *_SIZE_OPTIONS))
    description = description_of(source)
    stored = load(source, read_only=True)
    sizes = {name: options[name] for name in _SIZE_OPTIONS if name in options}
    arguments = sizes | {"data_spec": _spec_of_copy(stored.data_spec, options)}
    if "max_length" in arguments and description["class"] == "DataBuffer":
        arguments["capacity"] = arguments.pop("max_length")
    if description.get("limiter"):  # which a read-only buffer lacks
        arguments["limiter"] = rebuild(description["limiter"])

    file = source
    if source.is_dir():  # `load` fills a new folder only from a file
        file = buffer_folder.with_name(f"{buffer_folder.name}.rows")
        stored.save(file)
    try:
        copy: RingBuffer = load(file, path=buffer_folder, **arguments)
    except FieldError as error:
        raise FieldError(
            f"the saved buffer's episodes or transforms need an excluded field: without it, {error}"
        ) from None
    if _count_steps(copy) < _count_steps(stored):
        raise InvalidValueError(
            f"{sizes} can hold only {_count_steps(copy):,} of the {_count_steps(stored):,} steps: "
            "leave that out, or pass more"
        )
    return copy


def _spec_of_copy(spec: Nest, options: Mapping[str, Any]) -> Nest:
    """Returns a saved buffer's spec without the excluded fields, and with the chosen codec.

    An image that the chosen codec cannot take keeps the codec that it had.
    """
    for path in options.get("exclude", ()):
        spec = without_field(spec, path)
    old_codecs = {path: getattr(leaf, "codec", "") for path, leaf in nest.flatten_with_path(spec)}
    compress = options.get("compress", COPY)
    if compress != COPY:
        spec = nest.map_structure(_uncompressed_if_image, spec)
    if compress == _NO_COMPRESSION:
        return spec
    return with_compressed_images(spec, compress, old_codecs, pop_h264_settings(dict(options)))


def _uncompressed_if_image(spec: TensorSpec) -> TensorSpec:
    return uncompressed(spec) if spec.ndim >= 2 else spec


def _refuse_other_options(options: Mapping[str, object], known: Collection[str]) -> None:
    unknown = options.keys() - known
    if unknown:
        raise InvalidValueError(
            f"{min(unknown)}= is not for this conversion, which takes {list(known)}"
        )


def _excluded_fields(options: Mapping[str, Any]) -> dict[str, str]:
    return dict.fromkeys(options.get("exclude", ()), "excluded")


def _count_steps(buffer: RingBuffer) -> int:
    """Returns the number of rows that are steps, and so not final rows."""
    if isinstance(buffer, ReplayBuffer) and buffer.episodes:
        return int(buffer.list_episodes().lengths.sum())
    return len(buffer)


def _summarize(buffer: RingBuffer) -> str:
    summary = f"took {_count_steps(buffer):,} steps"
    if isinstance(buffer, ReplayBuffer) and buffer.episodes:
        terminated = buffer.list_episodes().terminated
        summary += (
            f" in {len(terminated):,} episodes, of which {int(terminated.sum()):,} terminated, "
            f"in the layout {buffer.episodes.layout!r}"
        )
    return summary


def _describe(spec: TensorSpec) -> str:
    text = "text" if isinstance(spec, TextSpec) else f"{dtype_name(spec.dtype)} {spec.shape}"
    if isinstance(spec, CompressedSpec):
        text += f", as {spec.codec}"
    return text


def _format_report(report: _Report, target: Path) -> str:
    """Returns the text to print. A dataset's names are quoted, so they cannot steer a terminal."""
    written = [file for file in [target, *target.rglob("*")] if file.is_file()]
    size = sum(file.stat().st_size for file in written)
    lines = [f"{report.source_format} to {target}: {size:,} bytes", report.summary]
    width = max(len(repr(name)) for name in report.fields)
    lines += [f"  {name!r:<{width}}  {text}" for name, text in report.fields.items()]
    lines.append("left out" if report.left_out else "left out nothing")
    lines += [f"  {name!r}: {reason}" for name, reason in report.left_out.items()]
    return "\n".join(lines)
