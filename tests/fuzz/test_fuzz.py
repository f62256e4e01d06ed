import time

import numpy as np
import pytest

from tests.buffers.processes.children import die
from tests.fuzz.runner import BYTES, SECONDS, faults_in, fuzz
from tests.fuzz.targets import TARGETS


def test_each_input_loads_or_gets_one_of_our_errors():
    results = fuzz(seed=0, numbers=range(400))
    assert faults_in(results) == {}
    wanted = {(target.__name__, outcome) for target in TARGETS for outcome in ("loaded", "refused")}
    assert set(results.values()) == wanted


def spin():
    until = time.process_time() + 1.05 * SECONDS
    while time.process_time() < until:
        pass


FAULTS = {
    "KeyError": lambda: {}[0],
    "crashed": die,
    " s and": spin,
    "bytes": lambda: np.ones(BYTES + 10**7, np.uint8),
}


@pytest.mark.parametrize("words", FAULTS)
def test_each_kind_of_fault_is_found(words):
    [(_, fault)] = faults_in(fuzz(0, range(1), {lambda home, rng: [FAULTS[words]]: 1})).values()
    assert words in fault
