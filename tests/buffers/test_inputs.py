"""What a write accepts, and that a refused one names its cause and changes nothing."""

import math

import numpy as np
import pytest
import torch

from alfbuf import DataBuffer, ReplayBuffer, RingBuffer, TensorSpec, nest
from alfbuf.errors import (
    AlfbufError,
    DTypeError,
    FieldError,
    InvalidValueError,
    OutOfRangeError,
    ShapeError,
    StructureError,
    UnsupportedError,
)
from alfbuf.replay import Prioritized

pytestmark = pytest.mark.usefixtures("engine_name")

FLAG = TensorSpec((), torch.bool)
SPEC = {
    "observation": {"joints": (TensorSpec((3,)), TensorSpec((), torch.uint8))},
    "terminated": FLAG,
    "truncated": FLAG,
    "value": TensorSpec((), torch.int64),
}
FIRST = "observation.joints.0"
SECOND = "observation.joints.1"


def good(*outer):
    return nest.map_structure(lambda spec: spec.zeros(outer), SPEC) | {
        "value": torch.full(outer, 7)
    }


def full_buffer(layout="next_step"):
    """Full, so that a write which began would have cost the oldest steps."""
    buffer = ReplayBuffer(SPEC, 2, 3, episodes=layout, selector=Prioritized())
    buffer.extend(good(2, 4) | {"value": torch.arange(8).view(2, 4)})
    return buffer


def assert_refused(buffer, call, error, message):
    before = {key: tensor.clone() for key, tensor in buffer.state_dict().items()}
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, AlfbufError)
    torch.testing.assert_close(dict(buffer.state_dict()), before, rtol=0, atol=0)


def replacing(path, make):
    return lambda outer: nest.set_field(good(*outer), path, make(outer))


BAD_BATCHES = {
    "a missing key": (
        lambda outer: {key: leaf for key, leaf in good(*outer).items() if key != "value"},
        StructureError,
        "value",
    ),
    "an extra key": (lambda outer: good(*outer) | {"speed": 1}, StructureError, "speed"),
    "a short tuple": (
        replacing("observation.joints", lambda outer: (torch.zeros(*outer, 3),)),
        StructureError,
        "observation.joints",
    ),
    "a leaf for a dict": (replacing("observation", torch.zeros), StructureError, "observation"),
    "a dict for a leaf": (replacing("value", lambda _: {"a": 1}), StructureError, "value"),
    "a wrong size": (
        replacing(FIRST, lambda outer: torch.zeros(*outer, 4)),
        ShapeError,
        rf"{FIRST}.*3,?\).*4,?\)",
    ),
    "a size that broadcasts": (replacing(FIRST, lambda o: np.zeros((*o, 1))), ShapeError, FIRST),
    "an extra axis": (replacing("value", lambda o: np.zeros((*o, 2), int)), ShapeError, "value"),
    "a ragged list": (replacing(FIRST, lambda _: [[1, 2, 3], [1]]), ShapeError, FIRST),
    "two extra axes": (
        replacing("value", lambda o: np.zeros((*o, 1, 1), int)),
        ShapeError,
        "value",
    ),
    "an axis after a vector": (replacing(FIRST, lambda o: np.zeros((*o, 3, 1))), ShapeError, FIRST),
    "a fraction for int": (
        replacing("value", lambda outer: torch.full(outer, 0.5)),
        DTypeError,
        "value.*int64.*float32.*0.5",
    ),
    "NaN for int": (replacing("value", lambda o: np.full(o, math.nan)), DTypeError, "value.*nan"),
    "inf for int": (replacing("value", lambda o: np.full(o, math.inf)), DTypeError, "value.*inf"),
    "a float past int64": (replacing("value", lambda o: np.full(o, 2.0**63)), DTypeError, "value"),
    "2 for bool": (replacing("truncated", lambda o: np.full(o, 2)), DTypeError, "truncated.*2"),
    "0.5 for bool": (replacing("truncated", lambda o: np.full(o, 0.5)), DTypeError, "truncated"),
    "a field given twice": (
        lambda outer: good(*outer) | {FIRST: torch.zeros(*outer, 3)},
        StructureError,
        f"{FIRST}.*twice",
    ),
    "a tuple for a dict": (lambda outer: tuple(good(*outer).values()), StructureError, "a dict"),
    "complex for float": (replacing(FIRST, lambda o: np.full((*o, 3), 1j)), DTypeError, FIRST),
    "too large": (replacing(SECOND, lambda o: np.full(o, 256)), DTypeError, f"{SECOND}.*256"),
    "negative": (replacing(SECOND, lambda o: torch.full(o, -1)), DTypeError, f"{SECOND}.*-1"),
    "past int64": (replacing("value", lambda o: np.full(o, 2**63, "u8")), DTypeError, "value"),
    "past 64 bits": (replacing("value", lambda o: np.full(o, 2**70).tolist()), DTypeError, "value"),
    "text": (replacing("value", lambda outer: np.full(outer, "1")), DTypeError, "value"),
    "None": (replacing("value", lambda _: None), DTypeError, "value"),
}
WRITES = {
    "enqueue": ((2,), RingBuffer.enqueue),
    "extend": ((2, 2), RingBuffer.extend),
    "add_batch": ((2,), ReplayBuffer.add_batch),
    "add": ((), ReplayBuffer.add),
    "add_episode": ((2,), ReplayBuffer.add_episode),
}


