"""What torch promises of any module holds for a buffer."""

import copy
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch

from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer, TensorSpec, TextSpec
from alfbuf.errors import StateError
from alfbuf.replay import NStep, Transform
from tests.buffers.processes.children import Child, shared_integers, until
from tests.faults import REAL, STEP, contents, each, isolated, outcome, steps

pytestmark = pytest.mark.usefixtures("engine_name")

SPEC = {"a": TensorSpec((3,), torch.uint8), "x": REAL}
SHARED = {
    "share_memory": lambda path: RingBuffer(SPEC, 1, 2).share_memory(),
    "its parent's": lambda path: torch.nn.Sequential(RingBuffer(SPEC, 1, 2)).share_memory()[0],
    "allow_multiprocess": lambda path: ReplayBuffer(SPEC, 1, 2, allow_multiprocess=True),
    "a copy": lambda path: copy.deepcopy(RingBuffer(SPEC, 1, 2).share_memory()),
    "Queue": lambda path: Queue(SPEC, 2),
    "path": lambda path: RingBuffer(SPEC, 1, 2, path=path / "folder"),
}


@each("make", SHARED)
def test_the_tensors_of_a_shared_buffer_say_that_they_are_shared(make, tmp_path):
    shared = make(tmp_path)
    private = RingBuffer(SPEC, 1, 2)
    for key in ("data|a", "data|x"):
        assert shared.get_buffer(key).is_shared()
        assert not private.get_buffer(key).is_shared()


@each("make", SHARED)
def test_a_tensor_that_is_sent_to_a_process_stays_the_buffers_memory(make, tmp_path):
    here, there = multiprocessing.Pipe()

    def receive():
        tensor = there.recv()
        there.send("received")
        there.recv()
        seen = tensor[0, 0].item()
        tensor[0, 0] = 6
        return seen

    with Child(receive) as child:
        buffer = make(tmp_path)
        here.send(buffer.get_buffer("data|x"))
        here.recv()
        buffer.enqueue({"a": [[1, 2, 3]], "x": [5.0]})
        here.send("written")
        assert outcome(child) == 5
    assert buffer.get_field("x", 0, 0) == buffer.get_buffer("data|x")[0, 0] == 6


@pytest.mark.parametrize("kind", [ReplayBuffer, DataBuffer])
def test_a_buffer_that_was_on_the_meta_device_keeps_its_seed(kind):
    def draws(seed, device="meta", via="meta"):
        sizes = (1, 100) if kind is ReplayBuffer else (100,)
        buffer = kind(REAL, *sizes, device=device, seed=seed).to(via)
        buffer.to_empty(device="cpu").extend(torch.arange(100.0)[None])
        batch = buffer.get_batch(20)
        return (batch[0] if kind is ReplayBuffer else batch).tolist()

    assert draws(1) != draws(2)
    assert draws(None) != draws(None)
    assert draws(1) == draws(1, "cpu") == draws(1, "cpu", via="cpu")


class Centred(Transform):
    def bind(self, read, rows, rng):
        return lambda path, offsets: (
            read(path, offsets) - self.mean if path == "observation" else read(path, offsets)
        )


class ModuleFirst(torch.nn.Module, Centred):
    pass


class TransformFirst(Centred, torch.nn.Module):
    pass


def centring(kind, mean):
    transform = kind()
    transform.register_buffer("mean", torch.tensor(mean))
    transform.scale = torch.nn.Parameter(torch.ones(()))
    return ReplayBuffer(STEP, 1, 8, episodes="next_step", transforms=[transform, NStep(1, 1)])


kinds = pytest.mark.parametrize("kind", [ModuleFirst, TransformFirst])


@kinds
def test_a_transform_that_is_a_module_is_saved_and_loaded(kind):
    model, other = (torch.nn.Sequential(centring(kind, mean)) for mean in (3.0, 0.0))
    model[0].add_episode(steps([10.0, 10.0]))
    other.load_state_dict(model.state_dict())
    for buffer in (other[0], copy.deepcopy(other)[0]):
        assert buffer.get_batch(2)[0]["observation"].tolist() == [7, 7]
        assert buffer.transforms[0] in list(buffer.modules())


@kinds
def test_a_state_dict_from_before_transforms_were_saved_loads_with_a_warning(kind):
    model, other = (torch.nn.Sequential(centring(kind, mean)) for mean in (3.0, 1.0))
    model[0].add_episode(steps([10.0, 10.0]))
    state = {key: value for key, value in model.state_dict().items() if "transform0" not in key}
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.transform0\.mean"):
        other.load_state_dict(state)
    state["0.state|version"] = torch.tensor(1)
    del state["0.state|settings"]
    with pytest.warns(UserWarning, match=r"0\.transform0\.mean"):
        other.load_state_dict(state)
    assert other[0].get_batch(2)[0]["observation"].tolist() == [9, 9]


