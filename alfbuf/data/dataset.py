"""A buffer as a dataset of whole batches."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch.utils.data import IterableDataset, get_worker_info

from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.data.mixing import Mixture
from alfbuf.errors import InvalidValueError
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_count

Source: TypeAlias = ReplayBuffer | DataBuffer | Mixture


def buffers_of(source: Source) -> tuple[ReplayBuffer | DataBuffer, ...]:
    if isinstance(source, Mixture):
        return source.buffers
    if isinstance(source, ReplayBuffer | DataBuffer):
        return (source,)
    raise InvalidValueError(
        f"expected a ReplayBuffer, a DataBuffer or a mix, got a {type(source).__name__}"
    )


class BatchDataset(IterableDataset[Any]):
    """Yields ``source.get_batch(batch_size, **options)``, for ``DataLoader(batch_size=None)``.

    No worker repeats another's draws, or those of an earlier pass. Workers see later writes only
    if the buffer is shared.

    Args:
        source: a `ReplayBuffer`, a `DataBuffer` or a `mix`.
        batch_size: of each batch.
        num_batches: in one pass, over all workers together. By default there is no end.
    """

    def __init__(
        self, source: Source, batch_size: int, *, num_batches: int | None = None, **options: Any
    ) -> None:
        buffers_of(source)
        self._source, self._options = source, options
        self._batch_size = as_count("batch_size", batch_size)
        self._count = None if num_batches is None else as_count("num_batches", num_batches, 0)

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("a BatchDataset has no length without num_batches")
        return self._count

    def __iter__(self) -> Iterator[Any]:
        first, stride = 0, 1
        if worker := get_worker_info():
            first, stride = worker.id, worker.num_workers
            for buffer in buffers_of(self._source):
                if not buffer.is_shared:
                    buffer.core_store.reseed(worker.seed)
        for _ in itertools.islice(itertools.count(), first, self._count, stride):
            yield self._source.get_batch(self._batch_size, **self._options)
