"""What a call costs a GPU, counted without one: its operations, and its waits for values."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from alfbuf import DataBuffer, ReplayBuffer, RingBuffer, TensorSpec, nest
from alfbuf.data import compilable
from alfbuf.replay import (
    Chunk,
    EpisodeReturn,
    FrameStack,
    Hindsight,
    Map,
    Normalize,
    NStep,
    Prioritized,
    Recent,
    Scaler,
    Uniform,
)
from alfbuf.replay.batch_info import INFO_FIELDS
from tests.conftest import use_engine
from tests.engine.gpu.simulated import accelerator
from tests.engine.gpu.test_devices import GOALS, closeness, reached
from tests.replay.test_combinations import LAYOUTS

FLAG = TensorSpec((), torch.bool)
FIVE_FIELDS = {"observation": TensorSpec((8,)), "action": TensorSpec((2,))}
FIVE_FIELDS |= {"reward": TensorSpec(()), "terminated": FLAG, "truncated": FLAG}

PARTS = {
    "uniform": lambda: (Uniform(), []),
    "prioritized": lambda: (Prioritized(), [NStep(3, 0.9)]),
    "recent": lambda: (Recent(3, 0.5, Prioritized()), [Normalize(), NStep(1, 0.9), Map(dict)]),
    "frames": lambda: (Prioritized(), [FrameStack("observation", 3), Chunk("action", range(3))]),
    "returns": lambda: (Prioritized(), [EpisodeReturn(0.9)]),
    "hindsight": lambda: (
        Prioritized(),
        [Hindsight(closeness, {"future": 1, "episode": 1}, terminated_fn=reached), NStep(2, 0.9)],
    ),
}
WINDOWS = [
    {},
    {"batch_length": 2},
    {"batch_length": 2, "boundary": "within", "groups": 2},
    {"batch_length": 3, "boundary": "pad", "burn_in": 1},
]


class Operations(TorchDispatchMode):
    """Counts those that are no views. Each is a launch on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def operations(call, *arguments, **options):
    with Operations() as counter:
        result = call(*arguments, **options)
    return counter.count, result


def zeros(spec, *outer, device):
    def leaf(one):
        return torch.zeros(outer + one.shape, dtype=one.dtype, device=device)

    return nest.map_structure(leaf, spec)


@pytest.mark.parametrize(("layout", "most_for_an_add"), [("no_final", 20), ("same_step", 30)])
@pytest.mark.parametrize(
    ("envs", "max_length", "batch_size"),
    [(1, 5, 1), (7, 101, 64), (4096, 1024, 32_768), (3, 10**8 + 7, 256)],
)
def test_the_operations_of_a_round_are_few_at_any_size(
    layout, most_for_an_add, envs, max_length, batch_size
):
    parts = {"episodes": layout, "selector": Prioritized(), "transforms": [NStep(3, 0.9)]}
    buffer = ReplayBuffer(FIVE_FIELDS, envs, max_length, device="meta", sync=False, **parts)
    step = zeros(FIVE_FIELDS, envs, device="meta")
    final = step["observation"] if layout == "same_step" else None
    errors = torch.zeros(batch_size, device="meta")
    for _ in range(2):  # The first round also makes the constants.
        for_an_add, _ = operations(buffer.add_batch, step, final_observation=final)
        for_a_sample, (_, info) = operations(buffer.get_batch, batch_size)
        for_an_update, _ = operations(buffer.update_priority, info.env_ids, info.positions, errors)
    assert 5 < for_an_add <= most_for_an_add
    assert 5 < for_a_sample <= 50
    assert 0 < for_an_update <= 12


def test_returns_after_hindsight_take_few_operations():
    transforms = [Hindsight(closeness, terminated_fn="keep"), EpisodeReturn(0.9)]
    spec = FIVE_FIELDS | {"observation": GOALS}
    parts = {"episodes": "next_step", "transforms": transforms}
    buffer = ReplayBuffer(spec, 4096, 1024, device="meta", sync=False, **parts)
    buffer.get_batch(8192)
    assert operations(buffer.get_batch, 8192)[0] < 150


