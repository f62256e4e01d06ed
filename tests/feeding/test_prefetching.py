import multiprocessing
import subprocess
import sys
import threading
import time

import pytest
import torch

from alfbuf import DataBuffer, errors
from alfbuf.data import mix, prefetch
from alfbuf.replay import SamplesPerInsert
from tests.feeding.steps import SPEC, counting


@pytest.fixture(autouse=True)
def leaves_no_thread():
    yield
    assert not drawers()


def drawers():
    return [thread for thread in threading.enumerate() if thread.name == "alfbuf-prefetch"]


def limited(steps=0):
    return counting(steps, limiter=SamplesPerInsert(1, 1, 4), allow_multiprocess=True)


def data_buffer():
    buffer = DataBuffer(SPEC, 50, seed=0)
    buffer.add_batch({"x": torch.arange(50)})
    return buffer


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: counting(50, seed=0), {"batch_length": 3}),
        (lambda: mix([counting(50, seed=0), counting(50, base=100, seed=1)]), {}),
        (data_buffer, {}),
    ],
)
def test_it_gives_the_batches_of_get_batch_in_order(make, options):
    def values(result):
        return (result[0] if isinstance(result, tuple) else result)["x"].tolist()

    twin = make()
    with prefetch(make(), 8, **options) as batches:
        for _ in range(20):
            assert values(next(batches)) == values(twin.get_batch(8, **options))
    assert list(batches) == []


def test_it_keeps_depth_batches_ready_and_then_passes_the_error_on():
    buffer = counting(4)
    with prefetch(buffer, 2, depth=3) as batches:
        while batches._producer.ready.qsize() < 3:
            time.sleep(0.005)
        time.sleep(0.05)
        buffer.clear()
        assert [len(next(batches)[0]["x"]) for _ in range(3)] == [2, 2, 2]
        with pytest.raises(errors.NotEnoughDataError, match="no valid anchor"):
            next(batches)
        assert not drawers()
        assert list(batches) == []


def test_a_bad_option_is_passed_on():
    with pytest.raises(errors.InvalidValueError, match="boundary"):
        next(prefetch(counting(4), 2, boundary="over"))


def test_it_waits_for_the_limiter_through_many_slices():
    buffer = limited()
    with prefetch(buffer, 1) as batches:
        time.sleep(0.25)
        buffer.add({"x": 42})
        assert next(batches)[0]["x"].item() == 42


def test_a_wait_for_one_buffer_of_a_mix_does_not_use_up_the_others_draws():
    first = limited(1)
    with prefetch(mix([first, limited()]), 2):
        while not first.state_dict()["state|drawn"]:
            time.sleep(0.005)
        time.sleep(0.25)
    assert first.state_dict()["state|drawn"] == 1


def test_a_timeout_is_kept():
    began = time.monotonic()
    with pytest.raises(TimeoutError, match=r"0\.25 s"):
        next(prefetch(counting(0, allow_multiprocess=True), 1, timeout=0.25))
    assert time.monotonic() - began >= 0.24


def test_close_ends_a_waiting_draw_and_wakes_every_reader():
    batches = prefetch(limited(), 1)
    results = []
    readers = [threading.Thread(target=lambda: results.append(list(batches))) for _ in range(2)]
    for reader in readers:
        reader.start()
    time.sleep(0.05)
    batches.close()
    batches.close()
    for reader in readers:
        reader.join()
    assert results == [[], []]


def test_dropping_it_ends_the_thread():
    batches = prefetch(counting(4), 1)
    assert drawers()
    del batches
    assert not drawers()


def test_it_does_not_hang_inside_frozen():
    buffer = counting(4)
    with buffer.frozen(), prefetch(buffer, 1) as batches:
        [thread] = drawers()
        with pytest.raises(errors.BlockingError, match="frozen"):
            next(batches)
    thread.join()


def test_a_script_exits_without_close():
    script = """
from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.data import prefetch
buffer = ReplayBuffer(TensorSpec(()), 1, allow_multiprocess=True)
batches = prefetch(buffer, 1, timeout=1000)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it forks")
def test_a_forked_child_gets_an_error_and_not_its_parents_batches():
    def take():
        with pytest.raises(errors.StateError, match="another process"):
            next(batches)

    with prefetch(counting(8), 4) as batches:
        next(batches)
        child = multiprocessing.get_context("fork").Process(target=take, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        assert len(next(batches)[0]["x"]) == 4
