"""Readers copy without the lock, so what a writer overruns meanwhile has to be noticed."""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import DataBuffer, Queue, TensorSpec
from alfbuf.replay import Prioritized, Uniform
from tests import overrun
from tests.buffers.processes.children import in_child


@pytest.mark.parametrize(
    "case",
    [
        pytest.param((2000, 32, Uniform()), id="uniform"),
        pytest.param((2000, 32, Prioritized()), id="prioritized"),
        pytest.param((2000, 1024, Uniform()), id="claimed"),
        pytest.param((2000, 32, Uniform(), True), id="through Python"),
        pytest.param((600, 32, Uniform(), False, "lz4"), id="lz4"),
        pytest.param((600, 32, Uniform(), True, "zstd"), id="zstd through Python"),
        pytest.param((150, 2048, Uniform(), False, None, True), id="text"),
    ],
)
def test_no_sample_is_torn(case):
    assert overrun.run(*case) > overrun.LENGTH


@pytest.mark.skipif(not shutil.which("gcc"), reason="there is no compiler")
def test_it_fails_without_the_recheck(tmp_path):
    ignored = shutil.ignore_patterns("_host*.so")
    package = shutil.copytree(Path(alfbuf.__file__).parent, tmp_path / "alfbuf", ignore=ignored)
    native = package / "engine/native"
    check = "return atomic_load_explicit(oldest"
    source = (native / "store.h").read_text()
    assert check in source
    (native / "store.h").write_text(
        source.replace(check, check.replace("return", "return true ||"))
    )
    compiler = ["gcc", "-shared", "-fPIC", "-w", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*compiler, *native.rglob("*.c"), "-o", native / "_host.so"], check=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(overrun.__file__).parents[1]), *sys.path]),
    }
    command = [sys.executable, "-m", "tests.overrun"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=150
    )
    assert "a torn sample" in done.stderr


def test_drawing_again_skews_no_more_than_the_share_that_was_overwritten():
    found, bound = overrun.skew(400)
    assert found <= bound + 0.01  # sampling alone gives about 0.005


ROW = TensorSpec((2**17,), torch.int64)  # a megabyte, whose copies give up the GIL
OMP_PAUSE_SOFT = 1


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
    # Later tests fork, and a child that uses threads would wait for this process's OpenMP workers.
    assert ctypes.CDLL(None).omp_pause_resource_all(OMP_PAUSE_SOFT) == 0


def test_threads_that_write_and_gather_large_rows_see_whole_ones(engine_name, two_threads):
    buffer = DataBuffer(ROW, 4)
    is_over = threading.Event()
    buffer.add_batch(np.zeros((4, *ROW.shape), np.int64))

    def write(value):
        while not is_over.is_set():
            value += 2
            buffer.add_batch(np.full((1, *ROW.shape), value))

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, first) for first in (1, 2)]
        try:
            for _ in range(50):
                rows = buffer.get_batch(6).numpy()
                assert (rows == rows[:, :1]).all()
        finally:
            is_over.set()
        assert [writer.result() for writer in writers] == [None, None]


def test_threads_move_large_items_through_a_queue_once_and_in_order():
    items = Queue(ROW, 3)

    def produce(first):
        for value in range(first, 80, 2):
            items.put(np.full(ROW.shape, value), timeout=60)

    def consume():
        rows = (items.get(timeout=60).numpy() for _ in range(40))
        return [int(row[0]) if (row == row[0]).all() else None for row in rows]

    with ThreadPoolExecutor(4) as pool:
        consumers = [pool.submit(consume) for _ in range(2)]
        assert list(pool.map(produce, [0, 1])) == [None, None]
        found = [consumer.result() for consumer in consumers]
    assert sorted(found[0] + found[1]) == list(range(80))
    for consumed in found:
        for producer in (0, 1):
            values = [value for value in consumed if value % 2 == producer]
            assert values == sorted(values)


def test_a_child_forked_after_a_threaded_gather_can_make_one(engine_name, two_threads):
    buffer = DataBuffer(ROW, 2)
    buffer.add_batch(np.ones((2, *ROW.shape), np.int64))
    assert buffer.get_batch(8).numpy().all()
    assert in_child(lambda: bool(buffer.get_batch(8).numpy().all()))
