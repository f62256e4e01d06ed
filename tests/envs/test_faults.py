"""Envs that raise, exit or hang, and parents that do."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from alfbuf.envs import SharedVectorEnv
from alfbuf.errors import StateError, WaitTimeoutError, WorkerError
from tests.envs.toys import Counter, wait_for


def boom():
    raise ValueError("boom")


def hang():
    time.sleep(600)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def three_envs(fault, folder):
    return [
        lambda index=index: Counter(
            on_step=fault if index == 1 else None, closed_file=folder / f"closed{index}"
        )
        for index in range(3)
    ]


def closed_envs(folder):
    return sorted(int(file.name[-1]) for file in folder.glob("closed*"))


@pytest.mark.parametrize(
    ("fault", "error", "message", "closed"),
    [
        (boom, WorkerError, r"(?s)Traceback.*in boom.*ValueError: boom", [0, 1, 2]),
        (lambda: sys.exit(4), WorkerError, "exit code 4", [0, 1, 2]),
        (lambda: os._exit(3), WorkerError, "exit code 3", [2]),
        (lambda: signal.raise_signal(signal.SIGKILL), WorkerError, "exit code -9", [2]),
        (hang, WaitTimeoutError, "within 2 s", [0, 1, 2]),
    ],
)
def test_a_fault_names_its_env_and_closes_the_rest(fault, error, message, closed, tmp_path):
    envs = SharedVectorEnv(three_envs(fault, tmp_path), 2, timeout=2 if fault is hang else None)
    pids = envs.call("pid")
    envs.reset()
    with pytest.raises(error, match=message) as caught:
        envs.step([0, 0, 0])
    assert str(caught.value).startswith("env 1 in worker 0")
    assert closed_envs(tmp_path) == closed
    assert all(map(is_gone, pids))
    with pytest.raises(StateError, match="closed"):
        envs.step([0, 0, 0])


def test_a_hang_is_reported_while_other_envs_keep_answering():
    with SharedVectorEnv([Counter, lambda: Counter(on_step=hang)], 2, timeout=1.5) as envs:
        envs.reset()
        envs.send([0, 0])
        with pytest.raises(WaitTimeoutError, match="env 1"):
            while True:
                envs.send([0], envs.recv()[-1])


def test_the_callers_own_pause_is_no_hang():
    with SharedVectorEnv([Counter], timeout=1) as envs:
        envs.reset()
        envs.step_async([7])
        time.sleep(1.2)
        assert envs.step_wait()[1].tolist() == [7]


def test_a_stopped_worker_cannot_block_a_large_request():
    with SharedVectorEnv([Counter], timeout=1) as envs:
        (pid,) = envs.call("pid")
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(WaitTimeoutError, match="worker 0"):
            envs.set_attr("data", bytes(10**7))
        assert is_gone(pid)


def test_an_exit_is_noticed_while_the_workers_own_child_holds_its_socket():
    release = multiprocessing.Event()

    def fork_and_exit():
        if os.fork() == 0:
            release.wait(60)
        os._exit(3)

    with SharedVectorEnv([lambda: Counter(on_step=fork_and_exit)], timeout=30) as envs:
        envs.reset()
        with pytest.raises(WorkerError, match=r"env 0.*exit code 3"):
            envs.step([0])
    release.set()


def test_a_long_request_to_a_dead_worker_fails_while_its_child_holds_its_socket():
    release = multiprocessing.Event()

    def leave_a_child():
        if os.fork() == 0:
            release.wait(60)
            os._exit(0)

    with SharedVectorEnv([lambda: Counter(on_step=leave_a_child)], timeout=20) as envs:
        envs.reset()
        envs.step([0])
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        with pytest.raises(WorkerError, match="exit code -9"):
            envs.set_attr("data", bytes(10**7))
    release.set()


def test_a_failing_factory_is_named_and_the_envs_before_it_are_closed(tmp_path):
    with pytest.raises(WorkerError, match=r"(?s)env_fns\[3\].*ValueError: boom"):
        SharedVectorEnv([*three_envs(None, tmp_path), boom], 2)
    assert closed_envs(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize(
    ("observation", "info", "message"),
    [
        (np.int64(1), {}, r"'observation': expected shape \(1,\), got \(\)"),
        (np.array([0.5]), {}, "'observation': expected int64, got float64"),
        (np.array([1]), {"lock": threading.Lock()}, "cannot pickle"),
    ],
)
def test_an_output_that_cannot_be_passed_on_names_its_env(observation, info, message):
    class Wrong(Counter):
        def reset(self, **_):
            return observation, info

    with pytest.raises(WorkerError, match=f"(?s)env 1 .*{message}"):
        SharedVectorEnv([Counter, Wrong], 1, context="fork").reset()


def test_close_waits_for_a_step_then_reaches_every_env_and_twice_is_harmless(tmp_path):
    def slow():
        time.sleep(0.2)
        (tmp_path / "stepped").touch()

    envs = SharedVectorEnv(three_envs(slow, tmp_path), 2)
    envs.reset()
    envs.step_async([0, 0, 0])
    envs.close()
    envs.close()
    assert envs.closed and (tmp_path / "stepped").exists()
    assert closed_envs(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize("fault", [boom, hang])
def test_an_env_that_fails_to_close_does_not_keep_the_others_open(fault, tmp_path):
    envs = SharedVectorEnv(three_envs(None, tmp_path), 1)
    envs.set_attr("on_close", [None, fault, None])
    envs.close(timeout=0.5 if fault is hang else 60)
    assert closed_envs(tmp_path) == [0, 2]


def test_close_kills_a_worker_that_will_not_end():
    with SharedVectorEnv([lambda: Counter(on_step=hang)]) as envs:
        (pid,) = envs.call("pid")
        envs.call("run", signal.signal, signal.SIGTERM, signal.SIG_IGN)
        envs.reset()
        envs.step_async([0])
        envs.close(timeout=0.1)
        assert is_gone(pid)


def test_a_forgotten_vector_env_frees_its_workers_and_descriptors(tmp_path):
    SharedVectorEnv([Counter]).close()  # multiprocessing keeps a few descriptors from its first use
    gc.collect()
    before = psutil.Process().num_fds()
    pids = SharedVectorEnv(three_envs(None, tmp_path), 2).call("pid")
    gc.collect()
    assert all(map(is_gone, pids)) and closed_envs(tmp_path) == [0, 1, 2]
    wait_for(lambda: psutil.Process().num_fds() <= before)


def test_ctrl_c_during_a_step_leaves_the_envs_usable():
    release = multiprocessing.Event()
    parent = os.getpid()

    def press_ctrl_c():
        time.sleep(0.25)
        for pid in (os.getpid(), parent):
            os.kill(pid, signal.SIGINT)
        release.wait(60)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with SharedVectorEnv([lambda: Counter(on_step=press_ctrl_c)]) as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            envs.step([5])
        release.set()
        assert envs.step_wait()[1].tolist() == [5]
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("num_workers", [1, 6])
def test_idle_workers_sleep(num_workers):
    with SharedVectorEnv([Counter] * 6, num_workers) as envs:
        workers = [psutil.Process(pid) for pid in set(envs.call("pid"))]
        envs.reset()
        envs.step([0] * 6)
        wait_for(lambda: all(worker.status() == psutil.STATUS_SLEEPING for worker in workers))
        before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        time.sleep(0.5)
        assert sum(sum(worker.cpu_times()[:2]) for worker in workers) - before < 0.03


def test_a_parent_that_waits_long_sleeps():
    with SharedVectorEnv([lambda: Counter(on_step=lambda: time.sleep(0.5))]) as envs:
        envs.reset()
        before = time.thread_time()
        envs.step([0])
        assert time.thread_time() - before < 0.05


SCRIPT = """
import multiprocessing, os, pathlib, sys, time

