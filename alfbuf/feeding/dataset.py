"""A buffer, or a pass over one, as a dataset of whole batches."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from alfbuf.buffers.passes import Pass, has_been_read
from alfbuf.errors import InvalidValueError, NoSpaceError, StateError, UnsupportedError
from alfbuf.feeding.sources import Source, buffers_of, checked_batch_size
from alfbuf.store.inputs import as_count
from alfbuf.store.store import LOADER_WORKER


class BatchDataset(IterableDataset[Any]):
    """Yields ``source.get_batch(batch_size, **options)``, for ``DataLoader(batch_size=None)``.

    No worker repeats another's draws, or those of an earlier epoch. Of a `Pass` it yields the
    batches that are left, in their order, with any number of workers.

    Buffers on the host move to shared memory, so that workers see later writes. If one cannot, its
    workers raise. The rows of a `read_only` buffer stay where they are, and only its priorities and
    the like move.

    Args:
        source: a `ReplayBuffer`, a `Reader`, a `DataBuffer`, a `mix` or a `Pass`.
        batch_size: of each batch. A pass has its own, and takes no options either.
        num_batches: in one epoch, over all workers together. By default there is no end.
        static: says that the buffers will not change any more. They are then left as they are,
            and a worker draws from a copy of any that is not shared.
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
        counting = {} if num_batches is None else {"num_batches": num_batches}
        self._batch_size = checked_batch_size(source, batch_size, options | counting)
        self._source = source
        self._options = options
        self._is_static = static
        self._count = None if num_batches is None else as_count("num_batches", num_batches, 0)
        # Workers are forked with no word to their dataset, so this is the last moment to share.
        for buffer in buffers:
            if not (static or buffer.is_shared) and buffer.device.type == "cpu":
                with contextlib.suppress(NoSpaceError, UnsupportedError):  # only workers need it
                    buffer.share_memory()
        self._worker_flag = source.flag_for_workers() if isinstance(source, Pass) else None

    def loader(self, **options: Any) -> DataLoader[Any]:
        """``DataLoader(self, batch_size=None, **options)``, which counts what it hands over.

        Use it for a pass whose state you save. Workers make batches ahead of their use, and a
        plain DataLoader does not tell its dataset which of them it has handed over.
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
        """That of its pass, after the batches that were handed over. Other sources have none.

        Raises:
            StateError: if workers have read the pass, and not those of `loader`.
        """
        return self._source.state_dict() if isinstance(self._source, Pass) else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `Pass.load_state_dict`. Call it before you iterate."""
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

    def __iter__(self) -> Iterator[Any]:
        source = self._source
        if not (worker := get_worker_info()):
            return iter(source) if isinstance(source, Pass) else self._draws(source, 0, 1)
        for buffer in buffers_of(source):
            if buffer.is_shared:
                continue
            if not self._is_static:
                raise StateError(
                    f"{buffer.name!r} could not be moved to shared memory, so this worker has "
                    "a copy that later writes would not reach. Pass num_workers=0 to the "
                    "DataLoader, or static=True to BatchDataset if there will be none"
                )
            buffer.internals.store.reseed(LOADER_WORKER, worker.seed)
        if not isinstance(source, Pass):
            return self._draws(source, worker.id, worker.num_workers)
        if self._worker_flag is not None and worker.id == 0:
            if self._worker_flag.item():  # the workers would give the same batches again
                raise has_been_read()
            self._worker_flag.fill_(True)
        return _every_nth(source, worker.id, worker.num_workers)

    def _draws(self, source: Any, first: int, stride: int) -> Iterator[Any]:
        for _ in itertools.islice(itertools.count(), first, self._count, stride):
            yield source.get_batch(self._batch_size, **self._options)


def _every_nth(one_pass: Pass[Any], first: int, stride: int) -> Iterator[Any]:
    """One worker's batches. A DataLoader asks its workers in turn, which restores their order."""
    progress = one_pass.progress
    for index in itertools.count():
        if index % stride == first:
            if (found := one_pass.batch_after(progress, may_refill=False)) is None:
                return
            yield found[0]
        if (after := one_pass.step_after(progress)) is None:
            return
        progress = after


class _CountingLoader(DataLoader[Any]):
    """Advances the pass of this process as it hands each of the workers' batches over."""

    def __init__(self, dataset: BatchDataset, one_pass: Pass[Any], options: dict[str, Any]) -> None:
        super().__init__(dataset, batch_size=None, **options)
        self._pass = one_pass

    def __iter__(self) -> Any:
        iter(self._pass)  # which raises if it has ended
        return self._counted()

    def _counted(self) -> Iterator[Any]:
        before = self._pass.progress
        for batch in super().__iter__():
            after = self._pass.step_after(before)
            assert after
            self._pass.advance(before, after)
            before = after
            yield batch
        self._pass.has_ended = True
