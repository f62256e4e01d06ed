"""What is particular to buffers on a GPU: faults, graphs, streams and compiling."""

import copy
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from alfbuf import DataBuffer, ReplayBuffer, TensorSpec, errors, nest
from alfbuf.data import compilable, mix
from alfbuf.feeding import operators
from alfbuf.replay import (
    Chunk,
    EpisodeReturn,
    FrameStack,
    Hindsight,
    Normalize,
    NStep,
    Online,
    Prioritized,
    Recent,
    SamplesPerInsert,
    Transform,
)
from alfbuf.replay.batch_info import INFO_FIELDS
from alfbuf.store.index import CLOSED, CUT, PHASE
from tests.engine.gpu.places import KINDS, use_place
from tests.engine.gpu.test_devices import GOALS, closeness, reached
from tests.replay.helpers import NUMBER, STEP, assert_frequencies, distinct


@pytest.fixture(params=KINDS)
def place(request):
    with use_place(request.param) as found:
        yield found


def prioritized(place, envs=2, **options):
    options = {"selector": Prioritized(1, 1, 0), "episodes": "same_step", "seed": 0} | options
    return ReplayBuffer(STEP, envs, 8, device=place.device, **options)


def step(place, **changes):
    values = {"observation": [1, 2], "reward": [0.0] * 2}
    values |= {"terminated": [False] * 2, "truncated": [False] * 2} | changes
    return {name: torch.tensor(each, device=place.device) for name, each in values.items()}


class Unchanged(Transform):
    def bind(self, read, rows, rng):
        return read


def contents(buffer):
    return {key: tensor.tolist() for key, tensor in buffer.state_dict().items()}


BAD_CALLS = {
    "is not one of|expected ids": lambda add, update, on: add(env_ids=on([0, 2])),
    "more than once": lambda add, update, on: add(env_ids=on([1, 1])),
    "finite and at least 0": lambda add, update, on: add(priorities=on([1, torch.nan])),
    "pass its final_observation": lambda add, update, on: add(truncated=[False, True]),
    "does not fit|not whole": lambda add, update, on: add(observation=[1, 0.5]),
    "is not stored": lambda add, update, on: update(on([0, 1]), on([0, 1]), on([5.0, 5.0])),
    "priorities must be": lambda add, update, on: update(on([0, 1]), on(0), on([5.0, -1.0])),
}


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("cause", BAD_CALLS)
def test_a_bad_call_changes_nothing_and_is_raised_once(place, cause, sync):
    buffer = prioritized(place, sync=sync)

    def add(env_ids=None, priorities=None, **changes):
        buffer.add_batch(step(place, **changes), env_ids, priorities=priorities)

    def on(values):
        return torch.tensor(values, device=place.device)

    add()
    before = contents(buffer)
    if not sync:
        BAD_CALLS[cause](add, buffer.update_priority, on)
        buffer.update_priority(on(7), on(0), on(1.0))  # a later fault does not hide the first
    with pytest.raises(errors.InvalidValueError, match=cause):
        BAD_CALLS[cause](add, buffer.update_priority, on) if sync else buffer.check()
    if not sync:  # A write that is skipped closes the episodes, which the next test looks at.
        before["state|cursors"][PHASE] = contents(buffer)["state|cursors"][PHASE]
        for env, phase in enumerate(before["state|cursors"][PHASE]):
            before["state|episode_starts"][env][1] |= CUT * (phase == CLOSED)
    assert contents(buffer) == before
    buffer.end_episodes()
    add()
    add(terminated=[0.0, 0.0], env_ids=on([1, 0]))
    buffer.update_priority(on([0, 0, 1]), on(1), on([9.0, 3.0, 0.0]))
    assert {*buffer.get_batch(50)[1].probabilities.double().round(decimals=3).tolist()} == {
        0.6,
        0.2,
    }


