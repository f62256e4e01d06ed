"""The writer that every importer shares: it holds one piece of a source in memory at a time."""

from pathlib import Path
from typing import Any

from alfbuf import nest
from alfbuf.data.importers.source import Piece, Source
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError
from alfbuf.formats import folder
from alfbuf.nest.structure import Nest, describe_path
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import TensorSpec


def write(source: Source, **settings: Any) -> ReplayBuffer:
    """As `fill`, but a new folder gets its buffer only once that is whole, even after a kill."""
    path = settings.get("path")
    if not path or Path(path, folder.MANIFEST).exists():
        return fill(source, **settings)
    with folder.filling(Path(path)) as draft:
        settings["path"] = draft
        return fill(source, **settings)


def fill(source: Source, *, progress: bool, **settings: Any) -> ReplayBuffer:
    """A buffer with one env that holds `source`. `settings` are for `ReplayBuffer`."""
    from tqdm import tqdm

    if fixed := sorted(settings.keys() & {"episodes", "num_environments"}):
        raise InvalidValueError(f"{fixed[0]}= cannot be chosen: the dataset settles it")
    if "data_spec" not in settings:
        settings["data_spec"] = source.spec or _spec_of(_first_piece(source))
    settings.setdefault("max_length", max(source.rows, 1))
    buffer = ReplayBuffer(num_environments=1, episodes=source.episodes, **settings)
    if len(buffer):
        raise InvalidValueError(f"{settings['path']} holds steps already: open it with alfbuf.load")
    try:
        with tqdm(desc=source.kind, total=source.rows, unit="row", disable=not progress) as bar:
            for piece in source.pieces():
                bar.update(_add(buffer, piece))
    except BaseException:
        buffer.clear()  # or a folder with a part of the dataset would pass for the whole
        raise
    buffer.flush()
    return buffer


def _add(buffer: ReplayBuffer, piece: Piece) -> int:
    try:
        buffer.extend(nest.map_structure(lambda leaf: leaf[None], piece.rows))
    except InvalidValueError as error:
        raise type(error)(f"{piece.origin}: {error}") from None
    if piece.closes:
        buffer.end_episodes()
    return len(nest.flatten(piece.rows)[0])


def _first_piece(source: Source) -> Piece:
    for piece in source.pieces():
        return piece
    raise NotEnoughDataError(f"{source.kind}: there are no steps")


def _spec_of(piece: Piece) -> Nest:
    def spec_of(path: str, leaf: Any) -> TensorSpec:
        try:
            return TensorSpec(leaf.shape[1:], leaf.dtype)
        except DTypeError as error:
            raise DTypeError(f"{piece.origin}: {describe_path(path)}: {error}") from None

    return nest.map_structure_with_path(spec_of, piece.rows)