@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_a_bad_field_is_named_and_changes_nothing(fault):
    make, error, message = BAD_BATCHES[fault]
    buffer = full_buffer()
    for outer, write in WRITES.values():
        assert_refused(buffer, lambda: write(buffer, make(outer)), error, message)  # noqa: B023
    items = DataBuffer(SPEC, 2)
    items.add_batch(good(2))
    assert_refused(items, lambda: items.add_batch(make((2,))), error, message)
    assert_refused(items, lambda: items.set_field(None, 0, [0, 1], make((2,))), error, message)


def test_the_same_writes_succeed_without_a_fault():
    for outer, write in WRITES.values():
        buffer = full_buffer()
        write(buffer, good(*outer))
        assert buffer.gather_all()[0]["value"][0, -1] == 7


def test_leaves_must_agree_on_their_outer_sizes():
    buffer = full_buffer()
    long = torch.zeros(2, 3, dtype=torch.int64)
    assert_refused(buffer, lambda: buffer.enqueue(good(3)), ShapeError, r"\(2, 3\).*\(3, 3\)")
    assert_refused(buffer, lambda: buffer.enqueue(good(2), [1]), ShapeError, FIRST)
    assert_refused(buffer, lambda: buffer.enqueue(good(2) | {"value": 1}), ShapeError, "value")
    assert_refused(buffer, lambda: buffer.extend(good(2, 2) | {"value": long}), ShapeError, "value")


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([0, 2], OutOfRangeError, "env_ids.*2"),
        ([-1, 0], OutOfRangeError, "env_ids.*-1"),
        ([0, 2**40], OutOfRangeError, "env_ids"),
        ([1, 1], InvalidValueError, "env_ids: 1 .*more than once"),
        ([0.0, 1.0], DTypeError, "env_ids"),
        ([False, True], DTypeError, "env_ids"),
        ([[0, 1]], ShapeError, "env_ids"),
    ],
)
def test_bad_env_ids_are_named_and_change_nothing(form, ids, error, message):
    buffer = full_buffer()
    ids = form(ids)
    for call in [
        lambda: buffer.enqueue(good(2), ids),
        lambda: buffer.extend(good(2, 1), ids),
        lambda: buffer.add_batch(good(2), ids),
        lambda: buffer.dequeue(ids),
        lambda: buffer.remove_up_to(1, ids),
        lambda: buffer.clear(ids),
        lambda: buffer.end_episodes(ids),
    ]:
        assert_refused(buffer, call, error, message)


@pytest.mark.parametrize("env_id", [2, -1, 2**70, 0.0, True, None])
def test_a_bad_single_env_id_is_refused(env_id):
    buffer = full_buffer()
    assert_refused(buffer, lambda: buffer.add(good(), env_id), InvalidValueError, "env_id")
    assert_refused(buffer, lambda: buffer.add_episode(good(1), env_id), InvalidValueError, "env_id")


@pytest.mark.parametrize(
    ("priorities", "message"),
    [
        ([9, math.nan], "priorities.*nan"),
        ([math.nan, 9], "priorities.*nan"),
        ([9, math.inf], "priorities.*inf"),
        ([9, -1], "priorities.*-1"),
        ([9, 9, 9], r"priorities.*\(2,\).*\(3,\)"),
        ([[9, 9], [9, 9]], "priorities.*shape"),
        (["a", "b"], "priorities"),
    ],
)
def test_bad_priorities_are_named_and_change_nothing(priorities, message):
    buffer = full_buffer()
    for call in [
        lambda: buffer.update_priority([0, 1], [2, 3], priorities),
        lambda: buffer.add_batch(good(2), priorities=priorities),
        lambda: buffer.add_episode(good(2), priorities=priorities),
    ]:
        assert_refused(buffer, call, InvalidValueError, message)


