import itertools
import resource

import pytest
import torch
from torch.utils.data import DataLoader

from alfbuf import DataBuffer, Queue, errors
from alfbuf.data import BatchDataset, mix
from tests.buffers.processes.children import in_child
from tests.feeding.steps import SPEC, counting

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def loader(dataset, **options):
    return DataLoader(dataset, batch_size=None, timeout=120 if options else 0, **options)


def test_it_yields_what_get_batch_gives():
    twin = counting(50, seed=1)
    batches = loader(BatchDataset(counting(50, seed=1), 4, batch_length=3))
    for batch, info in itertools.islice(batches, 5):
        expected, expected_info = twin.get_batch(4, 3)
        assert torch.equal(batch["x"], expected["x"])
        assert torch.equal(info.positions, expected_info.positions)


def test_length():
    buffer = DataBuffer(SPEC, 4)
    buffer.add_batch({"x": [7]})
    batches = loader(BatchDataset(buffer, 2, num_batches=3))
    assert len(batches) == 3
    assert [batch["x"].tolist() for batch in batches] == [[7, 7]] * 3
    with pytest.raises(TypeError, match="num_batches"):
        len(BatchDataset(buffer, 2))


@pytest.mark.parametrize(
    ("method", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_no_worker_and_no_pass_repeats_a_draw(method, persistent):
    source = mix([counting(99, seed=0), counting(99, base=100, seed=0, allow_multiprocess=True)])
    batches = loader(
        BatchDataset(source, 32, num_batches=5, static=True),
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=persistent,
    )
    drawn = [*batches, *batches, source.get_batch(32)]
    assert len(drawn) == 11
    for batch, info in drawn:
        assert torch.equal(batch["x"], 100 * info.env_ids + info.positions)
    assert len({tuple(half.tolist()) for batch, _ in drawn for half in batch["x"].split(16)}) == 22


@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
def test_persistent_workers_see_later_writes(shared):
    buffer = counting(1, max_length=1, allow_multiprocess=shared)
    batches = loader(
        BatchDataset(buffer, 1, num_batches=1),
        num_workers=1,
        multiprocessing_context="fork",
        persistent_workers=True,
    )
    assert [(batch["x"].item(), info.positions.item()) for batch, info in batches] == [(0, 0)]
    buffer.add({"x": 42})
    assert [(batch["x"].item(), info.positions.item()) for batch, info in batches] == [(42, 1)]


def test_workers_that_run_on_see_later_writes():
    buffer = counting(1, max_length=1)
    batches = iter(loader(BatchDataset(buffer, 1), num_workers=1, multiprocessing_context="fork"))
    assert next(batches)[0]["x"].item() == 0
    buffer.add({"x": 42})
    drawn = [next(batches)[0]["x"].item() for _ in range(3)]
    assert drawn[-1] == 42  # the loader had asked for two batches ahead


def test_a_buffer_that_cannot_be_shared_serves_no_worker_unless_it_is_static():
    def run():
        buffer = counting(1, max_length=2**16)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))  # shared memory is a file
        forking = {"num_workers": 1, "multiprocessing_context": "fork"}
        dataset = BatchDataset(buffer, 1, num_batches=1)
        assert len([*loader(dataset)]) == 1
        with pytest.raises(errors.StateError, match="static=True"):
            [*loader(dataset, **forking)]
        assert len([*loader(BatchDataset(buffer, 1, num_batches=1, static=True), **forking)]) == 1

    in_child(run)


def test_a_static_buffer_is_left_as_it_is():
    buffer = counting(1)
    BatchDataset(buffer, 1, static=True)
    assert not buffer.is_shared


def test_a_queue_is_refused():
    with pytest.raises(errors.InvalidValueError, match="got a Queue"):
        BatchDataset(Queue(SPEC, 2), 1)