@pytest.mark.parametrize("layout", ["no_final", "same_step", "next_step"])
@pytest.mark.parametrize("is_looked_at", [False, True])
def test_no_transition_spans_a_write_that_was_skipped(place, layout, is_looked_at):
    buffer = prioritized(place, episodes=layout, sync=False, transforms=[NStep(1, 1)])

    def add(observation, priority=1.0, **flags):
        record = step(place, observation=[observation] * 2, **flags)
        final = record["observation"] if layout == "same_step" else None
        priorities = torch.tensor([1.0, priority], device=place.device)
        buffer.add_batch(record, final_observation=final, priorities=priorities)

    add(0)
    add(1)
    add(2, torch.nan, terminated=[True, True])
    if is_looked_at:
        assert buffer.list_episodes().is_closed.all()
    for observation in [3] * (layout == "next_step") + [50, 51]:
        add(observation)
    batch, _ = buffer.get_batch(100)
    assert distinct(batch["observation"], batch["next_observation"]) == {(0, 1), (50, 51)}
    with pytest.raises(errors.InvalidValueError, match="priorities"):
        buffer.check()


def test_a_fault_stops_no_rollback_and_is_still_raised(place, tmp_path):
    buffer = prioritized(place, sync=False)
    buffer.add_batch(step(place))
    good = buffer.state_dict()
    buffer.update_priority(0, 0, torch.tensor(torch.nan, device=place.device))
    assert "2 of 2 x 8" in repr(buffer)
    buffer.save(tmp_path / "file")
    buffer.load_state_dict(good)
    assert len(copy.deepcopy(buffer)) == 2
    with buffer.frozen(), pytest.raises(errors.InvalidValueError, match="priorities"):
        buffer.check()
    buffer.check()


def test_a_buffer_with_no_anchor_leaves_the_weights_of_a_mix_alone(place):
    empty, filled = (prioritized(place, sync=False) for _ in range(2))
    filled.add_batch(step(place))
    assert mix([empty, filled]).get_batch(4)[1].importance_weights.tolist() == [0, 0, 1, 1]


def test_a_buffer_frees_its_tensors_without_the_garbage_collector(place):
    buffer = prioritized(place, transforms=[Normalize(), NStep(1, 1)])
    for _ in range(2):
        buffer.add_batch(step(place))
    buffer.get_batch(2)
    state = buffer.internals.engine.state
    parts = [
        *map(weakref.ref, [state.constants, state.index, state.priorities, buffer.internals.store])
    ]
    gc.disable()
    try:
        del buffer, state
        assert [part() for part in parts] == [None] * 4
    finally:
        gc.enable()


def test_a_draw_with_no_anchor_is_masked_and_the_next_call_that_reads_back_raises(place):
    buffer = prioritized(place, sync=False, transforms=[NStep(1, 1)])
    batch, info = buffer.get_batch(3)
    assert not any(leaf.any() for leaf in [*batch.values(), info.mask, info.importance_weights])
    with pytest.raises(errors.NotEnoughDataError, match="earlier call"):
        len(buffer)
    assert len(buffer) == 0


FEATURES = {
    "frames": lambda: [FrameStack("observation", 3), Chunk("action", [-1, 0, 3]), NStep(3, 0.9)],
    "returns": lambda: [
        Hindsight(closeness, terminated_fn="keep"),
        EpisodeReturn(0.9),
        Chunk("reward", [0, 2]),
    ],
    "normalize": lambda: [Normalize(), NStep(1, 0.9)],
    "hindsight": lambda: [Hindsight(closeness, terminated_fn=reached), NStep(2, 0.9)],
}


