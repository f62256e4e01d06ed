"""Memory that cannot be had is refused cleanly, and memory that was had is given back."""

import contextlib
import copy
import gc
import mmap
import os
import pickle
import resource
import tracemalloc
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import alfbuf
from alfbuf import DataBuffer, Queue, ReplayBuffer, TensorSpec
from alfbuf.errors import NoSpaceError
from alfbuf.replay import EpisodeReturn, NStep, Prioritized
from alfbuf.system.available import available_memory, installed_memory
from tests.faults import REAL, STEP, each, isolated, steps

pytestmark = pytest.mark.usefixtures("engine_name")

ROW = TensorSpec((2**20,), "uint8")
ROWS = 96


@contextlib.contextmanager
def little_address_space():
    """As ``ulimit -v``, with room for a third of `ROWS` more."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + ROWS // 3 * ROW.numel, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


CONSTRUCTIONS = {
    "private": lambda path: DataBuffer(ROW, ROWS),
    "shared": lambda path: DataBuffer(ROW, ROWS, allow_multiprocess=True),
    "Queue": lambda path: Queue(ROW, ROWS),
    "priorities": lambda path: ReplayBuffer(REAL, 1, 2**23, selector=Prioritized()),
    "a new folder": lambda path: DataBuffer(ROW, ROWS, path=path / "folder"),
    "an empty folder": lambda path: DataBuffer(ROW, ROWS, path=path),
}


@each("make", CONSTRUCTIONS)
def test_a_buffer_beyond_the_address_space_is_refused_and_leaves_nothing(make, tmp_path):
    def run():
        gc.collect()
        descriptors = len(os.listdir("/proc/self/fd"))
        with little_address_space(), pytest.raises(NoSpaceError, match="bytes"):
            make(tmp_path)
        gc.collect()
        assert len(os.listdir("/proc/self/fd")) == descriptors

    isolated(run)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


COPIES = {
    "share_memory": lambda items, path: items.share_memory(),
    "deepcopy": lambda items, path: copy.deepcopy(items),
    "load": lambda items, path: alfbuf.load(path / "file"),
    "load into a folder": lambda items, path: alfbuf.load(path / "file", path=path / "folder"),
}


@each("make", COPIES)
def test_a_copy_beyond_the_address_space_is_refused_and_costs_nothing(make, tmp_path):
    def run():
        items = DataBuffer(ROW, ROWS)
        items.add_batch(np.ones((1, ROW.numel), np.uint8))
        items.save(tmp_path / "file")
        with little_address_space(), pytest.raises(NoSpaceError, match="bytes"):
            make(items, tmp_path)
        assert items.get_all().sum() == ROW.numel

    isolated(run)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["file"]


def test_a_folder_that_cannot_be_mapped_is_kept(tmp_path):
    def run():
        with little_address_space(), pytest.raises(NoSpaceError, match="bytes"):
            DataBuffer(ROW, ROWS, path=tmp_path)

    isolated(lambda: DataBuffer(ROW, ROWS, path=tmp_path).add_batch(ROW.ones([1])))
    isolated(run)
    assert DataBuffer(ROW, ROWS, path=tmp_path).get_all().sum() == ROW.numel


SUMS = {"EpisodeReturn": lambda n: EpisodeReturn(0.99), "NStep": lambda n: NStep(n, 0.99)}


@each("make", SUMS)
def test_nothing_is_kept_of_long_sums_once_their_buffer_is_gone(make):
    def use(length):
        buffer = ReplayBuffer(STEP, 1, length, episodes="next_step", transforms=[make(length)])
        buffer.add_episode(steps(np.zeros(length, np.float32)))
        for _ in range(20):
            buffer.get_batch(1)

    def kept_bytes():
        use(10)  # for what is made once, whatever the length
        tracemalloc.start()
        use(10**5)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    assert isolated(kept_bytes) < 10**5


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def loaded(items):
    other = DataBuffer(ROW, items.max_length)
    other.load_state_dict(items.state_dict())
    return other


SPARSE_COPIES = {
    "deepcopy": copy.deepcopy,
    "share_memory": lambda items: items.share_memory(),
    "pickle": lambda items: pickle.loads(pickle.dumps(items)),
    "sending": lambda items: pickle.loads(ForkingPickler.dumps(items)),
    "state_dict": loaded,
}


@each("make", SPARSE_COPIES)
def test_a_copy_touches_only_the_rows_in_use(make):
    def run():
        items = DataBuffer(ROW, 128)
        items.add_batch(np.ones((1, ROW.numel), np.uint8))
        before = peak_bytes()
        other = make(items)
        assert peak_bytes() - before < 32 * ROW.numel
        assert other.get_all().numpy().sum() == ROW.numel

    isolated(run)


def test_a_buffer_is_refused_if_it_cannot_fill_up_beside_the_others():
    def run():
        capacity = (available_memory() or installed_memory()) * 2 // 3 // ROW.numel
        first = DataBuffer(ROW, capacity)
        with pytest.raises(NoSpaceError, match="other buffers of this process"):
            DataBuffer(ROW, capacity)
        assert len(copy.deepcopy(first)) == 0  # as of a target network, which never fills
        first.cycle = [first]
        del first
        assert len(DataBuffer(ROW, capacity)) == 0

    isolated(run)
