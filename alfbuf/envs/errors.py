"""Our errors that are also those which gymnasium's ``AsyncVectorEnv`` raises in the same case."""

import multiprocessing

import gymnasium.error

from alfbuf.errors import StateError, WaitTimeoutError


class EnvTimeoutError(WaitTimeoutError, multiprocessing.TimeoutError):
    """The envs did not answer in time."""


class EnvsClosedError(StateError, gymnasium.error.ClosedEnvironmentError):
    """The envs were used after `close`."""


class AlreadyPendingError(gymnasium.error.AlreadyPendingCallError, StateError):
    """A request was started before the results of the last one were taken."""

    def __init__(self, message: str, name: str = "step") -> None:
        super().__init__(message, name)


class NothingPendingError(gymnasium.error.NoAsyncCallError, StateError):
    """Results were asked for, of a request that was never started."""

    def __init__(self, message: str, name: str = "step") -> None:
        super().__init__(message, name)