@pytest.mark.parametrize("features", FEATURES)
def test_each_replay_of_a_graph_does_what_the_calls_would(place, features):
    spec = STEP | {"observation": GOALS, "action": NUMBER}
    inputs = nest.map_structure(lambda leaf: leaf.zeros((4,)).to(place.device), spec)
    final = copy.deepcopy(inputs["observation"])
    rng = np.random.default_rng(0)
    graphed, eager = (
        ReplayBuffer(
            *(spec, 4, 16),
            episodes="same_step",
            selector=Recent(6, 0.25, Prioritized()),
            transforms=FEATURES[features](),
            device=place.device,
            seed=0,
            sync=sync,
        )
        for sync in (features == "frames", False)
    )

    def renew(time):
        for leaf in nest.flatten([inputs, final]):
            leaf.copy_(torch.from_numpy(rng.integers(3, size=leaf.shape)))
        inputs["terminated"].fill_(time % 7 == 6), inputs["truncated"].fill_(time % 3 == 2)

    def learn(buffer):
        buffer.add_batch(inputs, final_observation=final)
        batch, info = buffer.get_batch(12)
        buffer.update_priority(info.env_ids, info.positions, info.positions % 3)
        return [batch, [getattr(info, name) for name in INFO_FIELDS]]

    for time in range(6):
        renew(time)
        for buffer in (graphed, eager):
            learn(buffer) if time == 5 else buffer.add_batch(inputs, final_observation=final)
    with place.capture() as graph:
        found = learn(graphed)
    for time in range(6, 30):
        renew(time)
        for buffer in (graphed, eager):
            buffer.selector.beta = time / 30
            buffer.selector.ratio = time % 3 / 4
            buffer.selector.base.alpha = 1 if time > 20 else 0.5
            if time == 15:
                buffer.drop_episodes(0, buffer.get_earliest_position(0))
        graph.replay()
        with place.reading_nothing_back():
            wanted = learn(eager)
        torch.testing.assert_close(found, wanted)
    assert contents(graphed) == contents(eager)


@pytest.mark.parametrize("sync", [True, False])
def test_hindsight_needs_to_know_what_terminates(place, sync):
    buffer = ReplayBuffer(
        *(STEP | {"observation": GOALS}, 1, 16),
        episodes="same_step",
        transforms=[Hindsight(closeness, fraction=1)],
        device=place.device,
        sync=sync,
    )
    step = nest.map_structure(lambda leaf: leaf.zeros(), buffer.data_spec)
    buffer.add(step | {"terminated": True}, final_observation=step["observation"])
    with pytest.raises(errors.InvalidValueError, match='terminated_fn="keep"'):
        buffer.get_batch(4)


def test_a_huge_batch_is_refused(place):
    buffer = prioritized(place)
    buffer.add_batch(step(place))
    with pytest.raises(errors.InvalidValueError, match="batch_size must be at most"):
        buffer.get_batch(2**70)
    for size in (2**50, 2**62):
        with pytest.raises(errors.NoSpaceError, match="smaller batch_size"):
            buffer.get_batch(size)


def test_what_cannot_be_captured_raises_during_the_capture(place):
    buffer = prioritized(place)
    values = step(place)
    buffer.add_batch(values)
    for call in (
        buffer.gather_all,
        lambda: len(buffer),
        lambda: buffer.get_batch(2, 1),  # for the first time
        lambda: buffer.add_batch(values | {"reward": [1, 2]}),
        lambda: buffer.update_priority([0], [0], [1]),
        lambda: setattr(buffer.selector, "alpha", 0.5),
    ):
        with place.capture(), pytest.raises(errors.UnsupportedError, match="CUDA graph"):
            call()
    assert (len(buffer), buffer.selector.alpha) == (2, 1)


