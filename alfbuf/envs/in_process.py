"""What stands in for the workers when there are none: each request is answered as it is made."""

import pickle
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from alfbuf.envs.errors import EnvsClosedError
from alfbuf.envs.processes import Reply
from alfbuf.envs.worker import IDLE, Host
from alfbuf.errors import WorkerError


class InProcess:
    """Has the interface of `Processes`, and one worker, which is the caller."""

    def __init__(self, env_fns: dict[int, Callable[[], Any]]) -> None:
        self.names = {index: f"env_fns[{index}]" for index in env_fns}
        self.is_starting = self._is_open = True
        self._busy_with = np.array([IDLE], np.int64).data
        self._host = Host(env_fns, self._busy_with)

    def require_open(self) -> None:
        if not self._is_open:
            raise EnvsClosedError("the envs are closed")

    def close(self, grace: float = 0.0) -> None:
        self._is_open = False
        self._host.closing.close()

    def submit(self, requests: Iterable[tuple[int, bytes]]) -> list[Reply]:
        return [Reply(True, True, self._answer(*pickle.loads(request))) for _, request in requests]

    def broadcast(self, dumps: Any, *request: Any, is_vital: bool = True) -> list[Reply]:
        return [Reply(is_vital, True, self._answer(*request, is_vital=is_vital))]

    def arrive_within(self, replies: Sequence[Reply], seconds: float) -> bool:
        return True

    def wait(self, replies: Sequence[Reply]) -> list[Any]:
        return [reply.value for reply in replies]

    def receive(self, seconds: float = 0.0) -> bool:
        self.require_open()
        return False

    def _answer(self, command: str, *arguments: Any, is_vital: bool = True) -> Any:
        self.require_open()
        self._busy_with[0] = IDLE
        try:
            return getattr(self._host, command)(*arguments)
        except BaseException as error:  # Ctrl-C too: only some of the envs may have stepped
            if is_vital:
                self.close()
            if not isinstance(error, Exception):
                raise
            culprit = self.names.get(self._busy_with[0], "an env")
            raise WorkerError(
                f"{culprit} raised an exception:\n\n{traceback.format_exc()}"
            ) from None
