"""A user's selector, through the public interface alone."""

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.errors import AlfbufError, InvalidValueError, NotEnoughDataError, UnsupportedError
from alfbuf.replay import NStep, Prioritized, Recent, SamplesPerInsert, Selector, Slot
from tests.buffers.processes.children import in_child
from tests.faults import REAL, STEP, steps

pytestmark = pytest.mark.usefixtures("engine_name")


class LeastDrawn(Selector):
    def slots(self):
        return {"draws": Slot(TensorSpec((), torch.int32), per_row=True, initial=1)}

    def draw(self, anchors, size, rng):
        env_ids, positions = anchors.all()
        rows = env_ids, positions % anchors.max_length
        chosen = np.resize(anchors.state["draws"][rows].argsort(kind="stable"), size)
        np.add.at(anchors.state["draws"], (rows[0][chosen], rows[1][chosen]), 1)
        return env_ids[chosen], positions[chosen], np.ones(size)


class Giving(Selector):
    correction = 1

    def __init__(self, function):
        self.function = function

    def draw(self, anchors, size, rng):
        return self.function(anchors, size, rng)


def drawn(buffer, size=2):
    return buffer.get_batch(size)[0].tolist()


@pytest.mark.parametrize("home", ["private", "shared", "disk"])
def test_its_state_is_shared_saved_and_renewed_with_the_rows(home, tmp_path):
    place = {
        "private": {},
        "shared": {"allow_multiprocess": True},
        "disk": {"path": tmp_path / "a"},
    }
    buffer = ReplayBuffer(REAL, 1, 6, selector=LeastDrawn(), **place[home])
    buffer.extend([[0, 1, 2, 3, 4, 5]])
    assert (drawn(buffer) if home == "private" else in_child(drawn, buffer)) == [0, 1]

    buffer.save(tmp_path / "saved")
    other = ReplayBuffer(REAL, 1, 6, selector=LeastDrawn())
    other.load_state_dict(buffer.state_dict())
    assert drawn(other) == drawn(alfbuf.load(tmp_path / "saved", selector=LeastDrawn())) == [2, 3]
    with pytest.raises(InvalidValueError, match="pass selector="):
        alfbuf.load(tmp_path / "saved")

    if home == "disk":
        del buffer
        buffer = alfbuf.load(tmp_path / "a", selector=LeastDrawn())
    buffer.add(6)  # in the slot of a row that was drawn
    assert drawn(buffer, 6) == [2, 3, 4, 5, 6, 1]


def test_it_sees_only_valid_anchors_of_its_group():
    def by_rank(anchors, size, rng):
        assert anchors.count == size == 5
        ranked = anchors.at(np.arange(size))
        listed = anchors.all()
        assert sorted(zip(*ranked, strict=True)) == [*zip(*listed, strict=True)]
        return *listed, [0.1, 0.2, 0.4, 0.2, 0.1]

    buffer = ReplayBuffer(
        STEP, 2, 6, episodes="same_step", selector=Giving(by_rank), transforms=[NStep(1, 1)]
    )
    for env in (0, 1, 0, 1):
        buffer.add_episode(steps([1.0, 2.0, 3.0, 4.0, 5.0]), env, final_observation=6.0)
    batch, info = buffer.get_batch(5, groups=2)
    assert info.env_ids.tolist() == [[0] * 5, [1] * 5]
    assert batch["next_observation"].tolist() == [[2, 3, 4, 5, 6]] * 2
    assert info.importance_weights.tolist() == [[1, 0.5, 0.25, 0.5, 1]] * 2


def test_it_is_given_priorities_if_it_asks():
    class Greedy(Selector):
        takes_priorities = True

        def mass(self, anchors):
            return anchors.state["priorities"][anchors.all()].sum()

        def draw(self, anchors, size, rng):
            return [0], [anchors.state["priorities"][0].argmax()], [1]

    buffer = ReplayBuffer(REAL, 1, 4, selector=Greedy())
    buffer.add(10, priorities=0)
    assert not buffer.can_sample()
    with pytest.raises(NotEnoughDataError, match="weight of 0"):
        buffer.get_batch(1)
    buffer.add(11, priorities=2)
    assert drawn(buffer, 1) == [11]
    buffer.update_priority([0], [0], [3])
    assert drawn(buffer, 1) == [10]
    with pytest.raises(UnsupportedError, match="priorities"):
        ReplayBuffer(REAL, 1, selector=LeastDrawn()).add(0, priorities=1)


