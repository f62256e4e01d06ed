"""A `Source`, which is what a format's reader hands to the writer, and how one is opened."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from alfbuf import nest
from alfbuf.datasets.importers.error_context import reporting_damage
from alfbuf.datasets.importers.metadata import dataset_name
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes

PIECE_BYTES = 2**24  # about how much of a dataset is in memory at once
_LEAST_ROW_BYTES = 64  # a smaller row counts as this large


class Piece(NamedTuple):
    """Some consecutive rows of a dataset, in memory.

    Attributes:
        rows: a nest with leaves ``[rows, ...]``.
        origin: where they came from, such as a file, for an error to name.
        ends_episode: whether an episode ends with them, even if no flag says so.
    """

    rows: Nest
    origin: str
    ends_episode: bool = False

    @property
    def length(self) -> int:
        return len(nest.flatten(self.rows)[0])


@dataclasses.dataclass
class Source:
    """An open dataset, whose rows can be read a piece at a time.

    Attributes:
        format_name: such as ``"D4RL"``.
        episodes: the layout that the rows are in.
        row_count: the rows of all pieces together. None if only reading them all would tell.
        pieces: yields the rows in order. Each call starts again at the first.
        left_out: for each part of the dataset that is not imported, the reason. Reading the pieces
            may add to it.
        spec: the spec of a row. If it is None, the first piece decides.
        metadata: what the dataset says of itself as a whole, for the buffer's metadata.
        fallback_codecs: by path, the codec for an image that the caller's ``compress=`` does not
            apply to. With ``compress=None`` they are not used.
    """

    format_name: str
    episodes: Episodes | None
    row_count: int | None
    pieces: Callable[[], Iterator[Piece]]
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    spec: Nest = None
    metadata: dict[str, Nest] = dataclasses.field(default_factory=dict)
    fallback_codecs: dict[str, str] = dataclasses.field(default_factory=dict)

    def with_metadata(self, **items: object) -> "Source":
        """Returns a copy whose metadata has `items` too."""
        return dataclasses.replace(self, metadata=self.metadata | items)


# A format's function `read`. It takes the dataset's path and an ExitStack, which gets what has to
# be closed. Its keyword-only arguments are the options that the format has.
FormatReader: TypeAlias = Callable[..., Source]


@contextlib.contextmanager
def open_source(reader: FormatReader, path: Path, **options: object) -> Iterator[Source]:
    """Opens the dataset at `path`, and closes its files at the end of the block.

    Whatever goes wrong in reading it, now or when the pieces are read, is a `FormatError`.
    """
    path.stat()  # a path that does not exist is a FileNotFoundError, and no damage
    with contextlib.ExitStack() as stack:
        with reporting_damage(path):
            source = call_reader(reader, path, stack, **options)

        def pieces() -> Iterator[Piece]:
            with reporting_damage(path):
                yield from source.pieces()

        metadata = {"format": source.format_name, "dataset": dataset_name(path)} | source.metadata
        yield dataclasses.replace(source, pieces=pieces, metadata=metadata)


def options_of(reader: FormatReader) -> list[str]:
    """Returns the names of the options that a format has."""
    parameters = inspect.signature(reader).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


def call_reader(reader: FormatReader, *arguments: object, **options: object) -> Source:
    """Calls `reader` with those of the options that are not None.

    Raises:
        InvalidValueError: if its format does not have one of them. A reader with ``**options``
            gets them all, and has to check them itself.
    """
    given = {name: value for name, value in options.items() if value is not None}
    parameters = inspect.signature(reader).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    unknown = given.keys() - parameters.keys()
    if unknown and not takes_all:
        raise InvalidValueError(
            f"{min(unknown)}= is not for this format, which takes {options_of(reader)}"
        )
    return reader(*arguments, **given)


def rows_per_piece(row_bytes: int) -> int:
    return max(PIECE_BYTES // max(row_bytes, _LEAST_ROW_BYTES), 1)


def read_pieces(columns: Nest, origin: str, start: int, stop: int) -> Iterator[Piece]:
    """Yields the rows from `start` to `stop` of a nest of columns. An episode ends at `stop`."""
    leaves = nest.flatten(columns)
    row_bytes = sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves)
    step = rows_per_piece(row_bytes)
    for low in range(start, stop, step):
        high = min(low + step, stop)
        rows = nest.pack_sequence_as(columns, [leaf[low:high] for leaf in leaves])
        yield Piece(rows, origin, ends_episode=high == stop)