def test_many_envs_and_long_rings_are_drawn_from_by_priority(place):
    buffer = ReplayBuffer(NUMBER, 70, 700, selector=Prioritized(1, 1, 0), device=place.device)
    numbers = torch.arange(70 * 900, device=place.device).view(70, 900)
    buffer.extend(numbers)
    buffer.get_batch(1, groups=2)
    chosen = {250: 1, 899: 2, 9 * 900 + 700: 3, 64 * 900 + 200: 4, 69 * 900 + 699: 5}
    priorities = torch.zeros(70 * 900, device=place.device)
    priorities[[*chosen]] = torch.tensor([*chosen.values()], device=place.device).float()
    buffer.update_priority(numbers // 900, numbers % 900, priorities.view(70, 900))
    assert_frequencies(buffer.get_batch(6000)[0].tolist(), chosen)


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "uint64", "complex128"])
@pytest.mark.parametrize("width", [0, 1, 3, 16])
def test_rows_of_any_width_are_copied_from_any_address(place, dtype, width):
    buffer = ReplayBuffer(TensorSpec((width,), dtype), 3, 1, device=place.device)
    values = torch.arange(1 + 3 * width).to(getattr(torch, dtype)).to(place.device)
    buffer.add_batch(values[1:].view(3, width))
    assert buffer.read([0, 1, 2], 0)[0].tolist() == values[1:].view(3, width).tolist()


@pytest.mark.cuda
def test_calls_on_different_streams_happen_in_their_order():
    buffer = ReplayBuffer(NUMBER, 1, 1, device="cuda", sync=False)
    values = torch.arange(20, device="cuda")[:, None]
    drawn = []
    buffer.add_batch(values[0]), buffer.get_batch(1), torch.cuda.synchronize()
    for value in values:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**6)
            buffer.add_batch(value)
        drawn.append(buffer.get_batch(1)[0])
    assert torch.cat(drawn).tolist() == [*range(20)]


def test_compiled_code_adds_and_draws_afresh(place):
    buffer = ReplayBuffer(NUMBER, 1, 1, device=place.device, sync=False)
    view = compilable(buffer)
    values = torch.arange(6, device=place.device)[:, None]

    def add_and_draw(value):
        view.add_batch(value)
        return view.get_batch(2)[0] + 1

    how = {"mode": "reduce-overhead"} if place.device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(add_and_draw, fullgraph=True, **how)
    assert [compiled(value).tolist() for value in values] == [[t + 1] * 2 for t in range(6)]
    assert buffer.get_current_position().tolist() == [6]


@pytest.mark.cuda
def test_it_moves_between_the_host_and_the_gpu():
    buffer = ReplayBuffer(NUMBER, 1, 4, selector=Prioritized(1, 1, 0), sync=False)
    buffer.add(1, priorities=0)
    buffer.cuda().add_batch(torch.tensor([2], device="cuda"))
    assert buffer.device.type == "cuda" and buffer.get_batch(3)[0].tolist() == [2] * 3
    assert buffer.cpu().get_batch(3)[0].tolist() == [2] * 3


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"limiter": SamplesPerInsert(1, 1, 9)}, "a limiter"),
        ({"selector": Online()}, "Online draws on the host"),
        ({"transforms": [Unchanged()]}, "Unchanged works on the host"),
    ],
)
def test_parts_that_need_the_host_are_refused_without_sync_and_work_with_it(place, parts, cause):
    with pytest.raises(errors.UnsupportedError, match=cause):
        prioritized(place, sync=False, **parts)
    buffer = prioritized(place, **parts)
    buffer.add_batch(step(place))
    assert {*buffer.get_batch(2)[0]["observation"].tolist()} <= {1, 2}


def test_a_graph_that_was_captured_before_a_load_starts_new_episodes_after_it(place):
    buffer = prioritized(place, episodes="next_step", sync=False, transforms=[NStep(2, 1)])
    record = step(place)
    buffer.add_batch(record)
    with place.capture() as graph:
        buffer.add_batch(record)
    graph.replay()
    state = buffer.state_dict()
    for goes_on, begins in ((False, [0, 2]), (True, [0])):
        buffer.load_state_dict(state)
        if goes_on:
            buffer.continue_episodes()
        graph.replay()
        graph.replay()
        assert buffer.list_episodes([0]).begins.tolist() == begins
        anchors = {*buffer.get_batch(50)[1].positions.tolist()}
        assert anchors == ({0, 1} if goes_on else {0})