def test_a_draw_that_the_limiter_holds_back_never_reaches_it():
    buffer = ReplayBuffer(REAL, 1, 8, selector=LeastDrawn(), limiter=SamplesPerInsert(1, 4, 2))
    buffer.extend([[0, 1, 2, 3]])
    assert drawn(buffer) == [0, 1]
    with pytest.raises(TimeoutError):
        buffer.get_batch(2, timeout=0)
    buffer.extend([[4, 5]])
    assert drawn(buffer) == [2, 3]


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        (([0], [1], [1]), "not a valid anchor"),
        (([0], [-1], [1]), "not a valid anchor"),
        (([1], [0], [1]), "env that is not in"),
        (([0], [0], [0]), "probability"),
        (([0], [0], [np.nan]), "probability"),
        (([0, 0], [0, 0], [1, 1]), "expected shape"),
        (([0], [0.5], [1]), "positions"),
        (None, "draw must give"),
    ],
)
def test_a_wrong_draw_is_refused(result, fault):
    buffer = ReplayBuffer(REAL, 1, selector=Giving(lambda *_: result))
    buffer.add(0)
    with pytest.raises(InvalidValueError, match=fault):
        buffer.get_batch(1)


def test_recent_takes_only_a_built_in_base():
    with pytest.raises(InvalidValueError, match="alfbuf's own"):
        Recent(1, 0.5, LeastDrawn())


class Keeping(Giving):
    def __init__(self, slots, function=None, takes_priorities=False):
        super().__init__(function)
        self.kept = slots
        self.takes_priorities = takes_priorities

    def slots(self):
        return self.kept


def test_its_correction_can_be_assigned_between_batches():
    class Fixed(Selector):
        def draw(self, anchors, size, rng):
            return [0, 0], [0, 1], [0.2, 0.8]

    buffer = ReplayBuffer(REAL, 1, selector=Fixed())
    buffer.extend([[0, 1]])
    assert buffer.get_batch(2)[1].importance_weights.tolist() == [1, 1]
    buffer.selector.correction = 0.5
    assert buffer.get_batch(2)[1].importance_weights.tolist() == [1, 0.5]


def test_what_it_assigns_to_a_slot_is_kept_and_priorities_are_only_read():
    def in_turn(anchors, size, rng):
        anchors.state["turn"] = anchors.state["turn"] + 2
        anchors.state["turn"] -= 1
        with pytest.raises(KeyError, match="undeclared"):
            anchors.state["undeclared"] = 1
        with pytest.raises(ValueError, match="read-only"):
            anchors.state["priorities"][0] = -1
        return *anchors.at(anchors.state["turn"]), [1]

    selector = Keeping({"turn": Slot(TensorSpec((), torch.int64))}, in_turn, takes_priorities=True)
    buffer = ReplayBuffer(REAL, 1, selector=selector)
    buffer.extend([[10, 11, 12, 13]])
    assert [drawn(buffer, 1) for _ in range(3)] == [[11], [12], [13]]


@pytest.mark.parametrize("rank", [-1, 2, 0.5])
def test_a_rank_that_no_anchor_has_is_refused(rank):
    buffer = ReplayBuffer(REAL, 1, selector=Giving(lambda anchors, *_: (*anchors.at([rank]), [1])))
    buffer.extend([[0, 1]])
    with pytest.raises(AlfbufError, match="ranks"):
        buffer.get_batch(1)


@pytest.mark.parametrize(
    ("name", "dtype", "initial", "fault"),
    [
        ("a.b", torch.int64, 0, "name"),
        (3, torch.int64, 0, "name"),
        ("priorities", torch.int64, 0, "named 'priorities'"),
        ("a", torch.bfloat16, 0, "bfloat16"),
        ("a", torch.int64, np.inf, "cannot hold inf"),
        ("a", torch.int64, 0.5, "cannot hold 0.5"),
        ("a", torch.uint8, 300, "cannot hold 300"),
    ],
)
def test_a_slot_that_cannot_be_kept_as_declared_is_refused(name, dtype, initial, fault):
    selector = Keeping({name: Slot(TensorSpec((), dtype), True, initial)}, takes_priorities=True)
    with pytest.raises(AlfbufError, match=fault):
        ReplayBuffer(REAL, 1, selector=selector)


def test_one_that_is_a_module_is_refused_since_its_weights_would_not_be_saved():
    class Learned(LeastDrawn, torch.nn.Module):
        pass

    with pytest.raises(InvalidValueError, match=r"cannot be an nn\.Module"):
        ReplayBuffer(REAL, 1, selector=Learned())


@pytest.mark.parametrize("method", ["draw", "mass"])
def test_a_built_in_one_refuses_an_override_that_it_would_never_call(method):
    with pytest.raises(UnsupportedError, match="subclass Selector"):
        type("Mine", (Prioritized,), {method: lambda *_: 0})
