"""What a format's reader hands to the writer, and the steps that the readers share."""

import contextlib
import dataclasses
import inspect
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alfbuf import nest
from alfbuf.datasets.importers.facts import name_of
from alfbuf.errors import AlfbufError, FieldError, FormatError, InvalidValueError, ShapeError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.store.record import is_within
from alfbuf.system.memory import Array

PIECE_BYTES = 2**24

# By path: anything with a `shape` and a `dtype` that can be sliced along its first axis.
Columns = dict[str, Any]

# What the formats' libraries raise for a damaged file, or our code for metadata of the wrong form.
_DAMAGE = (
    *(OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error),
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
)


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """Stands for a column that cannot become a field, and so has to be named in ``exclude=``.

    Attributes:
        reason: completes a sentence that begins with the column's name.
    """

    reason: str


class Piece(NamedTuple):
    """Some rows, in memory.

    Attributes:
        rows: a nest with leaves ``[rows, ...]``.
        origin: names them in an error.
        closes: whether an episode ends with them, even if no flag says so.
    """

    rows: Nest
    origin: str
    closes: bool = False

    @property
    def length(self) -> int:
        return len(nest.flatten(self.rows)[0])


@dataclasses.dataclass
class Source:
    """A dataset that is open.

    Attributes:
        kind: the name of its format.
        rows: how many its pieces hold together; None if only reading them all would tell.
        pieces: reads them in order, from the start at each call.
        left_out: for each part of the dataset that they lack, why.
        spec: of a row, if it is not to be that of the first piece.
        facts: what it says of the whole dataset, for the buffer's metadata.
        codecs: by path, the codec of a picture that ``compress=`` does not take, unless it is None.
    """

    kind: str
    episodes: Episodes | None
    rows: int | None
    pieces: Callable[[], Iterator[Piece]]
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    spec: Nest = None
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    codecs: dict[str, str] = dataclasses.field(default_factory=dict)

    def with_facts(self, **facts: Any) -> "Source":
        return dataclasses.replace(self, facts=self.facts | facts)

    def read(self, label: str | None) -> Iterator[Piece]:
        """The pieces, under a progress bar if there is a label for one."""
        from tqdm import tqdm

        with tqdm(desc=label, total=self.rows, unit="row", disable=label is None) as bar:
            for piece in self.pieces():
                yield piece
                bar.update(piece.length)


# Takes the dataset's path, a stack for what it has to close, and its own keyword arguments.
Reader = Callable[..., Source]


@contextlib.contextmanager
def opened(reader: Reader, path: Path, **choices: Any) -> Iterator[Source]:
    """The source at `path`. Whatever goes wrong in reading it, now or later, is a `FormatError`."""
    path.stat()

    def pieces() -> Iterator[Piece]:
        with reading(path):
            yield from source.pieces()

    with contextlib.ExitStack() as stack:
        with reading(path):
            source = choose(reader, path, stack, **choices)
        facts = {"format": source.kind, "dataset": name_of(path)} | source.facts
        yield dataclasses.replace(source, pieces=pieces, facts=facts)


def takes(reader: Reader, choice: str) -> bool:
    return choice in inspect.signature(reader).parameters


def choose(reader: Reader, *arguments: Any, **choices: Any) -> Source:
    """Calls `reader` with the choices that are not None, or refuses one that it does not have."""
    made = {name: value for name, value in choices.items() if value is not None}
    known = inspect.signature(reader).parameters
    if "choices" not in known and (unknown := sorted(made.keys() - known.keys())):
        offered = [name for name, each in known.items() if each.kind is each.KEYWORD_ONLY]
        raise InvalidValueError(f"{unknown[0]}= is not for this format, which takes {offered}")
    return reader(*arguments, **made)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (AlfbufError, PermissionError):
        raise
    except _DAMAGE as error:
        reason = f"{type(error).__name__}: {error}"
        raise FormatError(
            f"{path} is truncated or damaged, or of another format: {reason!r:.300}"
        ) from error


@contextlib.contextmanager
def naming(origin: str) -> Iterator[None]:
    """Says in an error about some values where they came from."""
    try:
        yield
    except InvalidValueError as error:
        raise type(error)(f"{origin}: {error}") from None


