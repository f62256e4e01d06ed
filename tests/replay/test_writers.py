"""No transition joins rows that did not follow one another in one env."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest

import alfbuf
from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.errors import StateError
from alfbuf.replay import NStep, Prioritized
from tests.buffers.processes.children import Child, in_child, shared_integers, until
from tests.faults import STEP, contents, each, steps

pytestmark = pytest.mark.usefixtures("engine_name")


def replay(layout="next_step", spec=STEP, **options):
    return ReplayBuffer(spec, 2, 64, episodes=layout, transforms=[NStep(1, 0.9)], **options)


def add(buffer, *observations, terminated=False, env=0):
    """Row by row. Only the last may terminate."""
    rows = steps(observations, terminated)
    for at in range(len(observations)):
        buffer.add({name: leaf[at] for name, leaf in rows.items()}, env)


def transitions(buffer):
    """Without those that terminated, whose next observation does not count."""
    found = []
    for batch, _ in buffer.batches(256, shuffle=False):
        pairs = zip(batch["observation"].tolist(), batch["next_observation"].tolist(), strict=True)
        found += [pair for pair, on in zip(pairs, batch["discount"], strict=True) if on]
    return found


@pytest.mark.parametrize("layout", ["next_step", "same_step", "no_final"])
@pytest.mark.parametrize("is_shared_late", [False, True])
def test_a_new_writer_begins_a_new_episode(layout, is_shared_late):
    buffer = replay(layout, allow_multiprocess=not is_shared_late)
    add(buffer, 10, 11)
    buffer.share_memory()
    in_child(add, buffer, 50, 51)
    in_child(add, buffer, 70, 71)
    assert transitions(buffer) == [(10, 11), (50, 51), (70, 71)]


def test_so_does_one_that_opens_the_folder(tmp_path):
    buffer = replay(path=tmp_path)
    add(buffer, 10, 11)
    in_child(lambda: add(alfbuf.load(tmp_path), 50, 51))
    assert transitions(buffer) == [(10, 11), (50, 51)]


def test_so_does_a_second_opening_in_the_same_process(tmp_path):
    first = replay(path=tmp_path)
    add(first, 10, 11)
    add(replay(path=tmp_path), 50, 51)
    assert transitions(first) == [(10, 11), (50, 51)]


def test_a_new_writer_may_say_that_it_has_the_same_envs():
    buffer = replay(allow_multiprocess=True)
    add(buffer, 10, 11)
    in_child(lambda: (buffer.continue_episodes(), add(buffer, 12)))
    assert transitions(buffer) == [(10, 11), (11, 12)]


def test_two_that_take_turns_raise_and_change_nothing():
    buffer = replay(allow_multiprocess=True)
    add(buffer, 10, 11)
    with Child(add, buffer, 50, 51) as other:
        other.result()
        before = contents(buffer)
        with pytest.raises(StateError, match=rf"process {other.pid} wrote to env 0.*end_episodes"):
            add(buffer, 12)
    assert contents(buffer) == before
    add(buffer, 20, 21, env=1)
    buffer.end_episodes([0])
    add(buffer, 30, 31)
    assert transitions(buffer) == [(10, 11), (50, 51), (30, 31), (20, 21)]


def test_writers_of_whole_episodes_may_take_turns():
    buffer = replay("no_final", allow_multiprocess=True)
    for first in (10, 30):
        add(buffer, first, first + 1, terminated=True)
        in_child(buffer.add_episode, steps([first + 10, first + 11]))
    assert transitions(buffer) == [(10, 11), (20, 21), (30, 31), (40, 41)]


def test_racing_writers_of_long_rows_never_share_an_episode():
    """Rows this large are copied outside the lock."""
    spec = STEP | {"image": TensorSpec((2**15,), "uint8")}
    buffer = ReplayBuffer(spec, 1, 64, episodes="no_final", allow_multiprocess=True)
    refusals = shared_integers(2)

    def write(writer):
        step = {name: leaf.numpy_zeros() for name, leaf in spec.items()}
        while True:
            try:
                buffer.add(step | {"observation": writer})
            except StateError:
                refusals[writer] += 1
                buffer.add_episode(
                    {name: [leaf] for name, leaf in step.items()} | {"observation": [writer]}
                )

    with Child(write, 0), Child(write, 1):
        for seen in range(30):
            until(lambda seen=seen: refusals.sum() > seen)
            rows, info = buffer.gather_all(fields=["observation"])
            changes = np.diff(rows["observation"][0]) != 0
            assert info.is_first[0, 1:][changes].all()


def reloaded(buffer):
    buffer.load_state_dict(buffer.state_dict())
    return buffer


def rolled_back(buffer):
    earlier = replay()
    add(earlier, 1, 2)
    buffer.load_state_dict(earlier.state_dict())
    return buffer


def into_another(buffer):
    other = replay()
    other.load_state_dict(buffer.state_dict())
    return other


def with_an_episode(buffer):
    buffer.add_episode(steps([1, 2]))
    return buffer


def with_a_copy(buffer):
    other = replay()
    add(other, 1, 2)
    buffer.copy_from(other)
    return buffer


CUTS = {
    "load_state_dict": reloaded,
    "an older state_dict": rolled_back,
    "another buffer": into_another,
    "pickle": lambda buffer: pickle.loads(pickle.dumps(buffer)),
    "deepcopy": copy.deepcopy,
    "add_episode": with_an_episode,
    "copy_from": with_a_copy,
}


@each("cut", CUTS)
@pytest.mark.parametrize(
    "rows",
    [[(21, False), (30, False), (31, False)], [(29, True), (21, False), (30, False), (31, False)]],
    ids=["the env went on", "a new env's first step terminates"],
)
def test_a_final_row_whose_episode_was_cut_off_leads_nowhere(cut, rows):
    buffer = replay()
    add(buffer, 19, 20, terminated=True)
    buffer = cut(buffer)
    for observation, terminated in rows:
        add(buffer, observation, terminated=terminated)
    assert set(transitions(buffer)) - {(1, 2), (19, 20)} == {(30, 31)}


def test_nor_does_it_in_one_write_or_from_a_new_writer():
    buffer = replay(allow_multiprocess=True)
    add(buffer, 19, 20, terminated=True)
    rows = {name: [leaf] for name, leaf in steps([29, 21, 30, 31]).items()}
    in_child(buffer.extend, rows | {"terminated": [[1, 0, 0, 0]]}, [0])
    assert transitions(buffer) == [(19, 20), (30, 31)]


@pytest.mark.parametrize(
    ("say", "rows"), [("end_episodes", (30, 31)), ("continue_episodes", (21, 30, 31))]
)
def test_no_row_is_lost_if_the_caller_says_how_the_envs_go_on(say, rows):
    buffer = replay()
    add(buffer, 19, 20, terminated=True)
    getattr(reloaded(buffer), say)()
    add(buffer, *rows)
    assert transitions(buffer) == [(19, 20), (30, 31)]


def test_an_envs_next_row_does_not_follow_a_copied_open_episode():
    buffer = with_a_copy(replay())
    add(buffer, 30, 31)
    assert transitions(buffer) == [(1, 2), (30, 31)]


CHANGES = {
    "add": lambda buffer: add(buffer, 12),
    "add_episode": with_an_episode,
    "copy_from": with_a_copy,
    "update_priority": lambda buffer: buffer.update_priority([0], [0], [2.0]),
    "set_field": lambda buffer: buffer.set_field("reward", 0, 0, 5),
    "dequeue": lambda buffer: buffer.dequeue([0]),
    "clear": lambda buffer: buffer.clear(),
    "drop_episodes": lambda buffer: buffer.drop_episodes(0, 0),
    "end_episodes": lambda buffer: buffer.end_episodes(),
}


@each("change", CHANGES)
def test_a_forked_child_cannot_change_a_buffer_that_is_not_shared(change):
    buffer = replay(selector=Prioritized())
    add(buffer, 10, 11)

    def child():
        assert transitions(buffer) == [(10, 11)]
        with pytest.raises(StateError, match=r"share_memory\(\).*deepcopy"):
            change(buffer)
        change(copy.deepcopy(buffer))

    in_child(child)
    change(buffer)


def filled():
    buffer = replay()
    add(buffer, 10, 11)
    return buffer


def test_nor_can_a_worker_that_was_sent_one_but_a_parent_can_change_what_it_is_given_back():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        buffer = pool.apply(filled)
        with pytest.raises(StateError, match="share_memory"):
            pool.apply(add, (buffer, 12))
    add(buffer, 20, 21)
    assert transitions(buffer) == [(10, 11), (20, 21)]
