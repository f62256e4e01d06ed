"""Parents that torch compiles, or wraps in DistributedDataParallel."""

import datetime
import os

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer, exclude_from_ddp
from alfbuf.errors import StateError
from tests.checkpoints.samples import Agent, contents, make, state_of
from tests.processes.children import PATIENCE, Child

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
def test_a_compiled_parent_does_what_the_plain_one_does(twin, kind):
    plain, compiled = Learner(make(kind, [1], seed=0)), Learner(make(kind, [1], seed=0))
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


def train(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", store.as_uri(), datetime.timedelta(seconds=PATIENCE), world_size=2, rank=rank
    )
    results = []
    for kind in KINDS:
        agent = Agent(make(kind, [rank + 1]))
        wrapped = DistributedDataParallel(exclude_from_ddp(agent))
        for _ in range(2):
            wrapped(torch.full((2,), float(rank))).backward()

        careless = Agent(make(kind, [rank + 1]))
        DistributedDataParallel(careless)
        try:
            outcome = contents(careless.buffer)
        except StateError as error:
            outcome = "exclude_from_ddp" in str(error)
        results.append((contents(agent.buffer), agent.net.weight.grad.tolist(), outcome))
    torch.distributed.barrier()
    return results


def test_each_rank_keeps_its_data_or_is_told_why_not(twin, tmp_path):
    with (
        Child(train, 0, tmp_path / "store") as first,
        Child(train, 1, tmp_path / "store") as second,
    ):
        assert first.result() == [([1], [[1, 1]], [1])] * 4
        assert second.result() == [([2], [[1, 1]], True)] * 4
