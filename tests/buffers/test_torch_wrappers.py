"""Parents that torch compiles, averages, casts, or wraps in DistributedDataParallel."""

import itertools

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer
from alfbuf.errors import FormatError
from alfbuf.replay import Normalize, Scaler
from tests.buffers.processes.ranks import on_two_ranks
from tests.faults import REAL, STEP, each, isolated, steps
from tests.formats.samples import Agent, contents, make, state_of

KINDS = (RingBuffer, DataBuffer, Queue, ReplayBuffer)


class Learner(Agent):
    def forward(self, inputs):
        step = {"type": [7], "device": {"a|b": inputs * 2}}
        self.buffer.enqueue({**step, "terminated": [False], "truncated": [False]})
        if isinstance(self.buffer, ReplayBuffer):
            batch, info = self.buffer.get_batch(4)
            losses = self.net(batch["device"]["a|b"])[:, 0] * info.importance_weights
            self.buffer.update_priority(info.env_ids, info.positions, losses.abs())
            return losses.sum()
        if isinstance(self.buffer, DataBuffer):
            return self.net(self.buffer.get_batch(4)["device"]["a|b"]).sum()
        return self.net(self.buffer.dequeue()["device"]["a|b"]).sum() * (1 + len(self.buffer))


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_parent_does_what_the_plain_one_does(engine_name, kind):
    plain = Learner(make(kind, [1], seed=0))
    compiled = Learner(make(kind, [1], seed=0))
    compiled.net.load_state_dict(plain.net.state_dict())
    graphs = []
    torch.compiler.reset()
    run = torch.compile(compiled, backend=lambda graph, _: graphs.append(graph) or graph)
    for step in range(6):
        inputs = torch.tensor([[step, 1.0]])
        assert torch.equal(run(inputs), plain(inputs))
        if step == 1:
            warm = len(graphs)
    assert state_of(compiled) == state_of(plain)
    assert 0 < warm == len(graphs)


def test_each_rank_keeps_its_rows(engine_name, tmp_path):
    def train(rank):
        results = []
        for kind, on_disk in itertools.product(KINDS, [False, True]):
            path = tmp_path / f"{kind.__name__}{rank}" if on_disk else None
            agent = Agent(make(kind, [rank + 1], path=path))
            wrapped = DistributedDataParallel(agent)
            for _ in range(2):
                wrapped(torch.full((2,), float(rank))).backward()
            results.append((contents(agent.buffer), agent.net.weight.grad.tolist()))
        return results

    first, second = on_two_ranks(train, tmp_path)
    assert first == [([1], [[1, 1]])] * 8
    assert second == [([2], [[1, 1]])] * 8


def scaler_of(observations):
    buffer = ReplayBuffer(STEP, 1, 8, episodes="no_final", transforms=[Normalize()])
    buffer.add_episode(steps(observations, terminated=True))
    return Scaler(buffer)


class Policy(torch.nn.Module):
    def __init__(self, scaler):
        super().__init__()
        self.scaler = scaler
        self.net = torch.nn.Linear(1, 1)
        self.register_buffer("epsilon", torch.zeros(()))

    def forward(self, observation):
        return self.net(self.scaler({"observation": observation})["observation"])


def statistics(policy):
    return [each.item() for each in policy.scaler.statistics("observation")]


def test_each_rank_keeps_its_scaler_and_other_buffers_are_still_broadcast(tmp_path):
    def train(rank):
        policy = Policy(scaler_of([0.0, 2.0 + 2 * rank]))
        policy.epsilon.fill_(5 + rank)
        DistributedDataParallel(policy)(torch.ones(1)).backward()
        return statistics(policy), policy.epsilon.item()

    assert on_two_ranks(train, tmp_path) == [([1, 1], 5), ([2, 2], 5)]


