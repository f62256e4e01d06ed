"""No state_dict or pickle holds what was removed, and each holds all the rest."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from alfbuf import CompressedSpec, ReplayBuffer, TensorSpec, TextSpec
from tests.faults import FLAG, each

WORD = TensorSpec((8,), "uint8")
SPEC = {
    "plain": WORD,
    "text": TextSpec(),
    "note": TextSpec(),
    "terminated": FLAG,
    "truncated": FLAG,
}


def word(number):
    return f"<{number:06}>"


def as_bytes(text):
    return np.frombuffer(text.encode(), np.uint8).copy()


def make(envs=1, **options):
    return ReplayBuffer(SPEC, envs, 5, episodes="transitions", max_bytes=envs * 90, **options)


def add(buffer, number, env=0, ends=False):
    texts = {"text": word(number), "note": word(number) * (number % 3)}
    flags = {"terminated": ends, "truncated": False}
    buffer.add({"plain": as_bytes(word(number))} | texts | flags, env)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def saved_while_frozen(buffer, what):
    with buffer.frozen():
        return saved(what(buffer))


CHECKPOINTS = {
    "state_dict": lambda buffer: saved(buffer.state_dict()),
    "frozen state_dict": lambda buffer: saved_while_frozen(buffer, ReplayBuffer.state_dict),
    "pickle": pickle.dumps,
    "torch.save": lambda buffer: saved(torch.nn.Sequential(buffer)),
    "frozen torch.save": lambda buffer: saved_while_frozen(buffer, torch.nn.Sequential),
}
REMOVALS = {
    "clear": lambda buffer: buffer.clear(),
    "dequeue": lambda buffer: buffer.dequeue(n=2),
    "drop": lambda buffer: buffer.drop_episodes(0, 0),
}


@each("checkpoint", CHECKPOINTS)
@each("remove", REMOVALS)
@pytest.mark.parametrize("home", ["private", "shared", "disk"])
def test_what_was_removed_is_in_no_checkpoint(checkpoint, remove, home, tmp_path):
    options = {"shared": {"allow_multiprocess": True}, "disk": {"path": tmp_path}}.get(home, {})
    buffer = make(**options)
    add(buffer, 1)
    add(buffer, 2, ends=True)
    remove(buffer)
    add(buffer, 3)
    contents = checkpoint(buffer)
    assert [word(number).encode() in contents for number in (1, 2, 3)] == [False, False, True]
    assert buffer.get_field("text", 0, [2]) == [word(3)]


@each("checkpoint", CHECKPOINTS)
def test_the_first_frame_is_not_kept_as_a_reference_once_all_are_removed(checkpoint):
    frame = as_bytes(word(1) * 64)
    buffer = ReplayBuffer(CompressedSpec(TensorSpec(frame.shape, "uint8"), "lz4"), 1, 4)
    buffer.add(frame)
    buffer.clear()
    assert word(1).encode() not in checkpoint(buffer)


def test_a_checkpoint_without_its_dropped_frames_can_be_read_whole():
    frame = CompressedSpec(TensorSpec((512,), "uint8"), "lz4")
    spec = {"frame": frame, "terminated": FLAG, "truncated": FLAG}
    buffer = ReplayBuffer(spec, 1, 4, episodes="transitions")
    for number in (1, 2, 3):
        buffer.add({"frame": np.full(512, number), "terminated": True, "truncated": False})
    buffer.drop_episodes(0, 1)
    frames = pickle.loads(pickle.dumps(buffer)).gather_all()[0]["frame"]
    assert frames.tolist() == [[[1] * 512, [0] * 512, [3] * 512]]


def through_state_dict(buffer):
    other = make(buffer.num_environments)
    add(other, 999)
    with buffer.frozen():
        other.load_state_dict(buffer.state_dict())
    return other


def readable(buffer):
    """For each env, the numbers of its rows, once every field agrees with them."""
    rows, info = buffer.gather_all()
    found = []
    for env, mask in enumerate(info.mask.tolist()):
        indices = np.flatnonzero(mask)
        numbers = [int(rows["text"][env][index][1:-1]) for index in indices]
        for index, number in zip(indices, numbers, strict=True):
            assert bytes(rows["plain"][env, index].tolist()).decode() == word(number)
            assert rows["note"][env][index] == word(number) * (number % 3)
        found.append(numbers)
    return found


ACTIONS = st.sampled_from(["add", "add", "add", "end", "end", "remove", "drop"])


@settings(max_examples=40)
@given(history=st.lists(st.tuples(ACTIONS, st.integers(0, 2)), min_size=15, max_size=60))
def test_after_any_history_a_copy_has_the_readable_rows_and_no_others(history):
    buffer = make(envs=3)
    for number, (action, env) in enumerate(history):
        if action == "remove":
            buffer.remove_up_to(1, [env])
        elif action != "drop":
            add(buffer, number, env, ends=action == "end")
        elif buffer.has_data([env]):
            buffer.drop_episodes(env, buffer.get_current_position()[env] - 1)
    expected = readable(buffer)
    pickled = pickle.dumps(buffer)
    for other in (pickle.loads(pickled), copy.deepcopy(buffer), through_state_dict(buffer)):
        assert readable(other) == expected
        add(other, 1000)
        assert readable(through_state_dict(other))[0][-1] == 1000
    assert readable(buffer) == expected
    kept = {number for numbers in expected for number in numbers}
    assert {number for number in range(60) if word(number).encode() in pickled} == kept
