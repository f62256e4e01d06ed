"""Tests that test_windows.py runs on the simulated system."""

import contextlib
import json
import multiprocessing
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import alfbuf
from alfbuf import CompressedSpec, Queue, ReplayBuffer, TensorSpec, TextSpec, engine, ipc
from alfbuf.cli import main
from alfbuf.collect import RolloutSampler
from alfbuf.envs import SharedVectorEnv
from alfbuf.errors import StateError, UnsupportedError, WorkerError
from alfbuf.replay import Prioritized
from tests.envs.toys import Counter
from tests.fixtures import make_bytes

NUMBER = TensorSpec((), "int64")


def filled(**options):
    buffer = ReplayBuffer(NUMBER, 1, 8, selector=Prioritized(), **options)
    buffer.extend([[1, 2, 3]])
    return buffer


def contents(buffer):
    return buffer.gather_all()[0].tolist()


def test_the_c_engine_serves_threads():
    buffer = ReplayBuffer(TensorSpec((2**17,), "int64"), 4, 4)  # a copy gives up the GIL

    def write_and_read(env):
        for value in range(10):
            buffer.add_batch(np.full((1, 2**17), value), [env])
            rows = buffer.get_batch(4)[0]
            assert (rows == rows[:, :1]).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_and_read, range(4)))
    assert engine.NAME == "c" and buffer.get_current_position().tolist() == [10] * 4


def test_alfbuf_sees_a_numpy_whose_default_integer_has_32_bits():
    seen = alfbuf.specs.np
    narrow = [seen.arange(2), seen.array([1]), seen.full(2, 1), seen.zeros(2, int)]
    narrow += [seen.where([True], 1, 0), seen.cumsum([True])]
    wide = [seen.arange(2, dtype=np.int64), seen.array([2**31]), seen.asarray(np.ones(2, np.int64))]
    assert {array.dtype.name for array in narrow} == {"int32"}
    assert {array.dtype.name for array in wide} == {"int64"}


def test_steps_that_need_converting_are_added_to_all_envs_and_copied():
    buffer, copy = (ReplayBuffer(NUMBER, 3, 4) for _ in range(2))
    buffer.add_batch(np.array([1, 2, 3], np.int32))
    buffer.add_batch(np.array([4, 5, 6], np.int32), np.array([2, 0, 1], np.int32))
    copy.copy_from(buffer)
    assert copy.gather_all()[0].tolist() == [[1, 5], [2, 6], [3, 4]]


def test_compressed_rows_come_back_in_the_order_asked_for():
    buffer = ReplayBuffer(CompressedSpec(TensorSpec((64,), "uint8")), 3, 4)
    rows = np.arange(3 * 64, dtype=np.uint8).reshape(3, 64)
    buffer.add_batch(rows, [0, 1, 2])
    assert np.array_equal(buffer.get_field(None, [2, 0, 1, 0], 0), rows[[2, 0, 1, 0]])


def test_an_env_whose_bytes_lie_beyond_two_gigabytes_is_read():
    envs = 17
    buffer = ReplayBuffer(TextSpec(), envs, 2, max_bytes=envs * 2**27)  # of which little is touched
    words = [f"word {env}" for env in range(envs)]
    buffer.add_batch(words, list(range(envs)))
    assert buffer.gather_all()[0] == [[word] for word in words]


def test_a_python_integer_gets_the_spec_that_it_gets_elsewhere():
    assert alfbuf.spec_like(3).dtype == torch.int64


def test_a_file_is_saved_over_and_loaded(tmp_path):
    buffer = filled()
    for value in (10, 26):  # which a file in text mode would take for a line's end, and its own
        buffer.add(value)
        buffer.save(tmp_path / "file")
    assert contents(alfbuf.load(tmp_path / "file")) == [[1, 2, 3, 10, 26]]
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


@contextlib.contextmanager
def scanned(file):
    """Another thread has the file open for a moment, as a virus scanner would."""
    closer = threading.Timer(0.5, file.open("rb").close)
    closer.start()
    yield
    closer.join()


def test_a_file_that_a_scanner_has_open_is_replaced(tmp_path):
    buffer = filled()
    buffer.save(tmp_path / "file")
    buffer.add(4)
    with scanned(tmp_path / "file"):
        buffer.save(tmp_path / "file")
    assert contents(alfbuf.load(tmp_path / "file")) == [[1, 2, 3, 4]]


def test_a_folder_is_migrated_while_a_scanner_has_its_manifest_open(tmp_path):
    path = shutil.copytree(make_bytes.home_of(2) / "folder", tmp_path / "folder")
    with scanned(path / "alfbuf.json"):
        assert len(alfbuf.load(path)) == 9


def test_a_file_that_stays_open_is_named_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("alfbuf.system.windows_files._SCAN_SECONDS", 0.1)
    buffer = filled()
    buffer.save(tmp_path / "file")
    buffer.add(4)
    with (tmp_path / "file").open("rb"), pytest.raises(StateError, match="kept it open"):
        buffer.save(tmp_path / "file")
    assert contents(alfbuf.load(tmp_path / "file")) == [[1, 2, 3]]
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


def test_a_folder_is_loaded_into_edited_and_reopened_by_one_buffer_at_a_time(tmp_path):
    filled().save(tmp_path / "file")
    buffer = alfbuf.load(tmp_path / "file", path=tmp_path / "folder")
    buffer.add(4)
    buffer.set_field(None, 0, 1, 10)
    with pytest.raises(UnsupportedError, match="is open already"):
        alfbuf.load(tmp_path / "folder")
    with pytest.raises(UnsupportedError, match="on Windows"):
        multiprocessing.reduction.ForkingPickler.dumps(buffer)
    buffer.flush()
    del buffer
    assert contents(alfbuf.load(tmp_path / "folder")) == [[1, 10, 3, 4]]


@pytest.mark.parametrize(
    "share",
    [
        lambda: filled(allow_multiprocess=True),
        lambda: filled().share_memory(),
        lambda: Queue(NUMBER, 1),
        lambda: SharedVectorEnv([Counter]),
        lambda: RolloutSampler([Counter], nn.Identity(), 4),
        ipc.RLock,
        ipc.Event,
    ],
)
def test_sharing_is_refused_in_one_line(share):
    with pytest.raises(UnsupportedError, match=r"\A.*is not supported on Windows.*\Z"):
        share()


def test_without_workers_an_env_that_raises_is_named_and_all_are_closed():
    closed = []

    class Broken(Counter):
        def step(self, action):
            raise KeyError("broken")

        def close(self):
            closed.append(self)

    envs = SharedVectorEnv([Counter, Broken], num_workers=0)
    envs.reset(seed=0)
    with pytest.raises(WorkerError, match=r"(?s)env 1 raised.*KeyError: 'broken'"):
        envs.step(envs.action_space.sample())
    assert len(closed) == 1
    with pytest.raises(StateError, match="closed"):
        envs.reset()


@pytest.mark.parametrize("config", ["dqn_cartpole", "ppo_cartpole"])
def test_a_config_trains_and_resumes_in_one_process_and_says_so(config, tmp_path, capsys):
    for steps in (1024, 2048):
        bindings = [f"max_steps={steps}", "eval_episodes=1", "tensorboard=False"]
        flags = [f"--gin_param=train.{binding}" for binding in bindings]
        assert main(["train", config, f"--root_dir={tmp_path}", *flags]) == 0
        printed, logged = capsys.readouterr()
        assert "collecting in this one process, since" in logged
        assert json.loads(printed)["env_steps"] == steps
    assert "resuming" in logged and not multiprocessing.active_children()
