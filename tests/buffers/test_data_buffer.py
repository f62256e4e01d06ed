import pytest
import torch

from alfbuf import DataBuffer, TensorSpec
from tests.replay.helpers import assert_frequencies

pytestmark = pytest.mark.usefixtures("engine_name")


def holding(count, capacity, seed=0):
    buffer = DataBuffer(TensorSpec((), torch.int64), capacity, seed=seed)
    buffer.add_batch(torch.arange(count))
    return buffer


def test_an_oversized_write_keeps_its_last_items():
    buffer = holding(8, 5)
    assert buffer.get_all().tolist() == [3, 4, 5, 6, 7]
    assert buffer.get_batch_by_indices([[0], [4]]).tolist() == [[3], [7]]


@pytest.mark.parametrize(("count", "stored"), [(7, range(7)), (23, range(13, 23))])
def test_draws_are_uniform(count, stored):
    assert_frequencies(holding(count, 10).get_batch(20_000).tolist(), dict.fromkeys(stored, 1))


def test_each_pass_has_a_new_order():
    buffer = holding(4, 3)
    orders = [tuple(next(buffer.batches(3)).tolist()) for _ in range(600)]
    wanted = [(1, 2, 3), (1, 3, 2), (2, 1, 3), (2, 3, 1), (3, 1, 2), (3, 2, 1)]
    assert_frequencies(orders, dict.fromkeys(wanted, 1))


def test_a_pass_leaves_out_what_was_overwritten_meanwhile():
    buffer = holding(6, 6)
    batches = buffer.batches(2, shuffle=False)
    assert next(batches).tolist() == [0, 1]
    buffer.add_batch([6, 7, 8, 9, 10])
    assert [batch.tolist() for batch in batches] == [[5]]


def test_the_seed_or_else_torchs_fixes_the_draws():
    def draws(seed, torch_seed):
        with torch.random.fork_rng([]):
            torch.manual_seed(torch_seed)
            return holding(100, 100, seed).get_batch(20).tolist()

    assert draws(1, 0) == draws(1, 5) != draws(2, 0)
    assert draws(None, 0) == draws(None, 0) != draws(None, 5)
