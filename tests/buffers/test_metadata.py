"""`buffer.metadata` acts as a plain dict does, and no change to it is lost in silence."""

import copy
import dataclasses
import json
import math
import operator
import pickle
import random
import weakref

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.errors import InvalidValueError, StateError, UnsupportedError
from tests.buffers.processes.children import Child, in_child
from tests.engine.gpu.simulated import accelerator

SPEC = {"x": TensorSpec(())}
LIMIT = 32_756


def facts():
    return {"fps": 30, "arm": {"joints": ["b", "a", "c"], "id": None}, "runs": [{"n": 1}, {"n": 2}]}


def described(**options):
    buffer = ReplayBuffer(SPEC, 1, 4, **options)
    buffer.metadata = facts()
    return buffer


@pytest.mark.parametrize("kind", [RingBuffer, ReplayBuffer, DataBuffer, Queue])
def test_every_buffer_starts_with_an_empty_dict(kind):
    buffer = kind(SPEC, 4)
    assert isinstance(buffer.metadata, dict) and buffer.metadata == {}
    assert not buffer.internals.store.state["metadata"].any()
    buffer.metadata["fps"] = 30
    assert json.dumps(buffer.metadata) == '{"fps": 30}'


CHANGES = [
    lambda m: operator.setitem(m, "fps", 30.0),
    lambda m: operator.setitem(m["arm"], "id", {"a": [1]}),
    lambda m: operator.setitem(m["runs"][1], "n", True),
    lambda m: operator.delitem(m, "fps"),
    lambda m: operator.delitem(m["arm"]["joints"], slice(1, None)),
    lambda m: operator.setitem(m["arm"]["joints"], slice(1), "xyz"),
    lambda m: m.update({"a": 1}, b=2),
    lambda m: m["arm"].update([("a", 1)]),
    lambda m: operator.ior(m["arm"], {"a": 1}),
    lambda m: m.setdefault("fps", 1),
    lambda m: m.setdefault("notes", []).append("first"),
    lambda m: m.pop("arm"),
    lambda m: m.pop("arm")["joints"].append("no longer stored"),
    lambda m: m.pop("absent", 5),
    lambda m: m.popitem(),
    lambda m: m.clear(),
    lambda m: m.get("runs").clear(),
    lambda m: m["runs"].pop(0),
    lambda m: m["runs"].insert(1, {}),
    lambda m: m["runs"].remove({"n": 1}),
    lambda m: m["runs"].reverse(),
    lambda m: m["runs"].extend(m["runs"]),
    lambda m: m["arm"]["joints"].sort(key=str.upper, reverse=True),
    lambda m: operator.iadd(m["runs"], [3]),
    lambda m: operator.imul(m["arm"]["joints"], 2),
    lambda m: random.Random(1).shuffle(m["runs"]),
    lambda m: [run.update(seen=True) for run in m["runs"]],
]


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_is_stored_and_does_what_it_does_to_a_plain_dict(change):
    buffer = described()
    plain = facts()
    held = buffer.metadata
    assert change(held) == change(plain)
    assert json.dumps(buffer.metadata) == json.dumps(held) == json.dumps(plain)


def test_a_dict_that_was_read_earlier_keeps_later_changes():
    buffer = described()
    held = buffer.metadata
    joints = held["arm"]["joints"]
    buffer.metadata["runs"].append(3)
    held["fps"] = 10
    joints.append("d")
    assert buffer.metadata == held
    assert (held["runs"][2], held["fps"], held["arm"]["joints"]) == (3, 10, [*"bacd"])


def test_a_change_that_has_no_place_any_more_raises():
    buffer = described()
    held = buffer.metadata
    del buffer.metadata["arm"]
    buffer.metadata["runs"].reverse()
    for stale in (held["arm"], held["arm"]["joints"], held["runs"][0]):
        with pytest.raises(StateError, match="replaced or removed"):
            stale.clear()
    with pytest.raises(UnsupportedError, match="update"):
        buffer.metadata |= {"a": 1}
    buffer.share_memory()
    with pytest.raises(StateError, match="moved"):
        held["fps"] = 1
    assert buffer.metadata == {"fps": 30, "runs": [{"n": 2}, {"n": 1}]}


def test_it_keeps_no_buffer_in_memory_and_still_reaches_a_folder(tmp_path):
    buffer = described()
    held = buffer.metadata
    store = weakref.ref(buffer.internals.store)
    del buffer
    assert store() is None and held == facts()
    with pytest.raises(StateError, match="is gone"):
        held["fps"] = 1
    described(path=tmp_path)
    alfbuf.load(tmp_path).metadata["fps"] = 1
    assert alfbuf.load(tmp_path).metadata == facts() | {"fps": 1}


