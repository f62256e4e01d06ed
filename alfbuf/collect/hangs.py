"""Telling an actor that has hung from one that is slow, waiting or starting."""

import multiprocessing.connection
import threading
import time
from multiprocessing.process import BaseProcess

import numpy as np

from alfbuf.store.inputs import as_number
from alfbuf.system.memory import SharedMemory

HANG_SECONDS = 600.0
START_SECONDS = 600.0  # added to the timeout while an actor imports, and makes and resets its envs


def as_hang_timeout(seconds: float | None) -> float:
    """A checked number of seconds, which is infinite for None."""
    return np.inf if seconds is None else as_number("hang_timeout", seconds, 0.001)


class Silence:
    """The time for which an actor has shown no progress, as far as it was watched.

    The gap between two looks counts for at most a quarter of the limit. In a longer one the whole
    job may have been suspended, as by Ctrl-Z, and that is not the actor's fault.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds, self._last_look = 0.0, time.monotonic()

    def exceeds(self, limit: float) -> bool:
        """Adds the time since the last call, and says whether the sum is over `limit`."""
        now = time.monotonic()
        self._seconds += min(now - self._last_look, limit / 4)
        self._last_look = now
        return self._seconds > limit


class Heartbeat:
    """A count in shared memory, which stands still only while an actor steps or is stopped.

    Between steps the actor waits for the limiter or a lock, which may take any time.

    Attributes:
        timeout: the seconds for which the count may stand still.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._is_stepping = False
        self._memory = SharedMemory(8)

    @property
    def count(self) -> int:
        """0 until the actor has started."""
        return int(self._memory.array.view(np.int64)[0])

    @property
    def period(self) -> float:
        """The seconds between two beats of a waiting actor, and between two looks at them."""
        return min(self.timeout / 8, 1.0)

    def start(self) -> None:
        """Called by the actor once its envs are made."""
        self._cell = self._memory.array.data.cast("q")
        self._cell[0] += 1
        threading.Thread(target=self._beat_while_waiting, daemon=True).start()

    def begin_step(self) -> None:
        self._is_stepping = True
        self._cell[0] += 1

    def end_step(self) -> None:
        self._is_stepping = False
        self._cell[0] += 1

    def _beat_while_waiting(self) -> None:
        # A thread, because the main one cannot beat while it waits for a lock.
        while True:
            time.sleep(self.period)
            if not self._is_stepping:
                self._cell[0] += 1


class Watchdog:
    """Kills `process` when its heartbeat has stood still for too long.

    It has a thread of its own, since the learner may be waiting for a lock that the process holds.

    Attributes:
        verdict: why the process was killed, or None.
    """

    def __init__(self, process: BaseProcess, heartbeat: Heartbeat) -> None:
        self.verdict: str | None = None
        self._process = process
        self._heartbeat = heartbeat
        if heartbeat.timeout < np.inf:
            threading.Thread(target=self._watch, name="alfbuf-watchdog", daemon=True).start()

    def _watch(self) -> None:
        heartbeat = self._heartbeat
        silence = Silence()
        seen = 0
        while not multiprocessing.connection.wait([self._process.sentinel], heartbeat.period):
            if (count := heartbeat.count) != seen:
                seen = count
                silence.reset()
            limit = heartbeat.timeout if seen else heartbeat.timeout + START_SECONDS
            if silence.exceeds(limit):
                self.verdict = describe_hang(limit, has_started=bool(seen))
                self._process.kill()
                return


def describe_hang(seconds: float, has_started: bool) -> str:
    what = "made no progress for" if has_started else "had not started after"
    return f"{what} {seconds:g} s (hang_timeout), and was killed"
