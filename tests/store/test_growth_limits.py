"""Growing under limits on memory and on files."""

import os
import resource

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import DataBuffer, RaggedSpec, ReplayBuffer, TensorSpec
from alfbuf.errors import NoSpaceError
from tests.buffers.test_growth import HOMES
from tests.faults import FLAG, REAL, each, isolated
from tests.store.test_memory import little_address_space


@each("home", HOMES)
@pytest.mark.parametrize("spec", [TensorSpec((2**20,), "uint8"), RaggedSpec((), "uint8")])
def test_with_no_room_to_grow_nothing_is_lost_and_it_goes_on_later(home, spec, tmp_path):
    def add(items, number):
        items.add_batch([np.full(2**20, number, np.uint8)])

    def run():
        items = DataBuffer(spec, None, **home(tmp_path))
        # The first limit is for private memory, and the second for files, in memory or not.
        resource.setrlimit(resource.RLIMIT_FSIZE, (20 * 2**20, resource.RLIM_INFINITY))
        with little_address_space(), pytest.raises(NoSpaceError, match=r"cannot (grow|map)"):
            for number in range(100):
                add(items, number)
        assert len(items) == number > 4
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        for later in range(number, 50):
            add(items, later)
        rows = items.get_all()
        rows = rows.padded() if isinstance(spec, RaggedSpec) else rows
        assert rows[:, [0, -1]].tolist() == [[each, each] for each in range(50)]

    isolated(run)


def test_a_folder_larger_than_the_memory_that_a_cap_allows(tmp_path):
    """The cap counts the process's own memory, and not the pages of files that the system lends."""
    frame = TensorSpec((2**19,), "uint8")
    cap = 64 * 2**20
    spec = {"observation": frame, "scan": RaggedSpec((), "uint8"), "terminated": FLAG}

    def run():
        with open("/proc/self/status") as status:
            used = next(int(line.split()[1]) for line in status if line.startswith("VmData"))
        resource.setrlimit(resource.RLIMIT_DATA, (1024 * used + cap, resource.RLIM_INFINITY))
        layout = alfbuf.replay.Episodes("no_final", truncated=None)
        buffer = ReplayBuffer(spec, 1, None, episodes=layout, path=tmp_path)
        for number in range(50):
            frames = np.full((4, frame.numel), number, np.uint8)
            buffer.add_episode(
                {"observation": frames, "scan": [*frames], "terminated": [0, 0, 0, 1]}
            )
        assert buffer.nbytes > 3 * cap
        buffer.add_field("label", REAL)
        buffer.set_field("label", 0, np.arange(200), np.arange(200) // 4)
        buffer.drop_episodes(0, [0, 100])
        buffer.compact()
        del buffer
        os.remove(tmp_path / "alfbuf.live")
        weight = torch.zeros((), requires_grad=True)
        for batch, _ in alfbuf.load(tmp_path).batches(4):
            inputs = batch["observation"][:, -1].float()
            assert torch.equal(inputs, batch["scan"].values[:: frame.numel].float())
            loss = ((weight * inputs - batch["label"]) ** 2).mean()
            weight.data -= 2e-4 * torch.autograd.grad(loss, weight)[0]
        assert weight.item() == pytest.approx(1, abs=0.01)

    isolated(run)
