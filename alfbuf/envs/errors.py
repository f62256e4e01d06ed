"""The vector env's errors.

Each inherits from one of alfbuf's errors, and from the error that gymnasium's ``AsyncVectorEnv``
raises in the same case. So code that was written for either library catches it.
"""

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
    """The caller asked for the results of a request that was never started."""

    def __init__(self, message: str, name: str = "step") -> None:
        super().__init__(message, name)
