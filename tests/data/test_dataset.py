import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from alfbuf import DataBuffer, Queue, errors
from alfbuf.data import BatchDataset, mix
from tests.data.steps import SPEC, counting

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
        BatchDataset(source, 32, num_batches=5),
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=persistent,
    )
    drawn = [*batches, *batches, source.get_batch(32)]
    assert len(drawn) == 11
    for batch, info in drawn:
        assert torch.equal(batch["x"], 100 * info.env_ids + info.positions)
    assert len({tuple(half.tolist()) for batch, _ in drawn for half in batch["x"].split(16)}) == 22


def test_workers_see_later_writes_to_a_shared_buffer():
    buffer = counting(1, max_length=1, allow_multiprocess=True)
    batches = loader(
        BatchDataset(buffer, 1, num_batches=1),
        num_workers=1,
        multiprocessing_context="fork",
        persistent_workers=True,
    )
    assert [(batch["x"].item(), info.positions.item()) for batch, info in batches] == [(0, 0)]
    buffer.add({"x": 42})
    assert [(batch["x"].item(), info.positions.item()) for batch, info in batches] == [(42, 1)]


def test_a_queue_is_refused():
    with pytest.raises(errors.InvalidValueError, match="got a Queue"):
        BatchDataset(Queue(SPEC, 2), 1)
