"""The writer that every importer shares: it holds one piece of a source in memory at a time."""

from pathlib import Path
from typing import Any

from alfbuf import nest
from alfbuf.buffers.compaction import give_back_spare_room
from alfbuf.datasets.importers import facts, fields
from alfbuf.datasets.importers.source import Piece, Source, naming
from alfbuf.errors import InvalidValueError
from alfbuf.formats import folder
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_device, as_length
from alfbuf.store.tensors import is_host


def write(source: Source, **settings: Any) -> ReplayBuffer:
    """As `_fill`, but a new folder gets its buffer only once that is whole, even after a kill."""
    if not settings.get("path"):
        return _fill(source, **settings)
    path = Path(settings.pop("path")).expanduser()
    if (path / folder.MANIFEST).exists():
        return _fill(source, path=path, **settings)
    with folder.filling(path) as draft:
        return _fill(source, path=draft, **settings)


def _fill(
    source: Source,
    *,
    progress: bool,
    compress: str | None = None,
    **settings: Any,
) -> ReplayBuffer:
    """A buffer with one env that holds `source`. `settings` are for `ReplayBuffer`."""
    if fixed := sorted(settings.keys() & {"episodes", "num_environments"}):
        raise InvalidValueError(f"{fixed[0]}= cannot be chosen: the dataset settles it")
    if "data_spec" in settings and compress == fields.COPY:
        compress = None  # the spec says how each field is stored
    spec = settings.pop("data_spec") if "data_spec" in settings else fields.spec_of(source)
    for_h264 = fields.take_h264_settings(settings)
    if compress is not None or for_h264:
        spec = fields.with_compressed_images(spec, compress or fields.COPY, source.codecs, for_h264)
    settings["max_length"] = _max_length(source, settings)
    buffer = ReplayBuffer(spec, 1, episodes=source.episodes, **settings)
    if len(buffer):
        raise InvalidValueError(f"{settings['path']} holds steps already: open it with alfbuf.load")
    try:
        added = 0
        for piece in source.read(source.kind if progress else None):
            _add(buffer, piece)
            added += piece.length
            # Rows beyond those that the source counted are damage, which its reader reports.
            if len(buffer) < added <= (source.rows or added):
                raise InvalidValueError(
                    f"max_bytes={settings['max_bytes']:,} cannot hold the dataset's text, ragged "
                    "and compressed fields: leave it out, and they get the room that they need"
                )
        with buffer.internals.store.lock_when_no_write_is_open():
            give_back_spare_room(buffer.internals.store)
        buffer.metadata.update(facts.that_fit(source.facts, buffer.metadata, source.left_out))
    except BaseException:
        buffer.clear()  # or a folder with a part of the dataset would pass for the whole
        raise
    buffer.flush()
    return buffer


def _max_length(source: Source, settings: dict[str, Any]) -> int | None:
    """None, for a buffer that grows, unless the caller or the device asks for a size."""
    can_grow = is_host(as_device("device", settings.get("device", "cpu")))
    if settings.get("max_length", None if can_grow else 0) is None:
        return None
    rows = sum(piece.length for piece in source.pieces()) if source.rows is None else source.rows
    length = as_length("max_length", settings.get("max_length", max(rows, 1)))
    if length < rows:
        raise InvalidValueError(
            f"max_length={length:,} cannot hold the dataset's {rows:,} rows: "
            "leave it out, or pass at least that many"
        )
    return length


def _add(buffer: ReplayBuffer, piece: Piece) -> None:
    with naming(piece.origin):
        buffer.extend(nest.map_structure(lambda leaf: leaf[None], piece.rows))
    if piece.closes:
        buffer.end_episodes(cut=False)