def test_a_scalers_statistics_reach_an_averaged_policy():
    averaged = AveragedModel(Policy(scaler_of([0.0, 2.0])))
    averaged.update_parameters(Policy(scaler_of([0.0, 4.0])))
    assert statistics(averaged.module) == [2, 2]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_scaler_moves_with_its_policy_and_is_not_cast(device):
    policy = Policy(scaler_of([100_000.0, 100_002.0])).half()
    assert statistics(policy) == [100_001, 1]
    policy.to(device, torch.bfloat16)
    assert policy.net.weight.dtype == torch.bfloat16
    assert (policy.scaler.std.dtype, policy.scaler.std.device.type) == (torch.float64, device)


def halfway(own, other):
    return (own + other) / 2


def average_in_place(target, source):
    for own, other in zip(target.state_dict().values(), source.state_dict().values(), strict=True):
        own.copy_(halfway(own, other))


def average_buffers(target, source):
    for own, other in zip(target.buffers(), source.buffers(), strict=True):
        own.copy_(halfway(own, other))


def average_model(target, source, use_buffers):
    averaged = AveragedModel(target, use_buffers=use_buffers)
    averaged.update_parameters(target)
    averaged.update_parameters(source)
    return averaged.module


def agent_holding(value):
    buffer = DataBuffer(REAL, 4)
    buffer.add_batch([value])
    return Agent(buffer)


@pytest.mark.parametrize("average", [average_in_place, average_buffers])
def test_a_loop_that_averages_in_place_leaves_the_rows(average):
    def run():
        target = agent_holding(1.0)
        average(target, agent_holding(3.0))
        return target.buffer.get_batch(2).tolist()

    assert isolated(run) == [1, 1]  # in a process with no other thread


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_keeps_its_rows(use_buffers):
    target = agent_holding(1.0)
    source = agent_holding(3.0)
    averaged = average_model(target, source, use_buffers)
    assert averaged.buffer.get_batch(2).tolist() == [1, 1]
    torch.testing.assert_close(averaged.net.bias, halfway(target.net.bias, source.net.bias))


AVERAGES = {
    "everything": halfway,
    "everything, in its own dtype": lambda own, other: halfway(own, other).to(own.dtype),
    "floats, with own integers": lambda a, b: halfway(a, b) if a.is_floating_point() else a,
    "floats, with other integers": lambda a, b: halfway(a, b) if a.is_floating_point() else b,
}


@each("average", AVERAGES)
@pytest.mark.parametrize("has_hook", [False, True])
def test_an_averaged_state_dict_is_refused(average, has_hook):
    target = agent_holding(1.0)
    source = agent_holding(3.0).state_dict()
    if has_hook:
        target.buffer.register_load_state_dict_pre_hook(lambda *arguments: None)
    state = {key: average(own, source[key]) for key, own in target.state_dict().items()}
    with pytest.raises(FormatError, match=r"average only their parameters"):
        target.load_state_dict(state)
    assert target.buffer.get_batch(2).tolist() == [1, 1]


def test_a_pre_hook_may_change_rows_that_came_unchanged():
    def double(module, state, prefix, *rest):
        state[f"{prefix}data|"] = state[f"{prefix}data|"] * 2

    target = agent_holding(1.0)
    target.buffer.register_load_state_dict_pre_hook(double)
    target.load_state_dict(agent_holding(3.0).state_dict())
    assert target.buffer.get_batch(2).tolist() == [6, 6]


def test_a_state_dict_that_outlived_its_frozen_block_is_told_so():
    buffer = agent_holding(1.0).buffer
    with buffer.frozen():
        state = buffer.state_dict()
    buffer.add_batch([2.0] * 4)
    with pytest.raises(FormatError, match="before that block ends"):
        buffer.load_state_dict(state)


def test_a_state_dict_of_another_number_of_envs_is_told_so():
    with pytest.raises(FormatError, match="num_environments is 2, and this one's is 4"):
        RingBuffer(REAL, 4, 8).load_state_dict(RingBuffer(REAL, 2, 8).state_dict())


def test_a_state_dict_of_another_length_is_told_so():
    with pytest.raises(FormatError, match="capacity is 4, and this one's is 8"):
        DataBuffer(REAL, 8).load_state_dict(DataBuffer(REAL, 4).state_dict())