def test_priorities_need_a_selector_that_uses_them():
    buffer = ReplayBuffer(SPEC, 2)
    buffer.add_batch(good(2))
    for call in [
        lambda: buffer.update_priority(0, 0, 1.0),
        lambda: buffer.add_batch(good(2), priorities=[1, 1]),
    ]:
        assert_refused(buffer, call, UnsupportedError, "Prioritized")


@pytest.mark.parametrize(
    ("env_ids", "positions", "error", "message"),
    [
        ([0, 2], [2, 2], OutOfRangeError, "env_ids.*2"),
        ([0, -1], [2, 2], OutOfRangeError, "env_ids.*-1"),
        ([0, 1], [2, 4], OutOfRangeError, "position 4 of env 1"),
        ([0, 1], [2, -1], OutOfRangeError, "position -1 of env 1"),
        ([0, 1], [2.0, 2.0], DTypeError, "positions"),
        ([0, 1, 0], [2, 2], ShapeError, "broadcast"),
    ],
)
def test_bad_handles_are_named_and_change_nothing(env_ids, positions, error, message):
    buffer = full_buffer()
    for call in [
        lambda: buffer.get_field("value", env_ids, positions),
        lambda: buffer.set_field("value", env_ids, positions, [9, 9]),
        lambda: buffer.update_priority(env_ids, positions, [9, 9]),
        lambda: buffer.get_episode_begin_position(positions, env_ids),
        lambda: buffer.steps_to_episode_end(positions, env_ids),
    ]:
        assert_refused(buffer, call, error, message)


def test_set_field_refuses_unknown_paths_and_flags():
    buffer = full_buffer()
    assert_refused(buffer, lambda: buffer.set_field("vlaue", 0, 2, 1), FieldError, "vlaue")
    for path, value in [("terminated", True), ("truncated", True), (None, good())]:
        call = lambda: buffer.set_field(path, 0, 2, value)  # noqa: B023, E731
        assert_refused(buffer, call, InvalidValueError, "episodes end")


def test_same_step_needs_a_sound_final_observation_where_a_flag_is_set():
    buffer = full_buffer("same_step")
    ending = good(2) | {"truncated": np.array([False, True])}
    one = good()["observation"]
    wrong = {"joints": (np.zeros(4), 0)}
    for final, message in [
        (None, r"envs \[1\].*final_observation"),
        ([one, None], r"final_observation.*envs \[1\]"),
        ([one], "final_observation.*2 envs"),
        ([None, wrong], f"final_observation.*{FIRST}"),
        (one, f"final_observation.*{FIRST}"),
    ]:
        call = lambda: buffer.add_batch(ending, final_observation=final)  # noqa: B023, E731
        assert_refused(buffer, call, InvalidValueError, message)
    assert_refused(buffer, lambda: buffer.enqueue(ending), InvalidValueError, "final_observation")
    assert_refused(buffer, lambda: buffer.add_episode(ending), InvalidValueError, "final_obs")
    buffer.add_batch(ending, final_observation=["not read", one])
    assert buffer.get_current_position().tolist() == [5, 6]


@pytest.mark.parametrize(("layout", "truncated"), [("same_step", False), ("next_step", True)])
def test_add_episode_never_turns_the_last_step_into_a_final_row(layout, truncated):
    buffer = full_buffer(layout)
    steps = good(2) | {"truncated": np.array([False, truncated])}
    assert_refused(
        buffer, lambda: buffer.add_episode(steps), InvalidValueError, "final_observation"
    )


def test_add_episode_takes_exactly_one_episode():
    buffer = full_buffer()
    two = good(3) | {"terminated": np.array([True, False, True])}
    assert_refused(buffer, lambda: buffer.add_episode(two), InvalidValueError, "row 0 of 3")
    assert_refused(buffer, lambda: buffer.add_episode(good(0)), InvalidValueError, "at least one")


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.uint8, [255, 0]),
        (torch.int8, [-128, 127]),
        (torch.uint16, [65535, 1]),
        (torch.int64, [2**53 + 1, -(2**63)]),
        (torch.uint64, [2**64 - 1, 2**63]),
        (torch.bool, [True, False]),
        (torch.float16, [65504.0, 2**-24]),
        (torch.bfloat16, [2.0**127, -1.0078125]),
        (torch.float64, [0.1, -math.inf]),
        (torch.complex64, [1 + 2j, -1j]),
    ],
)
def test_values_and_dtypes_come_back_exactly(dtype, values):
    buffer = ReplayBuffer(TensorSpec((2,), dtype), 1)
    buffer.add(torch.tensor(values, dtype=dtype))
    buffer.add(values)
    for found in [buffer.get_batch(2)[0], buffer.gather_all()[0][0], buffer.dequeue(n=2)[0]]:
        assert (found.dtype, found.tolist()) == (dtype, [values, values])


