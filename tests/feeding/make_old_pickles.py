"""Writes the pickle in ``release_0_1_0``. Run this file with that release, commit 2d45546.

The pickle is never made again, since it stands for what users have on their disks.
"""

from pathlib import Path

import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.data import BatchDataset, compilable, mix

FILE = Path(__file__).parent / "release_0_1_0" / "learner.pt"


def buffer_that_holds(value, envs):
    buffer = ReplayBuffer({"x": TensorSpec(()), "y": TensorSpec(())}, envs, 2)
    buffer.add_batch({"x": torch.full((envs,), value), "y": torch.zeros(envs)})
    return buffer


def main():
    learner = torch.nn.Module()
    learner.online = buffer_that_holds(1.0, envs=2)
    learner.offline = buffer_that_holds(2.0, envs=1)
    learner.mixture = mix([learner.online, learner.offline], [3, 1])
    learner.dataset = BatchDataset(learner.mixture, 4, num_batches=3, batch_length=1)
    learner.view = compilable(learner.offline, fields=["x"])
    FILE.parent.mkdir()
    torch.save(learner, FILE)


if __name__ == "__main__":
    main()