def count_rows(columns: Nest, origin: str) -> int:
    """The length that all leaves share."""
    lengths = {path: tuple(leaf.shape[:1]) for path, leaf in nest.flatten_with_path(columns)}
    if not lengths:
        raise InvalidValueError(f"{origin} has no arrays")
    first, rows = next(iter(lengths.items()))
    for path, length in lengths.items():
        if not length:
            raise ShapeError(f"{origin}: {path!r} is a single value, and not one for each row")
        if length != rows:
            raise ShapeError(
                f"{origin}: the arrays are of unequal length: "
                f"{first!r} has {rows[0]:,} rows, and {path!r} has {length[0]:,}"
            )
    return int(rows[0])


def pieces_of(columns: Nest, origin: str, start: int, stop: int) -> Iterator[Piece]:
    """The rows from `start` to `stop`, after which an episode ends."""
    leaves = nest.flatten(columns)
    step = rows_in_a_piece(sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in leaves))
    for low in range(start, stop, step):
        high = min(low + step, stop)
        rows = nest.pack_sequence_as(columns, [leaf[low:high] for leaf in leaves])
        yield Piece(rows, origin, high == stop)


def rows_in_a_piece(row_bytes: int) -> int:
    return max(PIECE_BYTES // max(row_bytes, 64), 1)


def nested(columns: Mapping[Any, Any]) -> dict[Any, Any]:
    """Dotted keys as dicts inside dicts. Beside a key "a", the key "a.b" stays as it is."""
    groups: dict[str, dict[str, Any]] = {}
    result = {}
    for key, value in columns.items():
        head, _, rest = key.partition(".") if isinstance(key, str) else (key, "", "")
        if head and rest and head not in columns:
            groups.setdefault(head, {})[rest] = value
        else:
            result[key] = value
    return result | {head: nested(group) for head, group in groups.items()}


def without(columns: Columns, exclude: Sequence[str], left_out: dict[str, str]) -> Columns:
    """Drops the fields that the caller names, and their twins in the next observation."""
    dropped = set()
    for field in [exclude] if isinstance(exclude, str) else exclude:
        if not field or not any(is_within(path, field) for path in columns):
            raise FieldError(f"exclude: there is no field {field!r}; there are {sorted(columns)}")
        twin = f"next_{field}" if is_within(field, "observation") else field
        for name in (field, twin):  # a leaf's path names that leaf alone
            dropped |= {name} if name in columns else {p for p in columns if is_within(p, name)}
        left_out[field] = "excluded"
    return {path: column for path, column in columns.items() if path not in dropped}


def require_readable(columns: Columns) -> Columns:
    """`columns`, if none is `Unreadable`. Nothing that a step holds is left out unasked."""
    reasons = {path: x.reason for path, x in columns.items() if isinstance(x, Unreadable)}
    if reasons:
        faults = "; ".join(f"{path!r} {reason}" for path, reason in reasons.items())
        raise InvalidValueError(f"{faults}. Pass exclude={[*reasons]} to import the rest")
    return columns


def layout_of(paths: Iterable[str]) -> Episodes:
    """For a dataset in which every row is a step."""
    has_next = any(is_within(path, "next_observation") for path in paths)
    return Episodes("transitions" if has_next else "no_final")


def is_numeric(column: Any) -> bool:
    return bool(column.dtype.kind in "biufc")


def as_texts(values: Iterable[str | bytes]) -> Array:
    """An array of `str`. Bytes that are not UTF-8 become surrogates, and so are not lost."""
    texts = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else str(x) for x in values]
    return np.array(texts, object)


class Scalars:
    """A column ``[rows]`` or ``[rows, 1]``, read as the first. Any other is left as it is."""

    def __init__(self, column: Any) -> None:
        self._column = column
        self.dtype = column.dtype
        self.shape = column.shape[:1] if column.shape[1:] == (1,) else column.shape

    def __getitem__(self, rows: slice) -> Any:
        return self._column[rows].reshape(-1, *self.shape[1:])


def read_flags(column: Any, name: str) -> Array:
    """A column of bools, or of 0 and 1 in any dtype, as bools ``[rows]``."""
    column = Scalars(column)
    if len(column.shape) != 1:
        raise ShapeError(f"{name!r} must hold one flag for each row, got shape {column.shape}")
    flags = np.empty(column.shape, bool)
    step = rows_in_a_piece(1)
    for low in range(0, len(flags), step):
        values = np.array(column[low : low + step].tolist())
        flags[low : low + step] = values == 1
        if (odd := np.flatnonzero((values != 0) & (values != 1))).size:
            raise InvalidValueError(
                f"{name!r} must hold only 0 and 1, and row {low + odd[0]:,} is {values[odd[0]]}"
            )
    return flags