@kinds
def test_a_transform_that_is_a_module_follows_its_model(kind):
    model = torch.nn.Sequential(centring(kind, 3.0)).eval().double().share_memory()
    transform = model[0].transforms[0]
    assert [*map(id, model.parameters())] == [id(transform.scale)]
    assert transform.mean.dtype is torch.float64
    assert transform.mean.is_shared() and not transform.training


@pytest.mark.parametrize("wrap", [lambda buffer: buffer, torch.nn.Sequential], ids=["own", "child"])
def test_a_load_pre_hook_runs_once_before_the_buffer_reads_its_keys(wrap):
    old = DataBuffer({"obs": REAL}, 2)
    new = DataBuffer({"observation": REAL}, 2)
    calls = []
    old.add_batch({"obs": [1.0, 2.0]})

    def migrate(module, state, prefix, *rest):
        calls.append(len(module))
        state[f"{prefix}data|observation"] = state.pop(f"{prefix}data|obs") * 10

    new.register_load_state_dict_pre_hook(migrate)
    wrap(new).load_state_dict(wrap(old).state_dict())
    assert (new.get_all()["observation"].tolist(), calls) == ([10, 20], [0])


def test_a_load_pre_hook_that_raises_leaves_the_buffer_as_it_was():
    def refuse(*arguments):
        raise LookupError("not this checkpoint")

    items = DataBuffer(REAL, 2)
    items.add_batch([1.0])
    items.register_load_state_dict_pre_hook(refuse)
    before = contents(items)
    with pytest.raises(LookupError, match="not this"):
        items.load_state_dict(DataBuffer(REAL, 2).state_dict())
    assert contents(items) == before


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_text_stays_on_the_host_and_its_batches_follow_the_model(device):
    items = DataBuffer({"x": REAL, "task": TextSpec()}, 2)
    items.add_batch({"x": [1.0], "task": ["stack"]})
    torch.nn.Sequential(items).to(device).half()
    batch = items.get_batch(1)
    assert (items.device.type, batch["x"].device.type, batch["task"]) == ("cpu", device, ["stack"])
    assert items.cpu().get_batch(1)["x"].tolist() == [1]


def test_a_thread_that_writes_during_a_move_is_refused_or_its_row_is_kept():
    def run():
        items = DataBuffer(TensorSpec((2**12,), "int64"), 4000)
        items.add_batch(np.full((2000, 2**12), -1))
        accepted = []

        def write():
            for number in range(2000):
                try:
                    items.add_batch(np.full((1, 2**12), number))
                    accepted.append(number)
                except StateError as error:
                    assert "moved or shared" in str(error)
                time.sleep(1e-5)

        writer = threading.Thread(target=write)
        writer.start()
        until(lambda: accepted)
        items.share_memory()
        writer.join()
        assert items.get_all()[2000:, 0].tolist() == accepted

    for _ in range(3):
        isolated(run)


def test_a_pass_that_began_before_a_move_does_not_go_on_over_the_old_rows():
    items = DataBuffer(REAL, 4)
    items.add_batch([1.0, 2.0])
    batches = items.batches(1)
    items.share_memory().clear()
    assert list(batches) == []


def episode_of(value, **options):
    """A buffer with an open episode of `value` rows, each full of that number."""
    spec = STEP | {"observation": TensorSpec((2**14,))}
    buffer = ReplayBuffer(spec, 1, 8, episodes="next_step", **options)
    episode = steps(np.full((value, 2**14), value, np.float32))
    buffer.extend({name: leaf[None] for name, leaf in episode.items()})
    return buffer


@pytest.mark.parametrize("home", ["private", "shared", "disk"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_an_interrupted_load_leaves_the_old_rows_or_the_new(home, number, tmp_path):
    options = {"shared": {"allow_multiprocess": True}, "disk": {"path": tmp_path}}.get(home, {})
    interrupts = 30
    started = shared_integers(1)

    def run():
        signal.signal(number, signal.default_int_handler)
        states = [episode_of(value).state_dict() for value in (3, 5)]
        buffer = episode_of(3, **options)
        buffer.load_state_dict(states[0])
        for turn in range(interrupts):
            try:
                started[0] = turn + 1
                while True:
                    for state in states:
                        buffer.load_state_dict(state)
            except KeyboardInterrupt:
                pass
            size = len(buffer)
            assert size in (3, 5)
            assert (buffer.gather_all()[0]["observation"].numpy() == size).all()
            buffer.add({name: leaf.zeros() for name, leaf in buffer.data_spec.items()})
            assert buffer.get_episode_begin_position(size, 0) == size
            buffer.load_state_dict(states[0])

    delays = random.Random(0)
    with Child(run) as child:
        for turn in range(interrupts):
            until(lambda turn=turn: started[0] > turn or child.is_done())
            if child.is_done():
                break
            time.sleep(delays.uniform(0, 0.003))
            os.kill(child.pid, number)
        outcome(child)
