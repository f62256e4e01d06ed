import time

import pytest

from alfbuf.kernels import plain_writer
from alfbuf.kernels.protocol import END, START
from alfbuf.replay import Prioritized
from tests import crash
from tests.conftest import use_twin


def test_kills_and_interrupts_break_nothing(twin):
    counts = crash.run(kills=25, interrupts=25, seed=0)
    assert counts["rows written"] > crash.ENVS * crash.LENGTH
    assert counts["items moved"] > 0


# Each of these breaks one rule of the protocol, and lingers there so that a strike soon finds it.


def test_it_fails_if_slots_are_not_retired_before_the_copy(monkeypatch):
    copy = plain_writer.Writer._copy

    def copy_over_live_rows(writer, *arguments):
        writer._cursors[START] = (writer._cursors[END] - crash.LENGTH).clip(0)
        copy(writer, *arguments)
        time.sleep(0.002)

    monkeypatch.setattr(plain_writer.Writer, "_copy", copy_over_live_rows)
    with use_twin("plain"), pytest.raises(AssertionError, match="a torn record"):
        crash.run(kills=500, interrupts=0, seed=0, roles=["writer"])


def test_it_fails_if_the_tree_is_not_marked_while_it_changes(monkeypatch):
    set_priorities = Prioritized.set_priorities

    def set_before_marking(selector, state, rows, priorities):
        state["priorities"][rows] = priorities
        time.sleep(0.002)
        set_priorities(selector, state, rows, priorities)

    monkeypatch.setattr(Prioritized, "set_priorities", set_before_marking)
    with pytest.raises(AssertionError, match="probabilities are stale"):
        crash.run(kills=0, interrupts=500, seed=0, roles=["updater"])


def test_it_fails_if_ctrl_c_leaks_the_lock(monkeypatch):
    def sample_unguarded(arena, index, rng):
        arena.replay.frozen().acquire()
        time.sleep(0.002)
        arena.replay.frozen().release()
        time.sleep(0.001)

    monkeypatch.setattr(crash.Arena, "sampler", sample_unguarded)
    with pytest.raises(AssertionError, match="hangs"):
        crash.run(kills=0, interrupts=500, seed=0, roles=["sampler"], patience=1)
