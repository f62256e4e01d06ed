"""What torch promises of any module holds for a buffer."""

import copy
import multiprocessing

import pytest
import torch

from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.replay import NStep, Transform
from tests.faults.helpers import REAL, STEP, contents, each, outcome, steps
from tests.processes.children import Child

pytestmark = pytest.mark.usefixtures("twin")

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
    assert {tensor.is_shared() for tensor in make(tmp_path).buffers()} == {True}
    assert {tensor.is_shared() for tensor in RingBuffer(SPEC, 1, 2).buffers()} == {False}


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
    old, new, calls = DataBuffer({"obs": REAL}, 2), DataBuffer({"observation": REAL}, 2), []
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
