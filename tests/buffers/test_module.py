"""Each class of buffer as a grandchild of a model."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch

from alfbuf import Queue, ReplayBuffer, RingBuffer
from tests.buffers.processes.children import in_child
from tests.formats.samples import Agent, contents, every_class, make, state_of, write

pytestmark = [every_class, pytest.mark.usefixtures("engine_name")]


def through_torch_save(value, **arguments):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **arguments)


def test_get_buffer_gives_each_leafs_storage_and_only_a_models_buffers_leave_it_out(kind):
    agent = Agent(make(kind))
    leaf = agent.get_buffer("memory.replay.data|type")
    write(agent.buffer, *range(6))
    assert leaf.tolist() == [[4, 5, 2, 3]]
    assert agent.get_buffer("memory.replay.data|device|a%7Cb").shape == (1, 4, 2)
    assert [*agent.buffers()] == []
    own = dict(agent.buffer.named_buffers())
    assert own and all(tensor is agent.buffer.get_buffer(key) for key, tensor in own.items())
    assert len([*agent.parameters()]) == 2


def test_share_memory(kind):
    agent = Agent(make(kind, [1])).share_memory().share_memory()
    in_child(write, agent.buffer, 42)
    assert agent.net.weight.is_shared()
    assert contents(agent.buffer) == [1, 42]
    assert agent.get_buffer("memory.replay.data|type").tolist() == [[1, 42, 0, 0]]


def test_to_a_device_moves_private_storage(kind):
    if kind is Queue:
        pytest.skip("a queue is always shared")
    agent = Agent(make(kind, [1])).to("meta")
    assert agent.buffer.device.type == "meta"
    assert agent.get_buffer("memory.replay.data|type").is_meta
    write(agent.to_empty(device="cpu").buffer, 2)
    assert contents(agent.buffer) == [2]


@pytest.mark.parametrize("home", ["shared", "disk"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_to_a_device_leaves_other_storage_and_moves_its_outputs(kind, home, device, tmp_path):
    options = {"path": tmp_path} if home == "disk" else {"allow_multiprocess": True}
    agent = Agent(make(kind, [1], **options)).to(device).half()
    buffer = agent.buffer
    assert buffer.is_shared and buffer.device.type == "cpu"
    assert buffer.output_device == agent.net.weight.device
    assert buffer.get_field("type", 0, 0).device.type == device
    if kind is ReplayBuffer:
        batch, info = buffer.get_batch(2)
        assert batch["type"].device.type == info.positions.device.type == device
    buffer.cpu()
    in_child(write, buffer, 2)
    assert contents(buffer) == [1, 2]


@pytest.mark.parametrize(
    "cast",
    [Agent.half, lambda agent: agent.to(torch.bfloat16), lambda agent: agent.type(torch.float64)],
)
def test_casts_leave_stored_dtypes(kind, cast):
    agent = Agent(make(kind, [100_001]))
    before = state_of(agent.buffer)
    was_shared = agent.buffer.is_shared
    cast(agent)
    assert agent.net.weight.dtype != torch.float32
    assert agent.get_buffer("memory.replay.data|device|a%7Cb").dtype == torch.float32
    assert (state_of(agent.buffer), agent.buffer.is_shared) == (before, was_shared)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_is_safe_and_loads_in_place(kind, assign):
    source = Agent(make(kind, range(6)))
    target = Agent(make(kind, [9], allow_multiprocess=True))
    leaf = target.get_buffer("memory.replay.data|type")
    state = through_torch_save(source.state_dict(), weights_only=True)
    assert all(type(value) is torch.Tensor for value in state.values())
    target.load_state_dict(state, assign=assign)
    assert state_of(target) == state_of(source)
    in_child(write, target.buffer, 7)
    assert contents(target.buffer) == [3, 4, 5, 7]
    assert leaf.tolist() == [[4, 5, 7, 3]]
    assert state["memory.replay.data|type"].tolist() == [[4, 5, 2, 3]]


def test_a_buffer_loads_its_own_uncopied_state(kind):
    agent = Agent(make(kind, range(6)))
    with agent.buffer.frozen():
        agent.load_state_dict(agent.state_dict())
    assert contents(agent.buffer) == [2, 3, 4, 5]


@pytest.mark.parametrize("shared", [False, True])
def test_a_state_dict_is_a_copy_unless_frozen(kind, shared):
    agent = Agent(make(kind, [1], allow_multiprocess=shared))
    key = "memory.replay.data|type"
    copied = agent.state_dict()[key]
    with agent.buffer.frozen():
        view = agent.state_dict()[key]
    write(agent.buffer, 7)
    assert (copied[0, 1], view[0, 1], agent.get_buffer(key)[0, 1]) == (0, 7, 7)


def test_sending_its_tensors_does_not_detach_a_buffer(kind):
    agent = Agent(make(kind, [1]))
    with agent.buffer.frozen():
        for tensor in agent.state_dict().values():
            tensor.share_memory_()  # as multiprocessing does
    write(agent.buffer, 2)
    assert contents(agent.buffer) == [1, 2]
    assert agent.state_dict()["memory.replay.data|type"].tolist() == [[1, 2, 0, 0]]


@pytest.mark.parametrize("home", ["private", "shared", "disk"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda agent: through_torch_save(agent, weights_only=False)]
)
def test_copies_are_independent(kind, home, duplicate, tmp_path):
    options = {"shared": {"allow_multiprocess": True}, "disk": {"path": tmp_path}}.get(home, {})
    agent = Agent(make(kind, range(6), **options))
    other = duplicate(agent)
    assert state_of(other) == state_of(agent)
    assert other.buffer.is_shared == agent.buffer.is_shared
    write(other.buffer, 7)
    write(agent.buffer, 8)
    assert (contents(other.buffer), contents(agent.buffer)) == ([3, 4, 5, 7], [3, 4, 5, 8])
    assert other.get_buffer("memory.replay.data|type").tolist() == [[4, 5, 7, 3]]


@pytest.mark.parametrize("shared", [False, True])
def test_safetensors(kind, shared, tmp_path):
    source = Agent(make(kind, range(6), allow_multiprocess=shared))
    target = Agent(make(kind, allow_multiprocess=shared))
    safetensors.torch.save_model(source, tmp_path / "agent")
    safetensors.torch.load_model(target, tmp_path / "agent")
    assert state_of(target) == state_of(source)


def test_built_under_inference_mode(kind):
    with torch.inference_mode():
        buffer = make(kind, [1, 2])
    agent = Agent(buffer)
    write(buffer, 3)
    agent(buffer.dequeue()["device"]["a|b"]).backward()
    assert agent.net.weight.grad.tolist() == [[0.5, -1]]
    agent.load_state_dict(Agent(make(kind, [5])).state_dict())
    assert contents(buffer) == [5]
    assert not buffer.get_buffer("data|type").is_inference()


def test_a_buffer_that_is_not_persistent_is_left_out(kind):
    policy = Agent(make(kind, [1], persistent=False))
    full = Agent(make(kind, [2]))
    assert [*policy.state_dict()] == ["net.weight", "net.bias"]
    policy.load_state_dict(policy.state_dict())
    result = policy.load_state_dict(full.state_dict(), strict=False)
    assert set(result.unexpected_keys) == full.state_dict().keys() - {"net.weight", "net.bias"}
    assert contents(policy.buffer) == contents(copy.deepcopy(policy).buffer) == [1]


def test_a_policy_checkpoint_loads_if_not_strict(kind):
    policy = Agent(make(kind, persistent=False))
    full = Agent(make(kind, [2]))
    with pytest.raises(RuntimeError, match="Missing key"):
        full.load_state_dict(policy.state_dict())
    result = full.load_state_dict(policy.state_dict(), strict=False)
    assert set(result.missing_keys) == full.state_dict().keys() - {"net.weight", "net.bias"}
    assert torch.equal(full.net.weight, policy.net.weight)
    assert contents(full.buffer) == [2]


def test_a_subclass_keeps_its_own_tensors(kind):
    def build(value):
        buffer = make(kind, [value])
        buffer.register_buffer("mean", torch.tensor(float(value)))
        buffer.head = make(RingBuffer, [value + 1])
        return Agent(buffer)

    agent = build(1)
    agent.load_state_dict(build(5).state_dict())
    buffer = copy.deepcopy(agent).double().buffer
    assert (contents(buffer), contents(buffer.head), buffer.mean.item()) == ([5], [6], 5)
    assert buffer.mean.dtype == torch.float64


def test_repr_shows_spec_fill_and_size(kind):
    agent = Agent(make(kind, [1, 2, 3]))
    parts = ["Prioritized(alpha=1"] if kind is ReplayBuffer else []
    for text in [kind.__name__, "3 of 1 x 4 steps", f"{agent.buffer.nbytes:,} bytes", *parts]:
        assert text in repr(agent)
    assert repr(agent.buffer.data_spec) in repr(agent)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize("continues", [False, True])
def test_a_copy_starts_a_new_episode_unless_it_is_told_to_continue(kind, duplicate, continues):
    if kind is not ReplayBuffer:
        pytest.skip("it has no episodes")
    other = duplicate(make(kind, [0, 1]))
    if continues:
        other.continue_episodes()
    write(other, 3)
    assert other.list_episodes().lengths.tolist() == ([3] if continues else [2, 1])


def test_an_episode_goes_on_after_a_move(kind):
    if kind is not ReplayBuffer:
        pytest.skip("it has no episodes")
    buffer = make(kind, [0, 1]).share_memory()
    write(buffer, 3)
    assert buffer.list_episodes().lengths.tolist() == [3]
