"""Calls that could do harm in silence."""

import copy

import pytest
import torch

import alfbuf
from alfbuf import Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.errors import InvalidValueError
from alfbuf.replay import SamplesPerInsert

NUMBER = TensorSpec(())


def test_a_limiter_added_at_a_load_counts_from_there(tmp_path):
    buffer = ReplayBuffer(NUMBER, 1, 100)
    buffer.extend(torch.ones(1, 10_000))
    buffer.save(tmp_path / "file")
    buffer = alfbuf.load(tmp_path / "file", limiter=SamplesPerInsert(4, 10, tolerance=8))
    buffer.add(1, timeout=0)
    buffer.add(1, timeout=0)
    with pytest.raises(TimeoutError):
        buffer.add(1, timeout=0)


def test_saving_keeps_a_files_permissions_and_names_a_wrong_place(tmp_path):
    ring = RingBuffer(NUMBER, 1)
    file = tmp_path / "file"
    file.touch(0o600)
    ring.save(file)
    assert file.stat().st_mode & 0o777 == 0o600
    for place in (tmp_path, tmp_path / "no" / "file"):
        with pytest.raises(InvalidValueError, match="cannot save"):
            ring.save(place)
    with pytest.raises(InvalidValueError, match="path is empty"):
        RingBuffer(NUMBER, 1, path="")


def test_a_timeout_without_blocking_overwrites_nothing():
    ring = RingBuffer(NUMBER, 1, 1, allow_multiprocess=True)
    ring.enqueue([1])
    with pytest.raises(InvalidValueError, match="blocking=True"):
        ring.enqueue([2], timeout=0.1)
    assert ring.dequeue().item() == 1


def test_a_copy_of_a_closed_queue_is_open():
    queue = Queue(NUMBER, 2)
    queue.close()
    other = copy.deepcopy(queue)
    other.put(1)
    assert other.get() == 1
