import contextlib
import time

import numpy as np
import pytest
import torch

from alfbuf import DataBuffer, Queue, ReplayBuffer
from tests import crash, ctrl_c


def test_kills_and_interrupts_break_nothing():
    counts = crash.run(kills=25, interrupts=25, seed=0)
    assert counts["rows written"] > crash.ENVS * crash.LENGTH
    assert counts["items moved"] > 0


@pytest.mark.parametrize("field", ["lz4", "text"])
def test_nor_do_they_with_rows_that_run_out_of_bytes(field):
    counts = crash.run(kills=15, interrupts=5, seed=0, field=field, stops=5 * (field == "text"))
    assert counts["rows written"] > crash.ENVS * crash.LENGTH
    assert counts["items moved"] > 0


@pytest.mark.parametrize("roles", [["writer"], ["producer", "consumer"]], ids=str)
def test_a_process_struck_between_its_claim_and_its_commit_costs_only_that_call(roles):
    counts = crash.run(kills=30, interrupts=0, seed=0, roles=roles, stops=30)
    assert counts["strikes during a copy outside the lock"] > 0


@pytest.mark.parametrize("storage", ctrl_c.STORAGES)
def test_ctrl_c_in_any_call_leaves_the_lock_free_and_the_rows_right(storage):
    assert ctrl_c.run(8, seed=0, storages=[storage]) == 8 * len(ctrl_c.CALLS)


def test_ctrl_c_in_copy_from_frees_both_locks():
    assert ctrl_c.run(600, seed=0, storages=["shared"], names=["ReplayBuffer.copy_from"]) == 600


@pytest.mark.parametrize("kind", [ReplayBuffer, DataBuffer, Queue])
def test_every_public_call_is_interrupted_or_known_to_take_no_lock(kind):
    public = {name for name in dir(kind) if not name.startswith("_")}
    calls = {name.rpartition(".")[2] for name in ctrl_c.CALLS}
    assert public - {*dir(torch.nn.Module)} - calls - ctrl_c.WITHOUT_LOCK == set()


# Each of these breaks one rule of the protocol, and lingers there so that a strike soon finds it.


def test_it_fails_if_slots_are_not_retired_before_the_copy(monkeypatch):
    write = crash.Arena.writer

    def write_over_a_live_row(arena, index, rng):
        store = arena.replay.internals.store
        position = store.next[index]
        new_row = crash.steps_at(np.array(index), position)["observation"]
        store.columns[store.record.indices["observation"]][index, position % crash.LENGTH] = new_row
        time.sleep(0.002)
        write(arena, index, rng)

    monkeypatch.setattr(crash.Arena, "writer", write_over_a_live_row)
    with pytest.raises(AssertionError, match="a torn record"):
        crash.run(kills=500, interrupts=0, seed=0, roles=["writer"])


def test_it_fails_if_the_tree_is_not_marked_while_it_changes(monkeypatch):
    def set_before_marking(arena, index, rng):
        store = arena.replay.internals.store
        position = store.next[index] - 1
        priority = rng.uniform(0.1, 9)
        with store.lock:
            store.state["priorities"][index, position % crash.LENGTH] = priority
            time.sleep(0.002)
            arena.replay.update_priority(index, position, priority)

    monkeypatch.setattr(crash.Arena, "updater", set_before_marking)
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


def test_it_fails_if_a_call_enters_the_lock_through_python(monkeypatch):
    def enter_with_a_stack(scene):
        for _ in range(20):
            with contextlib.ExitStack() as stack:
                stack.enter_context(scene.replay.frozen())

    monkeypatch.setitem(ctrl_c.CALLS, "frozen", enter_with_a_stack)
    with pytest.raises(AssertionError, match="frozen left a lock held"):
        ctrl_c.run(2000, seed=0, storages=["shared"], names=["frozen"])