def make(file):
    from tests.envs.toys import Counter
    return Counter(on_step=lambda: time.sleep(600), closed_file=file)

if __name__ == "__main__":
    from alfbuf.envs import SharedVectorEnv

    folder, method, ending = pathlib.Path(sys.argv[1]), sys.argv[2] or None, sys.argv[3]
    multiprocessing.set_forkserver_preload(["alfbuf.envs"])
    env_fns = [lambda index=index: make(folder / f"closed{index}") for index in range(2)]
    envs = SharedVectorEnv(env_fns, 2, context=method)
    # Only spawn, by itself, fixes the global start method.
    assert method or multiprocessing.get_start_method(allow_none=True) in (None, "spawn")
    (folder / "pids").write_text(" ".join(map(str, envs.call("pid"))))
    envs.reset()
    if ending == "raise":
        raise ValueError("boom")
    envs.send([0], [0])
    if method == "fork" and os.fork() == 0:  # holds every pipe open until the test ends
        sys.stdin.read()
        os._exit(0)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(
    ("method", "ending", "code"),
    [("", "raise", 1), ("fork", "kill", -9), ("forkserver", "kill", -9)],
)
def test_a_parent_that_ends_without_close_leaves_nothing_behind(method, ending, code, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path, method, ending]
    paths = [str(Path(__file__).parents[2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as script:
        assert script.wait(120) == code
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        # The shared memory has no name, so it is gone with the last process that maps it.
        wait_for(lambda: all(map(is_gone, pids)))
    assert closed_envs(tmp_path) == [0, 1]


def test_a_forked_child_can_neither_use_nor_close_its_parents_envs():
    def child():
        with envs:
            for use in (envs.reset, lambda: envs.step([0])):
                with pytest.raises(StateError, match="process that made them"):
                    use()

    with SharedVectorEnv([Counter]) as envs:
        envs.reset()
        envs.step([0])
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert envs.step([0])[0].tolist() == [[2]]
    assert process.exitcode == 0
