"""Forked children for tests: quick to start, and never left behind."""

import ctypes
import mmap
import multiprocessing
import os
import signal
import time
import traceback
from pathlib import Path

import numpy as np

from alfbuf.system.memory import SharedMemory

PATIENCE = 60  # seconds; only a failing test waits this long
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4


class Child:
    """Runs ``function(*args)`` in a forked process, which a ``with`` block kills at its end."""

    def __init__(self, function, *args):
        context = multiprocessing.get_context("fork")
        self._reports, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(writer, function, args))
        self._process.start()
        writer.close()
        self.pid = self._process.pid
        self._reports.recv()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self._reports.close()
        self._process.close()

    def is_done(self):
        return self._reports.poll()

    def result(self, timeout=PATIENCE):
        """What the function returned. What it raised is raised here."""
        assert self._reports.poll(timeout), "the child hangs"
        value, trace = self._reports.recv()
        if trace:
            value.add_note(trace)
            raise value
        return value

    def kill(self):
        self._process.kill()
        self._process.join()

    def interrupt(self):
        os.kill(self.pid, signal.SIGINT)

    def await_sleep(self):
        """Returns once the function is blocked."""
        for _ in range(3):
            time.sleep(0.002)
            until(lambda: self.is_done() or self._stat()[0] == "S")
        assert not self.is_done(), f"it did not wait, and gave {self.result()!r}"

    def is_stopped(self):
        return self._stat()[0] == "T"

    def cpu_seconds(self):
        return sum(map(int, self._stat()[11:13])) / os.sysconf("SC_CLK_TCK")

    def _stat(self):
        return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()


def _run(reports, function, args):
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        reports.send("started")
        reports.send((function(*args), None))
    except BaseException as error:
        reports.send((error, traceback.format_exc()))


def in_child(function, *args):
    with Child(function, *args) as child:
        return child.result()


def holder(lock):
    """A child that holds `lock` until it is killed."""
    holds = shared_integers(1)

    def hold():
        with lock:
            holds[0] = 1
            signal.pause()

    child = Child(hold)
    until(lambda: holds[0])
    return child


def until(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "a process hangs"
        time.sleep(0.0005)


def shared_integers(*shape, dtype=np.int64):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return SharedMemory(size).array.view(dtype).reshape(shape)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_on_writing_to(array):
    """Makes the page where `array` starts read-only, so that a signal kills a writer just there."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    page = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    assert libc.mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ) == 0
