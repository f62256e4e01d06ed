"""Telling an actor that has hung from one that is slow, waiting or starting."""

import multiprocessing.connection
import threading
import time
from multiprocessing.process import BaseProcess

import numpy as np

from alfbuf.store.inputs import as_number
from alfbuf.system.memory import SharedMemory

# The default of `hang_timeout`.
HANG_SECONDS = 600.0
# What is added to `hang_timeout` while an actor imports its modules, and makes and resets its envs.
START_SECONDS = 600.0


def as_hang_timeout(seconds: float | None) -> float:
    """Checks the argument `hang_timeout`, and returns it in seconds. None becomes infinity."""
    return np.inf if seconds is None else as_number("hang_timeout", seconds, 0.001)


class StallTimer:
    """Measures how long an actor has shown no progress. Reset it whenever the actor shows some.

    The gap between two calls of `exceeds` counts for at most a quarter of the limit. During a
    longer gap the whole job may have been suspended, as by Ctrl-Z, which is not the actor's fault.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds = 0.0
        self._last_check = time.monotonic()

    def exceeds(self, limit: float) -> bool:
        """Adds the time since the last call, and returns whether the sum is over `limit`."""
        now = time.monotonic()
        self._seconds += min(now - self._last_check, limit / 4)
        self._last_check = now
        return self._seconds > limit


class Heartbeat:
    """A counter in shared memory, which an actor raises to show that it has not hung.

    The actor beats when a step begins and when it ends. Between steps it may wait for the limiter
    or a lock for any time, so a thread keeps beating then. The count therefore stands still only
    during a step, or while the whole process is stopped.

    Attributes:
        timeout: the seconds for which the count may stand still.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._is_stepping = False
        self._memory = SharedMemory(np.dtype(np.int64).itemsize)

    @property
    def count(self) -> int:
        """The number of beats so far, which is 0 until the actor has started."""
        return int(self._memory.array.view(np.int64)[0])

    @property
    def period(self) -> float:
        """The seconds between two beats of a waiting actor, and between two checks of the count."""
        return min(self.timeout / 8, 1.0)

    def start(self) -> None:
        """Begins to beat. The actor calls it in its own process, once its envs are made."""
        self._counter = self._memory.array.data.cast("q")
        self._counter[0] += 1
        threading.Thread(target=self._beat_while_waiting, daemon=True).start()

    def begin_step(self) -> None:
        self._is_stepping = True
        self._counter[0] += 1

    def end_step(self) -> None:
        self._is_stepping = False
        self._counter[0] += 1

    def _beat_while_waiting(self) -> None:
        # This runs in a thread, because the main thread cannot beat while it waits for a lock.
        while True:
            time.sleep(self.period)
            if not self._is_stepping:
                self._counter[0] += 1


class Watchdog:
    """Kills `process` when its heartbeat has stood still for too long.

    It has a thread of its own, since the learner may be waiting for a lock that the process holds.

    Attributes:
        kill_reason: why the process was killed, or None.
    """

    def __init__(self, process: BaseProcess, heartbeat: Heartbeat) -> None:
        self.kill_reason: str | None = None
        self._process = process
        self._heartbeat = heartbeat
        if heartbeat.timeout < np.inf:
            threading.Thread(target=self._watch, name="alfbuf-watchdog", daemon=True).start()

    def _watch(self) -> None:
        heartbeat = self._heartbeat
        stall_timer = StallTimer()
        last_count = 0
        # The sentinel becomes ready when the process ends.
        while not multiprocessing.connection.wait([self._process.sentinel], heartbeat.period):
            count = heartbeat.count
            if count != last_count:
                last_count = count
                stall_timer.reset()
            has_started = count > 0
            limit = hang_limit(heartbeat.timeout, has_started)
            if stall_timer.exceeds(limit):
                self.kill_reason = describe_hang(limit, has_started)
                self._process.kill()
                return


def hang_limit(hang_timeout: float, has_started: bool) -> float:
    """Returns the seconds that an actor may go without progress. Starting may take longer."""
    return hang_timeout if has_started else hang_timeout + START_SECONDS


def describe_hang(seconds: float, has_started: bool) -> str:
    """Returns the end of a sentence about an actor that was killed after `seconds`."""
    what = "made no progress for" if has_started else "had not started after"
    return f"{what} {seconds:g} s (hang_timeout), and was killed"