@dataclasses.dataclass
class Config:
    metadata: dict


@pytest.mark.parametrize(
    "take",
    [
        copy.copy,
        copy.deepcopy,
        lambda m: m.copy(),
        lambda m: m | {},
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: dataclasses.asdict(Config(m))["metadata"],
    ],
)
def test_copies_are_plain(take):
    buffer = described()
    taken = take(buffer.metadata)
    assert taken == facts()
    assert [type(each) for each in (taken, taken["runs"], taken["runs"][0])] == [dict, list, dict]
    taken["runs"][0].clear()
    assert buffer.metadata == facts()


def test_arrays_and_tensors_become_plain_values():
    buffer = described()
    buffer.metadata = {
        "scalars": (np.float32(0.5), np.uint64(2**63), np.bool_(True), np.str_("a")),
        "array": np.array([[1, 2]]),
        "tensor": torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True),
        "limit": -math.inf,
        "text": "\\\udc80é\0",
    }
    expected = {"scalars": [0.5, 2**63, True, "a"], "array": [[1, 2]], "tensor": [1.5]}
    assert repr(buffer.metadata) == repr(expected | {"limit": -math.inf, "text": "\\\udc80é\0"})


def lists(depth):
    return [lists(depth - 1)] if depth else 0


def loop():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [{1, 2}], r"metadata\['a'\]\[0\] is of type set"),
        (lambda: b"bytes", "type bytes"),
        (lambda: np.array([1j]), "type complex"),
        (lambda: np.datetime64(1, "ns"), "datetime64"),
        (lambda: torch.zeros(2, device="meta"), "no plain values"),
        (lambda: {1: "one"}, "the key 1, which is no str"),
        (lambda: lists(32), "more than 32 deep"),
        (loop, "holds itself"),
        (lambda: 10**5000, "cannot hold a number"),
        (lambda: "é" * 20_000, "at most 32,756 bytes"),
        (lambda: range(10**12), "at most"),
        (lambda: np.broadcast_to(0, (10**6, 10**6)), "at most"),
    ],
)
def test_a_value_that_cannot_be_kept_changes_nothing(make, message):
    buffer = described()
    held = buffer.metadata
    with pytest.raises(InvalidValueError, match=message):
        held.update(fps=1, a=make())
    with pytest.raises(InvalidValueError, match=message):
        buffer.metadata = {"a": make()}
    assert buffer.metadata == held == facts()


def test_the_limits_can_be_reached():
    buffer = described()
    buffer.metadata = {"a": lists(31)}
    assert buffer.metadata == {"a": lists(31)}
    text = "x" * (LIMIT - len('{"a":""}'))
    buffer.metadata = {"a": text}
    with pytest.raises(InvalidValueError, match="at most"):
        buffer.metadata["a"] += "x"
    with pytest.raises(InvalidValueError, match="must be a dict"):
        buffer.metadata = [("a", 1)]
    assert buffer.metadata == {"a": text}


@pytest.mark.parametrize("is_folder", [False, True])
def test_processes_lose_none_of_each_others_changes(tmp_path, is_folder):
    buffer = described(allow_multiprocess=True, path=tmp_path if is_folder else None)
    held = buffer.metadata
    count = 10 if is_folder else 100

    def change(name):
        for number in range(count):
            held["arm"][f"{name}{number}"] = number
            held["runs"].append(name)

    with Child(change, "a") as first, Child(change, "b") as second:
        first.result()
        second.result()
    added = {f"{name}{number}": number for name in "ab" for number in range(count)}
    assert buffer.metadata["arm"] == facts()["arm"] | added
    assert sorted(buffer.metadata["runs"][2:]) == ["a"] * count + ["b"] * count


def test_a_child_cannot_change_a_copy_that_its_parent_would_never_see():
    buffer = described()
    assert in_child(lambda: buffer.metadata) == facts()
    for change in (buffer.metadata["runs"].clear, lambda: setattr(buffer, "metadata", {})):
        with pytest.raises(StateError, match="only a copy"):
            in_child(change)


def test_it_follows_a_buffer_to_a_device_and_never_waits_for_that():
    buffer = described()
    with accelerator() as gpu:
        buffer.to(gpu.device).add_batch({"x": torch.ones(1, device=gpu.device)})
        gpu.reads = 0
        buffer.metadata["fps"] = 5
        assert gpu.reads == 0
        buffer.metadata["mean"] = torch.ones(2, device=gpu.device)
        other = ReplayBuffer(SPEC, 1, 4, device=gpu.device)
        other.load_state_dict({k: v.to(gpu.device) for k, v in buffer.state_dict().items()})
        for each in (other, copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
            assert each.metadata == facts() | {"fps": 5, "mean": [1, 1]}
        assert buffer.cpu().metadata == other.metadata