REAL = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
WHOLE = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("stored", [*WHOLE, *REAL])
def test_conversions_give_what_torch_gives(stored):
    for given in [torch.bool, *WHOLE, *(REAL if stored.is_floating_point else [])]:
        values = torch.tensor([0, 1, 100.3, 127]).to(given)
        if given.is_floating_point:
            large = 6e4 if stored is torch.float16 else 1e30
            extremes = torch.tensor([-0.1, large, math.nan, -math.inf], dtype=float)
            values = torch.cat([values, extremes.to(given)])
        buffer = DataBuffer(TensorSpec((), stored), 16)
        buffer.add_batch(values)
        buffer.add_batch(values if given is torch.bfloat16 else values.numpy())
        wanted = values.to(stored).repeat(2)
        torch.testing.assert_close(buffer.get_all(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("stored", "given", "too_large", "largest"),
    [
        ("float16", "float32", 1e5, 65504),
        ("float16", "float64", -65520, -65504),
        ("float16", "int32", 70_000, 65504),
        ("bfloat16", "float32", 3.4e38, 2.0**127),
        ("float32", "float64", 1e39, 2.0**127),
        ("complex64", "complex128", 1e39j, 2.0**127 * 1j),
    ],
)
@pytest.mark.parametrize("container", [np.asarray, torch.from_numpy, np.ndarray.tolist])
def test_a_number_that_would_become_infinite_is_refused(
    stored, given, too_large, largest, container
):
    buffer = DataBuffer({"speed": TensorSpec((), stored)}, 64)
    buffer.add_batch({"speed": container(np.array([largest], given))})
    values = container(np.array([1] * 40 + [too_large], given))
    with pytest.raises(DTypeError, match=f"'speed'.* does not fit {stored}"):
        buffer.add_batch({"speed": values})
    with pytest.raises(DTypeError, match=f"does not fit {stored}"):
        buffer.set_field("speed", 0, [0], values[-1:])
    assert buffer.get_all()["speed"].tolist() == [largest]


def test_so_is_one_in_a_tensor_on_a_device(storage_on_tensors):
    buffer = DataBuffer(TensorSpec((), "float16"), 4)
    with pytest.raises(DTypeError, match="does not fit float16"):
        buffer.add_batch(torch.tensor([1e5]))
    assert not len(buffer)


GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
VIEWS = {
    "transposed": lambda: torch.tensor(GRID.T.copy()).T,
    "expanded": lambda: torch.tensor(GRID[:1]).expand(2, 3),
    "offset": lambda: torch.arange(9.0)[3:].view(2, 3),
    "lazily negated": lambda: torch._neg_view(torch.tensor(GRID)),
    "a parameter": lambda: torch.nn.Parameter(torch.tensor(GRID)),
    "reversed": lambda: GRID[::-1, ::-1],
    "column-major": lambda: np.asfortranarray(GRID),
    "read-only": lambda: np.broadcast_to(GRID[0], (2, 3)),
    "big-endian": lambda: GRID.astype(">f4"),
    "unaligned": lambda: np.frombuffer(b"." + GRID.tobytes(), "f4", offset=1).reshape(2, 3),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_read_by_value(view):
    buffer = RingBuffer(TensorSpec((3,)), 2)
    values = VIEWS[view]()
    buffer.enqueue(values)
    assert buffer.dequeue()[:, 0].tolist() == values.tolist()


def test_key_order_never_matters():
    buffer = DataBuffer({"a": TensorSpec(()), "b": TensorSpec(())}, 2)
    buffer.add_batch({"b": torch.tensor([2.0]), "a": torch.tensor([1.0])})
    assert {key: leaf.item() for key, leaf in buffer.get_all().items()} == {"a": 1, "b": 2}


def test_inputs_and_outputs_are_copies_without_a_graph():
    buffer = ReplayBuffer(TensorSpec(()), 1, selector=Prioritized())
    value = torch.ones(1, requires_grad=True) * 2
    buffer.add_batch(value, priorities=value)
    buffer.add_batch(value)
    buffer.set_field(None, 0, [0], value)
    buffer.update_priority(0, [0], value)
    value.detach().zero_()
    buffer.get_batch(4)[0].zero_()
    buffer.get_current_position().zero_()
    batch, info = buffer.get_batch(4)
    assert batch.tolist() == [2] * 4 and len(buffer) == 2
    tensors = [batch, info.probabilities, info.importance_weights, *buffer.state_dict().values()]
    assert not any(tensor.requires_grad for tensor in tensors)
