"""The code for accelerators. The host engine is the oracle."""

import contextlib
import copy
import dataclasses
import io

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import DataBuffer, ReplayBuffer, TensorSpec, errors, nest
from alfbuf.data import compilable, mix, prefetch
from alfbuf.engine.outputs import OutputAllocator
from alfbuf.replay import (
    Chunk,
    EpisodeReturn,
    FrameStack,
    Hindsight,
    Normalize,
    NStep,
    Prioritized,
    Recent,
    Scaler,
)
from tests.conftest import use_engine
from tests.engine.gpu.simulated import accelerator
from tests.feeding.steps import SPEC, STEP, counting

CUDA = pytest.mark.cuda
GOALS = dict.fromkeys(["achieved_goal", "desired_goal"], TensorSpec((2,)))
DTYPES = "bool uint8 int8 uint16 uint32 uint64 int64 float16 bfloat16 float64 complex64"


def closeness(achieved, desired):
    return -(achieved - desired).abs().sum(-1)


def reached(achieved, desired):
    return (achieved == desired).all(-1)


FEATURES = {
    "uniform": dict,
    "recent": lambda: {"selector": Recent(3, 0.5)},
    "prioritized n-step": lambda: {"selector": Prioritized(), "transforms": [NStep(3, 0.9)]},
    "frames": lambda: {"transforms": [FrameStack("observation", 3), NStep(2, 0.9)]},
    "returns": lambda: {"transforms": [EpisodeReturn(0.9)]},
    "hindsight": lambda: {
        "transforms": [Hindsight(closeness, "final", 1, terminated_fn="keep"), NStep(2, 0.9)]
    },
    "hindsight that terminates": lambda: {
        "transforms": [Hindsight(closeness, "final", 1, terminated_fn=reached), NStep(2, 0.9)]
    },
    "chunks": lambda: {"transforms": [Chunk("reward", [-2, 0, 1])]},
    "normalized": lambda: {"transforms": [Normalize(["observation", "reward"]), NStep(2, 0.9)]},
}
WINDOWS = [
    {},
    {"batch_length": 2, "boundary": "within"},
    {"batch_length": 3, "boundary": "pad", "burn_in": 1},
]


@contextlib.contextmanager
def placed(place):
    """Gives the arguments for a buffer, and the device of its inputs and outputs."""
    if place == "simulated":
        with accelerator() as gpu:
            yield {"device": gpu.device}, gpu.device.type
    elif place == "plain":
        with use_engine("plain"):
            yield {}, "cpu"
    elif place == "pinned":
        with pinning_on_any_machine():
            yield {}, "cpu"
    else:
        name, device = place.split("=")
        yield {name: device}, device


