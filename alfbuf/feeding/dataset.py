"""A buffer, or a pass over one, as a dataset of whole batches."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from alfbuf.buffers.passes import Pass, has_been_read
from alfbuf.errors import InvalidValueError, NoSpaceError, StateError, UnsupportedError
from alfbuf.feeding.sources import RandomSource, Source, buffers_of, checked_batch_size
from alfbuf.nest.structure import Nest
from alfbuf.store.generator import LOADER_WORKER
from alfbuf.store.inputs import as_count


class BatchDataset(IterableDataset[Nest]):
    """Yields ``source.get_batch(batch_size, **options)``, for ``DataLoader(batch_size=None)``.

    No worker repeats another's draws, or those of an earlier epoch. If the source is a `Pass`, it
    yields the batches that are left of that, in their order, with any number of workers.

    Buffers on the host move to shared memory, so that workers see later writes. If a buffer cannot
    be moved, the workers raise a `StateError`. The rows of a `read_only` buffer stay where they
    are, and only its priorities and the like move.

    Args:
        source: a `ReplayBuffer`, a `Reader`, a `DataBuffer`, a `mix` or a `Pass`.
        batch_size: the samples in each batch. Leave it out for a pass, which has its own.
        num_batches: the batches in one epoch, over all workers together. By default there is no
            end. Leave it out for a pass.
        static: says that the buffers will not change any more. They are then left as they are,
            and a worker draws from a copy of any that is not shared.
        **options: the other arguments of `get_batch`. A pass takes none.

    Raises:
        InvalidValueError: if `source` is none of those, or a pass gets an argument that it does
            not take.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int | None = None,
        *,
        num_batches: int | None = None,
        static: bool = False,
        **options: Any,
    ) -> None:
        buffers = buffers_of(source)
        option_names = list(options)
        if num_batches is not None:
            option_names.append("num_batches")
        self._batch_size = checked_batch_size(source, batch_size, option_names)
        self._source = source
        self._options = options
        self._is_static = static
        self._count = None if num_batches is None else as_count("num_batches", num_batches, 0)
        # A DataLoader does not tell its dataset when it forks workers, so this is the last moment
        # to share the buffers. A failure matters only if there will be workers.
        for buffer in buffers:
            if not static and not buffer.is_shared and buffer.device.type == "cpu":
                with contextlib.suppress(NoSpaceError, UnsupportedError):
                    buffer.share_memory()
        # A shared bool that workers set, to tell the pass that they have read it uncounted.
        self._worker_flag = source.flag_for_workers() if isinstance(source, Pass) else None

    def loader(self, **options: Any) -> DataLoader[Nest]:
        """Returns ``DataLoader(self, batch_size=None, **options)``, which counts its batches.

        Use it for a pass whose state you save. Workers make batches ahead of their use, and a
        plain DataLoader does not tell its dataset which of them it has handed over.

        Raises:
            InvalidValueError: if the workers of a pass are to be persistent, or out of order.
        """
        if not (isinstance(self._source, Pass) and options.get("num_workers")):
            return DataLoader(self, batch_size=None, **options)
        if options.get("persistent_workers") or not options.get("in_order", True):
            raise InvalidValueError(
                "the batches of a pass come once and in order, so its loader takes neither "
                "persistent_workers=True nor in_order=False"
            )
        counted = copy.copy(self)
        counted._worker_flag = None  # noqa: SLF001
        return _CountingLoader(counted, self._source, options)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of its pass, after the batches that were handed over.

        Any other source has no state, so the dict is then empty.

        Raises:
            StateError: if the workers of a DataLoader that `loader` did not make have read it.
        """
        return self._source.state_dict() if isinstance(self._source, Pass) else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes its pass go on from a saved state. Call it before you iterate.

        Args:
            state: what `state_dict` returned. `Pass.load_state_dict` says which states fit.

        Raises:
            InvalidValueError: if the source is no pass, and `state` is not empty.
        """
        if isinstance(self._source, Pass):
            self._source.load_state_dict(state)
        elif state:
            raise InvalidValueError("only a BatchDataset of a Pass has a state to load")

    def __len__(self) -> int:
        if isinstance(self._source, Pass):
            return len(self._source)
        if self._count is None:
            raise TypeError("a BatchDataset has no length without num_batches")
        return self._count

    def __iter__(self) -> Iterator[Nest]:
        source = self._source
        worker = get_worker_info()
        if worker is None:
            if isinstance(source, Pass):
                return iter(source)
            return self._draw_batches(source, worker_id=0, workers=1)
        self._reseed_private_buffers(worker.seed)
        if not isinstance(source, Pass):
            return self._draw_batches(source, worker.id, worker.num_workers)
        if self._worker_flag is not None and worker.id == 0:
            if self._worker_flag.item():  # the workers would give the same batches again
                raise has_been_read()
            self._worker_flag.fill_(True)
        return _batches_of_worker(source, worker.id, worker.num_workers)

    def _reseed_private_buffers(self, seed: int) -> None:
        """Gives a worker's copy of each buffer that is not shared its own random numbers."""
        for buffer in buffers_of(self._source):
            if buffer.is_shared:
                continue
            if not self._is_static:
                raise StateError(
                    f"{buffer.name!r} could not be moved to shared memory, so this worker has "
                    "a copy that later writes would not reach. Pass num_workers=0 to the "
                    "DataLoader, or static=True to BatchDataset if there will be none"
                )
            buffer.internals.store.reseed(LOADER_WORKER, seed)

    def _draw_batches(self, source: RandomSource, worker_id: int, workers: int) -> Iterator[Nest]:
        """Yields one worker's share of an epoch's batches."""
        for _ in itertools.islice(itertools.count(), worker_id, self._count, workers):
            yield source.get_batch(self._batch_size, **self._options)


def _batches_of_worker(one_pass: Pass[Nest], worker_id: int, workers: int) -> Iterator[Nest]:
    """Yields every `workers`-th batch of a pass, from batch number `worker_id` on.

    A DataLoader asks its workers in turn, which puts the batches back in their order.
    """
    progress = one_pass.progress
    for index in itertools.count():
        if index % workers == worker_id:
            found = one_pass.batch_after(progress, may_refill=False)
            if found is None:
                return
            batch, _ = found
            yield batch
        after = one_pass.step_after(progress)
        if after is None:
            return
        progress = after


class _CountingLoader(DataLoader[Nest]):
    """Advances the pass of this process as it hands each of the workers' batches over."""

    def __init__(
        self, dataset: BatchDataset, one_pass: Pass[Nest], options: dict[str, Any]
    ) -> None:
        super().__init__(dataset, batch_size=None, **options)
        self._pass = one_pass

    def __iter__(self) -> Iterator[Nest]:  # type: ignore[override]  # torch names a private class
        iter(self._pass)  # raises if the pass has ended
        return self._counted_batches()

    def _counted_batches(self) -> Iterator[Nest]:
        before = self._pass.progress
        for batch in super().__iter__():
            after = self._pass.step_after(before)
            assert after
            self._pass.advance(before, after)
            before = after
            yield batch
        self._pass.has_ended = True
