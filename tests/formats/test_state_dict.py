"""State dicts that do not fit, ALF's, and loads that are cut short."""

import pytest
import torch

from alfbuf import DataBuffer, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.errors import FormatError
from alfbuf.replay import SamplesPerInsert, Uniform
from alfbuf.store import snapshots
from tests.buffers.processes.children import die, in_child
from tests.formats.samples import NUMBER, Agent, contents, make, unchanged, write

pytestmark = pytest.mark.usefixtures("engine_name")


def cursors(*values):
    return torch.tensor(values)[:, None]


DAMAGE = {
    "newer": ("state|version", torch.tensor(99), "newer release"),
    "no version": ("state|version", torch.tensor(0), "no valid format version"),
    "missing": ("data|type", None, r"lacks \['data\|type'\]"),
    "extra": ("data|more", torch.zeros(1, 4), r"extra \['data\|more'\]"),
    "shape": ("data|type", torch.zeros(1, 5, dtype=torch.int64), r"shape \(1, 5\)"),
    "dtype": ("data|type", torch.zeros(1, 4), "got torch.float32"),
    "no tensor": ("data|type", [[1, 2, 3, 4]], "dense tensor"),
    "no values": ("data|type", torch.zeros(1, 4, dtype=torch.int64, device="meta"), "values"),
    "backwards": ("state|cursors", cursors(7, 6, 2, 3, 0), "cursors of env 0"),
    "overfull": ("state|cursors", cursors(0, 6, 2, 3, 0), "cursors of env 0"),
    "negative": ("state|cursors", cursors(-1, 2, 1, 0, 0), "cursors of env 0"),
    "phase": ("state|cursors", cursors(2, 6, 2, 3, 9), "cursors of env 0"),
    "episodes": ("state|episode_starts", torch.full((1, 4), 99), "episode index"),
    "layout": ("state|episode_layout", torch.tensor(0), "another episode layout"),
    "priorities": ("state|priorities", torch.full((1, 4), torch.nan).double(), "priorities"),
    "limiter": ("state|drawn", torch.tensor(-1), "anchors drawn"),
}


@pytest.mark.parametrize(("key", "value", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_state_that_does_not_fit_changes_nothing(key, value, cause):
    limiter = SamplesPerInsert(1, 0, 100)
    state = Agent(make(ReplayBuffer, range(6), limiter=limiter)).state_dict()
    state[f"memory.replay.{key}"] = value
    state = {key: value for key, value in state.items() if value is not None}
    agent = Agent(make(ReplayBuffer, [9], limiter=limiter))
    for strict in (True, False):
        with unchanged(agent.buffer), pytest.raises(FormatError, match=cause):
            agent.load_state_dict(state, strict=strict)


def test_other_parts_are_named():
    with pytest.raises(FormatError, match=r"other parts.*priorities"):
        make(ReplayBuffer).load_state_dict(make(ReplayBuffer, selector=Uniform()).state_dict())


def test_a_load_replaces_what_samplers_had_cached():
    buffer = make(ReplayBuffer, range(4))
    other = make(ReplayBuffer, range(10, 14))
    other.update_priority(0, [0, 1, 2, 3], [0, 0, 3, 0])
    buffer.get_batch(1)
    buffer.load_state_dict(other.state_dict())
    assert buffer.get_batch(20)[0]["type"].tolist() == [12] * 20


def test_a_handle_from_beyond_the_loaded_state_is_skipped():
    buffer = make(ReplayBuffer, range(10))
    _, info = buffer.get_batch(4)
    buffer.load_state_dict(make(ReplayBuffer, [1]).state_dict())
    with unchanged(buffer):
        buffer.update_priority(info.env_ids, info.positions, torch.full((4,), 5))


def test_a_killed_load_leaves_the_buffer_empty_and_usable():
    buffer = make(ReplayBuffer, range(6), allow_multiprocess=True)
    state = make(ReplayBuffer, range(10, 13)).state_dict()

    def load():
        copy_into = snapshots.copy_into
        calls = iter(range(5, -1, -1))
        snapshots.copy_into = lambda *arrays: copy_into(*arrays) if next(calls) else die()
        buffer.load_state_dict(state)

    with pytest.raises(EOFError):
        in_child(load)
    assert contents(buffer) == []
    write(buffer, 7)
    assert buffer.get_batch(3)[0]["type"].tolist() == [7] * 3


def alf_state(size, position, **leaves):
    state = {"_current_size": size, "_current_pos": position} | leaves
    return {f"0.{key}": torch.tensor(value) for key, value in state.items()}


def test_alfs_ring_buffer():
    model = torch.nn.Sequential(RingBuffer({"o": {"x": NUMBER}, "r": (TensorSpec(()),)}, 2, 3))
    leaves = {"o|x": [[3, 4, 2], [10, 0, 0]], "r|0": [[0.5, 1.5, 2.5], [9.0, 0.0, 0.0]]}
    model.load_state_dict(alf_state([3, 1], [5, 1], **leaves))
    assert model[0].get_current_position().tolist() == [5, 1]
    first = model[0].dequeue([0], 3)
    second = model[0].dequeue([1])
    assert (first["o"]["x"].tolist(), first["r"][0].tolist()) == ([[2, 3, 4]], [[2.5, 0.5, 1.5]])
    assert (second["o"]["x"].tolist(), len(model[0])) == ([[10]], 0)


@pytest.mark.parametrize("position", [1, 4, 7])
def test_alfs_data_buffer_with_a_bare_spec(position):
    model = torch.nn.Sequential(DataBuffer(NUMBER, 3))
    model.load_state_dict(alf_state([3], [position], _buffer0=[[3, 1, 2]]))
    assert model[0].get_all().tolist() == [1, 2, 3]
    model[0].add_batch([4])
    assert model[0].get_all().tolist() == [2, 3, 4]


@pytest.mark.parametrize(("size", "position"), [([4], [9]), ([-1], [1]), ([1], [-1]), ([1.0], [1])])
def test_alfs_cursors_are_checked(size, position):
    model = torch.nn.Sequential(DataBuffer(NUMBER, 3))
    with unchanged(model), pytest.raises(FormatError, match=r"cursors|_current_size"):
        model.load_state_dict(alf_state(size, position, _buffer0=[[3, 1, 2]]))