def hot_calls(layout, parts, device, sync):
    """A buffer's four hot calls, in the ways that they take their inputs. Yields after each."""
    spec = FIVE_FIELDS | {"observation": GOALS}
    spec |= {"next_observation": GOALS} if layout == "transitions" else {}
    selector, transforms = PARTS[parts]()
    buffer = ReplayBuffer(
        spec,
        2,
        16,
        episodes=layout,
        selector=selector,
        transforms=transforms,
        device=device,
        sync=sync,
    )
    step = zeros(spec, 2, device=device)
    ending = step | {"truncated": ~step["truncated"]}
    final = step["observation"] if layout == "same_step" else None
    ids = torch.arange(2, device=device).flip(0)
    priorities = torch.ones(2, device=device) if selector.takes_priorities else None
    yield buffer.extend(zeros(spec, 2, 5, device=device))
    yield buffer.add_batch(ending, final_observation=final)
    yield buffer.add_batch(step | {"terminated": step["reward"]}, ids, priorities=priorities)
    yield buffer.add_batch(step, [1, 0])
    yield buffer.add(zeros(spec, device=device), 1)
    for window in WINDOWS:
        batch, info = buffer.get_batch(4, **window)
        outputs = nest.flatten([batch, [getattr(info, name) for name in INFO_FIELDS]])
        assert {leaf.device.type for leaf in outputs} == {torch.device(device).type}
        yield
        if selector.takes_priorities:
            yield buffer.update_priority(info.env_ids, info.positions, info.probabilities)
            yield buffer.update_priority(ids, ids, priorities)


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_meta_the_hot_calls_run_so_they_read_nothing_back(layout, parts):
    assert len([*hot_calls(layout, parts, "meta", sync=False)]) >= 9


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("layout", ["same_step", "transitions"])
def test_with_sync_a_call_reads_back_once_at_most(layout, parts):
    with accelerator() as gpu:
        reads = []
        for _ in hot_calls(layout, parts, gpu.device, sync=True):
            reads.append(gpu.reads)
            gpu.reads = 0
    assert max(reads) == 1


def test_what_has_nothing_to_check_reads_nothing_back():
    with accelerator() as gpu:
        ring = RingBuffer(FIVE_FIELDS, 2, 4, gpu.device)
        items = DataBuffer(FIVE_FIELDS, 4, gpu.device)
        replay = ReplayBuffer(FIVE_FIELDS, 2, 4, episodes="no_final", device=gpu.device)
        step = zeros(FIVE_FIELDS, 2, device=gpu.device)
        for _ in range(4):
            ring.enqueue(step)
            replay.add_batch(step)
            items.add_batch(step)
            items.get_batch(3)
        assert (len(ring), len(replay), len(items), gpu.reads) == (8, 8, 4, 0)
        ring.remove_up_to(1, [0])
        assert len(ring) == 7


def test_a_scaler_on_the_device_is_refreshed_without_reading_back():
    with accelerator(float64=False) as gpu:
        parts = {"episodes": "no_final", "transforms": [Normalize("reward")]}
        buffer = ReplayBuffer(FIVE_FIELDS, 2, 4, device=gpu.device, **parts)
        scaler = Scaler(buffer)
        rewards = torch.tensor([1.0, 5.0]).to(gpu.device)
        gpu.reads = 0
        buffer.add_batch(zeros(FIVE_FIELDS, 2, device=gpu.device) | {"reward": rewards})
        scaler.refresh(buffer)
        scaled = scaler({"reward": rewards})["reward"]
        assert (gpu.reads, scaled.tolist()) == (0, [-1, 1])


def test_a_compiled_round_gives_the_eager_samples_and_is_compiled_once():
    def make():
        transforms = [Normalize(), NStep(3, 0.9)]
        parts = {"episodes": "same_step", "selector": Prioritized(), "transforms": transforms}
        with use_engine("plain"):
            return ReplayBuffer(FIVE_FIELDS, 4, 8, seed=0, sync=False, **parts)

    def round_on(buffer, step):
        buffer.add_batch(step, final_observation=step["observation"] + 1)
        batch, info = buffer.get_batch(6)
        buffer.update_priority(info.env_ids, info.positions, batch["reward"].abs())
        return batch, info.env_ids, info.positions, info.importance_weights

    torch._dynamo.reset()
    eager = make()
    other = make()
    view = compilable(other)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda step: round_on(view, step), fullgraph=True, backend=counter)
    generator = torch.Generator().manual_seed(0)
    for time in range(20):
        step = {
            k: torch.rand(4, *leaf.shape, generator=generator) for k, leaf in FIVE_FIELDS.items()
        }
        step |= {"terminated": step["terminated"] < 0.2, "truncated": torch.full((4,), time == 0)}
        eager.selector.beta = other.selector.beta = time / 20
        torch.testing.assert_close(compiled(step), round_on(eager, step), rtol=0, atol=0)
    assert counter.frame_count == 1
    other.check()
