"""A buffer as a dataset of whole batches."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch.utils.data import IterableDataset, get_worker_info

from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.data.mixing import Mixture
from alfbuf.errors import InvalidValueError, NoSpaceError, StateError, UnsupportedError
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_count
from alfbuf.store.store import LOADER_WORKER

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

    No worker repeats another's draws, or those of an earlier pass. Buffers on the host move to
    shared memory, so that workers see later writes. If one cannot, its workers raise. The rows of
    a `read_only` buffer stay where they are, and only its priorities and the like move.

    Args:
        source: a `ReplayBuffer`, a `DataBuffer` or a `mix`.
        batch_size: of each batch.
        num_batches: in one pass, over all workers together. By default there is no end.
        static: says that the buffers will not change any more. They are then left as they are,
            and a worker draws from a copy of any that is not shared.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        num_batches: int | None = None,
        static: bool = False,
        **options: Any,
    ) -> None:
        buffers = buffers_of(source)
        self._source = source
        self._options = options
        self._is_static = static
        self._batch_size = as_count("batch_size", batch_size)
        self._count = None if num_batches is None else as_count("num_batches", num_batches, 0)
        # Workers are forked with no word to their dataset, so this is the last moment to share.
        for buffer in buffers:
            if not (static or buffer.is_shared) and buffer.device.type == "cpu":
                with contextlib.suppress(NoSpaceError, UnsupportedError):  # only workers need it
                    buffer.share_memory()

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("a BatchDataset has no length without num_batches")
        return self._count

    def __iter__(self) -> Iterator[Any]:
        first, stride = 0, 1
        if worker := get_worker_info():
            first, stride = worker.id, worker.num_workers
            for buffer in buffers_of(self._source):
                if buffer.is_shared:
                    continue
                if not self._is_static:
                    raise StateError(
                        f"{buffer.name!r} could not be moved to shared memory, so this worker has "
                        "a copy that later writes would not reach. Pass num_workers=0 to the "
                        "DataLoader, or static=True to BatchDataset if there will be none"
                    )
                buffer.core_store.reseed(LOADER_WORKER, worker.seed)
        for _ in itertools.islice(itertools.count(), first, self._count, stride):
            yield self._source.get_batch(self._batch_size, **self._options)
