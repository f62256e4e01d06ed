"""The methods of gymnasium's AsyncVectorEnv, with that class as the oracle."""

import inspect
import multiprocessing
import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import error
from gymnasium.vector import AsyncVectorEnv

from alfbuf.envs import SharedVectorEnv
from alfbuf.errors import AlfbufError, WorkerError
from tests.envs.toys import Counter, assert_same, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*Calling `close` while waiting")

both = pytest.mark.parametrize("kind", [AsyncVectorEnv, SharedVectorEnv])


class Gated(Counter):
    """Resets and steps only while the file `gate` exists."""

    def __init__(self, gate):
        super().__init__(on_step=self.pass_gate)
        self.gate = gate

    def pass_gate(self):
        wait_for(self.gate.exists)
        return "passed"

    def reset(self, **arguments):
        self.pass_gate()
        return super().reset(**arguments)


def test_every_public_method_is_there_with_the_same_parameters():
    for name, method in inspect.getmembers(AsyncVectorEnv, inspect.isfunction):
        if not name.startswith("_"):
            ours = inspect.signature(getattr(SharedVectorEnv, name)).parameters
            assert list(ours) == list(inspect.signature(method).parameters), name


@pytest.mark.parametrize("workers", [0, 2])
def test_starting_and_waiting_gives_gymnasiums_results(workers):
    def play(envs):
        envs.reset_async(5, {"low": -0.01, "high": 0.01})
        results = [envs.reset_wait(60)]
        envs.step_async(np.array([0, 1, 1]))
        results.append(envs.step_wait(timeout=60))
        envs.call_async("gravity")
        results.append(envs.call_wait())
        envs.close(timeout=None)
        return tuple(results)

    env_fns = [lambda: gymnasium.make("CartPole-v1")] * 3
    assert_same(play(SharedVectorEnv(env_fns, workers)), play(AsyncVectorEnv(env_fns)))


@both
def test_a_call_out_of_turn_raises_gymnasiums_error(kind):
    envs = kind([Counter])
    starts = {
        "reset": envs.reset_async,
        "step": lambda: envs.step_async([0]),
        "call": lambda: envs.call_async("length"),
    }
    for name, start in starts.items():
        with pytest.raises(error.NoAsyncCallError):
            getattr(envs, f"{name}_wait")()
        start()
        for other in starts.values():
            with pytest.raises(error.AlreadyPendingCallError) as caught:
                other()
            assert caught.value.name == name
        getattr(envs, f"{name}_wait")()
    envs.close()
    for method in (*starts.values(), envs.step_wait, envs.reset_wait, envs.call_wait):
        with pytest.raises(error.ClosedEnvironmentError):
            method()


@both
def test_a_step_that_times_out_is_ended_by_terminate(kind):
    envs = kind([lambda: Counter(on_step=lambda: time.sleep(600))])
    envs.reset()
    (pid,) = envs.call("pid")
    envs.step_async([0])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(timeout=0.01)
    envs.close(timeout=None, terminate=True)
    assert envs.closed
    assert not psutil.pid_exists(pid)


def test_a_wait_that_timed_out_can_be_made_again(tmp_path):
    gate = tmp_path / "gate"

    def finish(wait):
        for timeout in (0, 0.01):
            with pytest.raises(multiprocessing.TimeoutError, match="again") as caught:
                wait(timeout=timeout)
            assert isinstance(caught.value, AlfbufError)
        gate.touch()
        result = wait(timeout=60)
        gate.unlink()
        return result

    with SharedVectorEnv([lambda: Gated(gate)]) as envs:
        envs.reset_async()
        assert finish(envs.reset_wait)[0].tolist() == [[0]]
        envs.step_async([4])
        assert finish(envs.step_wait)[1].tolist() == [4]
        envs.call_async("pass_gate")
        assert finish(envs.call_wait) == ("passed",)


def test_a_call_that_fails_is_no_longer_pending():
    with SharedVectorEnv([Counter]) as envs:
        envs.call_async("absent")
        with pytest.raises(WorkerError, match="absent"):
            envs.call_wait()
        envs.call_async("length")
        assert envs.call_wait() == (3,)