def test_a_data_buffer_is_captured_too(place):
    items = DataBuffer(NUMBER, 4, place.device)
    values = torch.arange(2, device=place.device)
    with place.capture() as graph:
        items.add_batch(values)
        drawn = items.get_batch(100)
    assert len(items) == 0
    for replay in range(1, 4):
        graph.replay()
        values += 2
        assert {*drawn.tolist()} == {*range(max(2 * replay - 4, 0), 2 * replay)}


def test_an_info_that_is_read_late_describes_its_own_batch(place):
    early, late = (prioritized(place, episodes="no_final") for _ in range(2))
    infos = []
    for buffer in (early, late):
        buffer.add_batch(step(place), priorities=[1, 3])
        infos.append(buffer.get_batch(20)[1])
    wanted = dataclasses.asdict(infos[0])
    late.selector.beta = 0
    late.end_episodes()
    for _ in range(9):
        late.add_batch(step(place, terminated=[True, True]))
    late.get_batch(20)
    torch.testing.assert_close(dataclasses.asdict(infos[1]), wanted)


@pytest.mark.parametrize("change", ["overwritten", "edited anchors", "removed"])
def test_an_update_of_the_last_batch_looks_again_if_anything_changed(place, change):
    buffer = ReplayBuffer(NUMBER, 1, 2, selector=Prioritized(1, 1, 0), device=place.device)
    buffer.add(0, priorities=1)
    buffer.add(1, priorities=0)
    _, info = buffer.get_batch(1)
    if change == "overwritten":
        buffer.add(2, priorities=1)
    elif change == "removed":
        buffer.remove_up_to(1)
    else:
        info.positions.add_(1)
    buffer.update_priority(info.env_ids, info.positions, [7])
    wanted = {"overwritten": [1, 0], "edited anchors": [1, 7], "removed": [0, 0]}[change]
    state = buffer.state_dict()
    assert state["state|priorities"].tolist() == [wanted]
    assert state["state|largest_priority"] == max(*wanted, 1)


def test_a_shallow_copy_shares_the_index(place):
    buffer = prioritized(place)
    copy.copy(buffer).add_batch(step(place))
    assert {*buffer.get_batch(50)[0]["observation"].tolist()} == {1, 2}


def test_no_tensor_outlives_a_compiled_call():
    """Before it captures a graph, torch.compile runs it with memory that it then takes back."""

    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not (function.is_view or function._schema.is_mutable):
                made.append(StorageWeakRef(result.untyped_storage()))
            return result

    made = []
    with use_place("emulated") as place:
        transforms = [FrameStack("observation", 2), NStep(2, 0.9)]
        parts = {"selector": Recent(2, 0.5, Prioritized()), "transforms": transforms}
        buffer = prioritized(place, episodes="no_final", sync=False, **parts)
        record = step(place)
        view = compilable(buffer)
        run = operators._run
        with Results():
            run(
                operators._add_batch,
                None,
                view._buffer_number,
                nest.flatten(record),
                None,
                [],
                None,
            )
            run(
                operators._get_batch,
                None,
                view._buffer_number,
                view._format_json,
                5,
                2,
                "pad",
                1,
                2,
            )
    assert len(made) > 50 and all(storage.expired() for storage in made)


def test_a_graph_outlives_a_move_that_moves_nothing(place):
    buffer = prioritized(place, episodes="no_final", sync=False)
    record = step(place)
    buffer.add_batch(record)
    buffer.get_batch(4, np.int64(1))
    with place.capture() as graph:
        buffer.add_batch(record)
        buffer.get_batch(4, np.int64(1))
    buffer.add_batch(record, torch.tensor([1, 1], device=place.device))
    torch.nn.Sequential(buffer).to(place.device).float()
    with pytest.raises(errors.InvalidValueError, match="more than once"):
        buffer.check()
    graph.replay()
    assert len(buffer) == 4
