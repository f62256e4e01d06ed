"""The sources that `prefetch` and `BatchDataset` take their batches from."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.buffers.passes import Pass
from alfbuf.errors import InvalidValueError
from alfbuf.feeding.mixing import Mixture
from alfbuf.replay.reader import Reader
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_count

BufferOrReader: TypeAlias = ReplayBuffer | Reader | DataBuffer
RandomSource: TypeAlias = BufferOrReader | Mixture  # each of these has `get_batch`
Source: TypeAlias = RandomSource | Pass[Any]


def buffers_and_readers_of(source: object) -> tuple[BufferOrReader, ...]:
    """Returns the buffers and readers that make the batches of `source`.

    Raises:
        InvalidValueError: if it is no `Source`.
    """
    if isinstance(source, Pass):
        return buffers_and_readers_of(source.source)
    if isinstance(source, Mixture):
        return source.buffers
    if isinstance(source, BufferOrReader):
        return (source,)
    raise InvalidValueError(
        "expected a ReplayBuffer, a Reader, a DataBuffer, a mix or a Pass, "
        f"got a {type(source).__name__}"
    )


def buffers_of(source: Source) -> list[ReplayBuffer | DataBuffer]:
    """Returns the buffers that hold the rows of `source`. A reader stands for its buffer."""
    return [
        each.buffer if isinstance(each, Reader) else each for each in buffers_and_readers_of(source)
    ]


def checked_batch_size(source: Source, batch_size: int | None, option_names: Iterable[str]) -> int:
    """Returns the size of the batches to draw, or 0 for a pass, which has a size of its own.

    Raises:
        InvalidValueError: if a pass is given a size or any option.
    """
    if not isinstance(source, Pass):
        return as_count("batch_size", batch_size)
    given = list(option_names)
    if batch_size is not None:
        given.insert(0, "batch_size")
    if given:
        raise InvalidValueError(f"a pass has its arguments from batches(), so it takes no {given}")
    return 0
