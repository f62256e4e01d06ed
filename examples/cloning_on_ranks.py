"""Behaviour cloning on two ranks. One is killed in mid-epoch, and the run resumes exactly.

Run by itself, this writes some demonstrations and starts torchrun, which runs it for each rank.
"""

import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.run
from torch import nn
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.nn.parallel import DistributedDataParallel

import alfbuf
from alfbuf.data import from_arrays, prefetch
from alfbuf.replay import Chunk, Normalize, Scaler

EPISODES = 61
LENGTH = 25
HELD_OUT = 10
HORIZON = 4
EPOCHS = 4
BATCH_SIZE = 32
SAVE_EVERY = 10  # steps
KILL_AT_STEP = 34


def record(file: Path) -> None:
    """An expert steers a point to the origin, along a spiral. Both are measured in pixels."""
    turn = np.array([[-0.5, 1], [-1, -0.5]])
    places = [np.random.default_rng(0).uniform(-200, 200, (EPISODES, 2))]
    while len(places) < LENGTH:
        places.append(places[-1] + 0.1 * places[-1] @ turn)
    observations = np.stack(places, axis=1).reshape(-1, 2)
    arrays = {"observation": np.float32(observations), "action": np.float32(observations @ turn)}
    ends = range(LENGTH, EPISODES * LENGTH + 1, LENGTH)
    from_arrays(arrays, episodes="no_final", episode_ends=ends).save(file)


def split(file: Path) -> tuple[alfbuf.Reader, alfbuf.Reader]:
    """The training set and the validation set, both scaled by the statistics of the first."""
    buffer = alfbuf.load(file, read_only=True)  # All ranks share its pages.
    episodes = buffer.list_episodes()
    training = episodes.select(slice(HELD_OUT, None))
    held_out = episodes.select(slice(HELD_OUT))
    fields = ["observation", "action"]
    normalize = Normalize(fields, mode="range", statistics=buffer.reader(training).statistics())
    transforms = [normalize, Chunk("action", range(HORIZON))]
    return (
        buffer.reader(training, transforms=transforms),
        buffer.reader(held_out, transforms=transforms),
    )


def save(checkpoint: dict, file: Path) -> None:
    """A kill leaves the old file or the new one."""
    torch.save(checkpoint, file.with_suffix(".new"))
    os.replace(file.with_suffix(".new"), file)


def train(folder: Path) -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    training, validation = split(folder / "demonstrations.safetensors")
    torch.manual_seed(0)
    layers = nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2 * HORIZON), nn.Unflatten(1, (HORIZON, 2))
    policy = DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)

    file = folder / "checkpoint.pt"
    saved = torch.load(file) if file.exists() else None
    step = 0
    first_epoch = 0
    times_seen = torch.zeros(EPISODES * LENGTH, dtype=torch.int64)  # only for the check at the end
    if saved:
        policy.load_state_dict(saved["policy"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
        first_epoch = saved["pass"]["epoch"]
        times_seen = saved["times_seen"]
        print(f"rank {rank} resumes after step {step}, in epoch {first_epoch}", flush=True)

    for epoch in range(first_epoch, EPOCHS):
        one_pass = training.batches(BATCH_SIZE, seed=0, epoch=epoch, rank=rank, world_size=ranks)
        if saved and epoch == first_epoch:
            one_pass.load_state_dict(saved["pass"])
        for batch, info in prefetch(one_pass):
            errors = (policy(batch["observation"]) - batch["action"]).square().mean(-1)
            counts = info.mask[:, None] & ~batch["is_pad"]["action"]
            optimizer.zero_grad()
            (errors * counts).mean().backward()
            optimizer.step()
            step += 1

            seen = torch.bincount(info.positions[info.mask], minlength=len(times_seen))
            dist.all_reduce(seen)
            times_seen += seen
            if rank == 0 and step % SAVE_EVERY == 0:
                states = {"policy": policy, "optimizer": optimizer, "pass": one_pass}
                checkpoint = {name: each.state_dict() for name, each in states.items()}
                save(checkpoint | {"step": step, "times_seen": times_seen}, file)
            if rank == 1 and step == KILL_AT_STEP and not saved:
                os.kill(os.getpid(), signal.SIGKILL)

    assert (times_seen[: HELD_OUT * LENGTH] == 0).all()
    assert (times_seen[HELD_OUT * LENGTH :] == EPOCHS).all()
    if rank == 0:
        judge(policy.module, validation)
    dist.destroy_process_group()


@torch.no_grad()
def judge(policy: nn.Module, validation: alfbuf.Reader) -> None:
    scaler = Scaler(validation)
    errors = []
    for batch, info in validation.batches(256):
        actions = scaler.inverse({"action": policy(batch["observation"])})["action"]
        wanted = validation.buffer.get_field("action", info.env_ids, info.positions)
        errors.append((actions[:, 0] - wanted).norm(dim=1))
    error = torch.cat(errors).mean().item()
    print(f"held-out actions are off by {error:.1f} pixels")
    assert error < 15


def torchrun(folder: str) -> None:
    """As ``torchrun --nproc-per-node=2 cloning_on_ranks.py FOLDER``, kept to this machine."""
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]  # which is the loopback
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torch.distributed.run.main(["--nproc-per-node=2", *meeting, __file__, folder])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder, "demonstrations.safetensors"))
        try:
            torchrun(folder)
        except ChildFailedError:
            print("A rank was killed. The same command resumes the run.", flush=True)
            torchrun(folder)


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]))
    else:
        main()