@contextlib.contextmanager
def pinning_on_any_machine():
    """Takes the path of `output_device="cuda"` as far as the copy, with ordinary memory."""
    empty = torch.empty
    make = OutputAllocator.make
    pins = []

    def unpinned(*shape, pin_memory=False, **options):
        pins.append(pin_memory)
        return empty(*shape, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", unpinned)
        patch.setattr(OutputAllocator, "make", lambda blanks, outer, _: make(blanks, outer, True))
        yield
    assert any(pins)


PLACES = [
    "simulated",
    "pinned",
    pytest.param("device=cuda", marks=CUDA),
    pytest.param("output_device=cuda", marks=CUDA),
]


def filled(layout, features, inputs="cpu", flags_device=None, **options):
    spec = STEP | {"observation": GOALS}
    spec |= {"next_observation": GOALS} if layout == "transitions" else {}
    buffer = ReplayBuffer(spec, 2, 12, episodes=layout, seed=0, **FEATURES[features](), **options)
    rng = np.random.default_rng(0)

    def random(spec):
        def leaf(one):
            values = rng.integers(3, size=(2, *one.shape))
            return torch.from_numpy(values.astype(np.float32)).to(inputs)

        return nest.map_structure(leaf, spec)

    for time in range(17):
        flags = {"terminated": [time % 5 == 4, False], "truncated": [False, time % 4 == 1]}
        flags = {key: torch.tensor(flags[key], device=flags_device or inputs) for key in flags}
        final = random(GOALS) if layout == "same_step" else None
        buffer.add_batch(random(spec) | flags, final_observation=final)
        if features == "normalized":  # The host counts steps only when it is asked to.
            Scaler(buffer)
    return buffer


def reads(buffer):
    """All that does not depend on a generator, since the device engine has one of its own."""
    results = []
    if isinstance(buffer.selector, Prioritized):
        positions = buffer.get_earliest_position()[:, None] + torch.arange(12).to(
            buffer.output_device
        )
        buffer.update_priority([[0], [1]], positions, positions / 4)
    for window in WINDOWS:
        for batch, info in buffer.batches(7, shuffle=False, **window):
            results.append([batch, dataclasses.asdict(info)])
    results.append([*buffer.list_episodes()])
    for env, position in zip(*(each.tolist() for each in results[-1][:2]), strict=True):
        batch, info = buffer.get_episode(env, position)
        results.append([batch, dataclasses.asdict(info)])
    return [*results, buffer.gather_all()[0]]


def probabilities_of(buffer):
    """Returns every anchor's probability and importance weight, by its env and position."""
    _, info = buffer.get_batch(4000)
    anchors = zip(info.env_ids.tolist(), info.positions.tolist(), strict=True)
    values = zip(info.probabilities.tolist(), info.importance_weights.tolist(), strict=True)
    return dict(zip(anchors, values, strict=True))


def stored(buffer):
    """Its state_dict, but for the generator's count and for how far steps have been counted."""
    state = buffer.state_dict()
    return {k: v.cpu() for k, v in state.items() if "generator" not in k and "normalize" not in k}


def assert_same(found, expected, device):
    assert {leaf.device.type for leaf in nest.flatten(found)} == {device}
    torch.testing.assert_close(*nest.map_structure(lambda leaf: leaf.cpu(), (found, expected)))


@pytest.mark.parametrize("place", ["plain", *PLACES[1:]])  # which is quicker than "simulated"
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("layout", ["next_step", "same_step", "transitions", "no_final"])
def test_every_replay_feature_gives_what_the_host_gives_at_the_same_anchors(
    layout, features, place
):
    host = filled(layout, features)
    expected = reads(host), probabilities_of(host), stored(host)
    with placed(place) as (options, device):
        buffer = filled(layout, features, device, **options)
        assert_same(reads(buffer), expected[0], device)
        torch.testing.assert_close(probabilities_of(buffer), expected[1], rtol=1e-6, atol=0)
        torch.testing.assert_close(stored(buffer), expected[2], rtol=0, atol=0)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype_through_writes_edits_and_padding(dtype, place):
    def run(options, device):
        buffer = ReplayBuffer(TensorSpec((2,), dtype), 2, 4, seed=0, **options)
        values = torch.arange(24).view(2, 6, 2).to(getattr(torch, dtype))
        buffer.extend(values.to(device))
        buffer.enqueue(values[:1, 1], [1])
        buffer.set_field(None, 0, [0, 4, 4], values[1, :3].to(device))
        return [
            buffer.dequeue([1], 2),
            buffer.gather_all()[0],
            next(buffer.batches(9, 2, shuffle=False))[0],
        ]

    expected = run({}, "cpu")
    with placed(place) as (options, device):
        assert_same(run(options, device), expected, device)


@pytest.mark.parametrize("place", PLACES)
def test_full_batches_in_and_out_of_step(place):
    def run(options, device):
        spec = {"y": TensorSpec((2,)), "x": [SPEC["x"]]}
        buffer = ReplayBuffer(spec, 2, 4, selector=Prioritized(), seed=0, **options)
        results = []
        for time in range(12):
            x = torch.tensor([time, 100 + time], device=device)
            batch = {"y": torch.stack([x, -x], 1).float().requires_grad_(), "x": [x]}
            if time == 6:
                buffer.remove_up_to(3, [1])
            if time == 9:
                buffer.add({"y": [0, 0], "x": [0]}, 1)
            with pytest.raises(errors.ShapeError, match="'y'"):
                buffer.add_batch(batch | {"y": batch["y"][:1]})
            buffer.add_batch(batch)
            drawn, info = next(buffer.batches(8, shuffle=False))
            buffer.update_priority(info.env_ids, info.positions, info.positions)
            results.append([drawn, info.probabilities, buffer.gather_all()[0]])
        assert not any(leaf.requires_grad for leaf in nest.flatten(results))
        return results

    expected = run({}, "cpu")
    with placed(place) as (options, device):
        assert_same(run(options, device), expected, device)


@pytest.mark.parametrize("place", PLACES)
def test_inputs_and_outputs_are_copies(place):
    with placed(place) as (options, device):
        buffer = DataBuffer(TensorSpec(()), 2, **options)
        host = np.ones(1, "f4")
        there = torch.ones(1, device=device, requires_grad=True)
        buffer.add_batch(host)
        buffer.add_batch(there)
        host[:] = 5
        there.data[:] = 5
        before = buffer.get_all()
        buffer.add_batch([7, 7])
        assert (before.tolist(), before.requires_grad) == ([1, 1], False)


@pytest.mark.parametrize("place", PLACES)
def test_checkpoints_files_copies_mixing_and_prefetching(place, tmp_path):
    def run(options, device):
        buffer = filled("same_step", "prioritized n-step", device, **options)
        buffer.save(tmp_path / "steps")
        torch.save(buffer.state_dict(), stream := io.BytesIO())
        restored = filled("same_step", "prioritized n-step", **options)
        restored.clear()
        restored.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
        copies = [restored, copy.deepcopy(buffer), alfbuf.load(tmp_path / "steps", **options)]
        with prefetch(mix(copies), 12) as batches:
            batch, info = next(batches)
        assert_same(batch, buffer.read(info.env_ids % 2, info.positions)[0], device)
        return [*map(reads, copies)]

    expected = run({}, "cpu")
    with placed(place) as (options, device):
        assert_same(run(options, device), expected, device)


def test_output_device_moves_every_output_and_not_the_storage():
    buffer = filled("next_step", "frames", output_device="meta")
    batch, info = buffer.get_batch(2)
    outputs = [batch, dataclasses.asdict(info), buffer.get_field("reward", 0, 16)]
    outputs += [buffer.get_current_position(), compilable(buffer).get_batch(2)[0]]
    assert all(leaf.is_meta for leaf in nest.flatten(outputs))
    assert buffer.get_buffer("data|reward").is_cpu


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("name", ["device", "output_device"])
def test_asking_for_cuda_without_a_gpu_is_a_clear_error(name):
    with pytest.raises(errors.UnsupportedError, match=f"^{name}='cuda' cannot be used here"):
        ReplayBuffer(SPEC, 1, **{name: "cuda"})


@contextlib.contextmanager
def no_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@CUDA
@pytest.mark.parametrize("name", ["device", "output_device"])
@pytest.mark.parametrize("episodes", [None, "next_step"])
def test_an_add_and_a_uniform_draw_do_not_synchronize(name, episodes):
    buffer = ReplayBuffer(STEP, 2, 4, episodes=episodes, **{name: "cuda"})
    batch = nest.map_structure(lambda spec: spec.zeros((2,)).to(buffer.device), STEP)
    if episodes:
        batch |= dict.fromkeys(["terminated", "truncated"], np.zeros(2, bool))
    with no_synchronization():
        for _ in range(6):
            buffer.add_batch(batch)
            drawn, info = buffer.get_batch(8)
            assert drawn["reward"].is_cuda and info.importance_weights.is_cuda


@CUDA
@pytest.mark.parametrize("name", ["device", "output_device"])
def test_staging_memory_is_not_reused_while_the_gpu_is_behind(name):
    buffer = counting(0, max_length=1, **{name: "cuda"})
    drawn = []
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)
        for value in range(50):
            buffer.add({"x": value})
            drawn.append(buffer.get_batch(1)[0]["x"])
        assert torch.cat(drawn).tolist() == list(range(50))


@CUDA
def test_prefetch_keeps_to_the_callers_stream():
    buffer = counting(1, max_length=1, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        buffer.add({"x": 42})
        with prefetch(buffer, 1) as batches:
            assert next(batches)[0]["x"].item() == 42


@CUDA
def test_storage_moves_with_the_model():
    model = torch.nn.ModuleList([counting(3)]).cuda()
    assert model[0].gather_all()[0]["x"].is_cuda
    assert model.cpu()[0].gather_all()[0]["x"].tolist() == [[0, 1, 2]]
    shared = counting(3, allow_multiprocess=True).cuda()
    assert (shared.device.type, shared.output_device.type) == ("cpu", "cuda")


@CUDA
def test_a_compiled_step_on_the_gpu_draws_from_the_host():
    view = compilable(counting(99, seed=0, output_device="cuda"))
    twin = counting(99, seed=0)
    step = torch.compile(lambda: view.get_batch(8)[0]["x"] + 1, fullgraph=True)
    for _ in range(3):
        assert_same(step(), twin.get_batch(8)[0]["x"] + 1, "cuda")
