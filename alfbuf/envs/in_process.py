"""Stepping the envs in the caller's own process, for ``num_workers=0``."""

import pickle
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from alfbuf.envs.errors import EnvsClosedError
from alfbuf.envs.processes import Reply, Request
from alfbuf.envs.worker import IDLE, FactoriesByIndex, Worker
from alfbuf.errors import WorkerError


class InProcessWorker:
    """Stands in for `WorkerProcesses`, whose docstrings describe the methods and attributes.

    It has one worker, which lives in this process and answers each request as it is made. So every
    reply has already arrived when the caller gets it.
    """

    def __init__(self, env_fns: FactoriesByIndex) -> None:
        self.env_names = {index: f"env_fns[{index}]" for index in env_fns}
        self.is_starting = True
        self._is_open = True
        self._current_runner = np.array([IDLE], np.int64).data
        self._worker = Worker(env_fns, self._current_runner)

    def require_open(self) -> None:
        if not self._is_open:
            raise EnvsClosedError("the envs are closed")

    def close(self, grace_seconds: float = 0.0) -> None:
        self._is_open = False
        self._worker.close()

    def submit(self, requests: Iterable[Request]) -> list[Reply]:
        replies = []
        for _, message in requests:
            command, *arguments = pickle.loads(message)
            replies.append(self._run(command, arguments, closes_on_error=True))
        return replies

    def broadcast(
        self, command: str, *arguments: object, closes_on_error: bool = True
    ) -> list[Reply]:
        return [self._run(command, arguments, closes_on_error)]

    def wait_for_arrival(self, replies: Sequence[Reply], seconds: float) -> bool:
        return True

    def wait(self, replies: Sequence[Reply]) -> list[list[Any]]:
        return [reply.results for reply in replies]

    def receive(self, seconds: float = 0.0) -> bool:
        self.require_open()
        return False

    def _run(self, command: str, arguments: Sequence[object], closes_on_error: bool) -> Reply:
        """Calls the worker's method `command`. An env's exception becomes a `WorkerError`."""
        self.require_open()
        self._current_runner[0] = IDLE
        try:
            results = getattr(self._worker, command)(*arguments)
        except BaseException as error:  # After Ctrl-C too, only some of the envs may have stepped.
            if closes_on_error:
                self.close()
            if not isinstance(error, Exception):
                raise
            env_name = self.env_names.get(self._current_runner[0], "an env")
            raise WorkerError(
                f"{env_name} raised an exception:\n\n{traceback.format_exc()}"
            ) from None
        return Reply(closes_on_error, True, results)
