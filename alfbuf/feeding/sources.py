"""What `prefetch` and `BatchDataset` take their batches from."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.buffers.passes import Pass
from alfbuf.errors import InvalidValueError
from alfbuf.feeding.mixing import Mixture
from alfbuf.replay.reader import Reader
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_count

Source: TypeAlias = ReplayBuffer | Reader | DataBuffer | Mixture | Pass[Any]


def parts_of(source: object) -> tuple[ReplayBuffer | Reader | DataBuffer, ...]:
    """The buffers and readers that make the batches."""
    if isinstance(source, Pass):
        return parts_of(source.source)
    if isinstance(source, Mixture):
        return source.buffers
    if isinstance(source, ReplayBuffer | Reader | DataBuffer):
        return (source,)
    raise InvalidValueError(
        "expected a ReplayBuffer, a Reader, a DataBuffer, a mix or a Pass, "
        f"got a {type(source).__name__}"
    )


def buffers_of(source: Source) -> list[ReplayBuffer | DataBuffer]:
    """The buffers that hold the rows."""
    return [part.buffer if isinstance(part, Reader) else part for part in parts_of(source)]


def checked_batch_size(source: Source, batch_size: Any, options: Mapping[str, Any]) -> int:
    """It is 0 for a pass, which takes neither a size nor options."""
    if not isinstance(source, Pass):
        return as_count("batch_size", batch_size)
    if given := ["batch_size"] * (batch_size is not None) + [*options]:
        raise InvalidValueError(f"a pass has its arguments from batches(), so it takes no {given}")
    return 0
