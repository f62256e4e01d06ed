"""Ctrl-C leaves the whole of a call, or none of it."""

import contextlib
import gc
import random
import signal

import numpy as np
import pytest

from alfbuf import ReplayBuffer, nest
from alfbuf.replay import Prioritized
from tests.faults import REAL, STEP, isolated, steps

pytestmark = pytest.mark.usefixtures("engine_name")

SINGLE = -1  # the observation of a step that `add` wrote; an episode's are 0, 1, 2


@pytest.mark.parametrize("layout", ["next_step", "same_step", "transitions"])
@pytest.mark.parametrize("priorities", [None, 2.0])
def test_an_interrupted_add_episode_adds_and_closes_all_or_changes_nothing(layout, priorities):
    spec = STEP
    episode = steps([0.0, 1.0, 2.0])
    options = {}
    if layout == "same_step":
        episode = steps([0.0, 1.0])
        options = {"final_observation": 2.0}
    if layout == "transitions":
        spec = STEP | {"next_observation": REAL}
        episode = episode | {"next_observation": [1, 2, 3]}
    if priorities:
        options["priorities"] = [priorities] * len(episode["reward"])
    step = nest.map_structure_up_to(spec, lambda leaf: leaf[0], episode) | {"observation": SINGLE}

    def run():
        gc.disable()  # Python drops an interrupt that strikes in a finalizer, and the loop goes on
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        buffer = ReplayBuffer(spec, 1, 16, episodes=layout, selector=Prioritized())
        delays = random.Random(0)
        for _ in range(300):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 1e-3))
                while True:
                    buffer.add(step)
                    buffer.add_episode(episode, **options)
            buffer.add(step)
            rows, info = buffer.gather_all()
            seen = rows["observation"][0].numpy()
            before = seen[:-1]
            after = seen[1:]
            is_inside = np.isin(before, (0, 1))
            assert np.array_equal(after > 0, is_inside), f"a part of an episode is in {seen}"
            begins = (after == 0) | (before == 2)
            assert info.is_first[0, 1:].tolist() == begins.tolist(), f"wrong edges in {seen}"

    isolated(run)