def terminations(columns: Columns, field: str | None, ends: Array) -> Array:
    """For each episode, whether `field` is set on its last row. Without a field, it is not."""
    if field is None:
        return np.zeros(len(ends), bool)
    if field not in columns:
        raise FieldError(f"terminated: there is no field {field!r}; there are {sorted(columns)}")
    return np.asarray(read_flags(columns[field], field)[ends - 1])


def ends_at(is_last: Array) -> Array:
    """The exclusive end of each episode. Rows after the last mark make an episode too."""
    return np.union1d(np.flatnonzero(is_last) + 1, np.flatnonzero(is_last.size) + is_last.size)


def checked_ends(values: Any, rows: int, name: str) -> Array:
    """`values` as exclusive ends that rise, up to `rows`."""
    ends = np.asarray(values)
    if ends.ndim != 1 or not ends.size or ends.dtype.kind not in "iuf" or (ends % 1 != 0).any():
        raise InvalidValueError(f"{name} must be a list of whole numbers, got {values!r:.80}")
    ends = ends.astype(np.int64)
    if (late := np.flatnonzero(np.diff(ends, prepend=0) <= 0)).size:
        before = ends[late[0] - 1] if late[0] else 0
        raise InvalidValueError(
            f"{name} is out of order: episode {late[0]:,} ends at row {ends[late[0]]:,}, "
            f"and begins at row {before:,}"
        )
    if ends[-1] != rows:
        raise InvalidValueError(
            f"{name} ends at row {ends[-1]:,}, and the arrays have {rows:,}. "
            "An end is the number of rows up to and with the episode"
        )
    return ends


def flags_at(rows: int, last_steps: Array, terminated: Array) -> Columns:
    """Both flags, for episodes with these last steps. One that did not terminate is truncated."""
    flags = {"terminated": np.zeros(rows, bool), "truncated": np.zeros(rows, bool)}
    flags["terminated"][last_steps], flags["truncated"][last_steps] = terminated, ~terminated
    return flags


def from_steps(
    kind: str, columns: Columns, ends: Array, terminated: Array, left_out: dict[str, str]
) -> Source:
    """The source for flat columns in which every row is a step."""
    require_readable(columns)
    rows = int(ends[-1]) if ends.size else 0
    tree = nested(columns | flags_at(rows, ends - 1, terminated))
    return Source(kind, layout_of(columns), rows, lambda: pieces_of(tree, kind, 0, rows), left_out)


def from_final_rows(
    kind: str, columns: Columns, ends: Array, terminated: Array, left_out: dict[str, str]
) -> Source:
    """The source for flat columns in which each episode's last row is its final observation."""
    require_readable(columns)
    rows = int(ends[-1]) if ends.size else 0
    has_step = np.diff(ends, prepend=0) > 1
    tree = nested(columns | flags_at(rows, ends[has_step] - 2, terminated[has_step]))
    skipped = ends[~has_step].tolist()
    if skipped:
        left_out[f"{len(skipped):,} episodes"] = "one observation, and no step"

    def pieces() -> Iterator[Piece]:
        for start, stop in zip([0, *skipped], [*skipped, rows + 1], strict=True):
            yield from pieces_of(tree, kind, start, stop - 1)

    return Source(kind, Episodes("next_step"), rows - len(skipped), pieces, left_out)


def from_episodes(
    kind: str,
    names: Sequence[str],
    read: Callable[[str], tuple[Columns, bool]],
    left_out: dict[str, str],
) -> Source:
    """The source for episodes that lie apart, in which every row is a step.

    `read` gives an episode's columns, and whether it terminated. Only one is open at a time.
    """
    lengths = {}
    paths = None
    for name in names:
        columns, _ = read(name)
        with naming(name):
            require_readable(columns)
        lengths[name], paths = count_rows(columns, name), paths or columns.keys()
        if odd := sorted(paths ^ columns.keys()):
            raise FormatError(
                f"only one of {names[0]!r} and {name!r} has the field {odd[0]!r}: "
                "exclude= can leave it out"
            )

    def pieces() -> Iterator[Piece]:
        for name, rows in lengths.items():
            if rows:
                columns, terminated = read(name)
                flags = flags_at(rows, np.array([-1]), np.array([terminated]))
                yield from pieces_of(nested(columns | flags), name, 0, rows)

    return Source(kind, layout_of(paths or ()), sum(lengths.values()), pieces, left_out)
