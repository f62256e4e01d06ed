"""The writer that every importer shares: it holds one piece of a source in memory at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alfbuf import nest
from alfbuf.buffers.compaction import give_back_spare_room
from alfbuf.datasets.importers.error_context import prefixing_errors
from alfbuf.datasets.importers.field_specs import (
    COPY,
    pop_h264_settings,
    spec_of_source,
    with_compressed_images,
)
from alfbuf.datasets.importers.metadata import items_that_fit
from alfbuf.datasets.importers.source import Piece, Source
from alfbuf.errors import InvalidValueError
from alfbuf.formats import folder
from alfbuf.nest.structure import Nest
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_device, as_length
from alfbuf.store.tensors import is_host


def write_buffer(
    source: Source, *, progress: bool, compress: str | None = None, **settings: Any
) -> ReplayBuffer:
    """Returns a new buffer with one env that holds all of `source`.

    With a `path` in `settings`, a new folder gets its buffer only once that is whole, even if the
    process is killed.

    Args:
        source: the open dataset.
        progress: show a progress bar.
        compress: the codec for the images, ``"copy"``, or None to store their pixels.
        **settings: for `ReplayBuffer`, and h264's `crf` and `block`.
    """
    if not settings.get("path"):
        return _make_and_fill(source, progress, compress, settings)
    path = Path(settings["path"]).expanduser()
    if (path / folder.MANIFEST).exists():
        return _make_and_fill(source, progress, compress, settings | {"path": path})
    with folder.filling(path) as draft:
        return _make_and_fill(source, progress, compress, settings | {"path": draft})


def _make_and_fill(
    source: Source, progress: bool, compress: str | None, settings: dict[str, Any]
) -> ReplayBuffer:
    settled = settings.keys() & {"episodes", "num_environments"}
    if settled:
        raise InvalidValueError(f"{min(settled)}= cannot be chosen: the dataset settles it")
    spec = _choose_spec(source, compress, settings)
    settings["max_length"] = _choose_max_length(source, settings)
    buffer = ReplayBuffer(spec, 1, episodes=source.episodes, **settings)
    if len(buffer):
        raise InvalidValueError(f"{settings['path']} holds steps already: open it with alfbuf.load")
    try:
        _add_all_pieces(buffer, source, progress, settings.get("max_bytes"))
        with buffer.internals.store.lock_when_no_write_is_open():
            give_back_spare_room(buffer.internals.store)
        buffer.metadata.update(items_that_fit(source.metadata, buffer.metadata, source.left_out))
    except BaseException:
        buffer.clear()  # or a folder with a part of the dataset would pass for the whole
        raise
    buffer.flush()
    return buffer


def _choose_spec(source: Source, compress: str | None, settings: dict[str, Any]) -> Nest:
    """Returns the buffer's spec, and removes the settings that go into it from `settings`."""
    if "data_spec" in settings:
        spec = settings.pop("data_spec")
        if compress == COPY:
            compress = None  # the caller's spec says how each field is stored
    else:
        spec = spec_of_source(source)
    h264_settings = pop_h264_settings(settings)
    if compress is None and not h264_settings:
        return spec
    return with_compressed_images(spec, compress or COPY, source.fallback_codecs, h264_settings)


def _choose_max_length(source: Source, settings: Mapping[str, Any]) -> int | None:
    """Returns the buffer's `max_length`, which is None for a buffer that grows.

    By default a buffer on the host grows, and one on another device just fits the dataset.
    """
    can_grow = is_host(as_device("device", settings.get("device", "cpu")))
    should_grow = settings["max_length"] is None if "max_length" in settings else can_grow
    if should_grow:
        return None
    rows = source.row_count
    if rows is None:
        rows = sum(piece.length for piece in source.pieces())
    length = as_length("max_length", settings.get("max_length", max(rows, 1)))
    if length < rows:
        raise InvalidValueError(
            f"max_length={length:,} cannot hold the dataset's {rows:,} rows: "
            "leave it out, or pass at least that many"
        )
    return length


def _add_all_pieces(
    buffer: ReplayBuffer, source: Source, progress: bool, max_bytes: int | None
) -> None:
    """Adds the source's rows. Raises if the buffer evicts any, for want of room for bytes."""
    from tqdm import tqdm

    added = 0
    total = source.row_count
    with tqdm(desc=source.format_name, total=total, unit="row", disable=not progress) as bar:
        for piece in source.pieces():
            _add_piece(buffer, piece)
            added += piece.length
            # Rows beyond those that the source counted are damage, which its reader reports.
            is_within_count = not total or added <= total
            if len(buffer) < added and is_within_count:
                raise InvalidValueError(
                    f"max_bytes={max_bytes:,} cannot hold the dataset's text, ragged "
                    "and compressed fields: leave it out, and they get the room that they need"
                )
            bar.update(piece.length)


def _add_piece(buffer: ReplayBuffer, piece: Piece) -> None:
    with prefixing_errors(piece.origin):
        buffer.extend(nest.map_structure(lambda leaf: leaf[None], piece.rows))
    if piece.ends_episode:
        buffer.end_episodes(cut=False)
