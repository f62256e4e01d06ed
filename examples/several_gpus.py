"""Data-parallel Q-learning, in which each rank has its own GPU, envs and replay buffer.

On a machine with fewer than two GPUs, it runs two ranks on the CPU.
"""

import os
import socket
import tempfile
from pathlib import Path

import gymnasium
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import alfbuf
from alfbuf.envs import step_spec
from alfbuf.replay import NStep

HAS_GPUS = torch.cuda.device_count() >= 2
RANKS = torch.cuda.device_count() if HAS_GPUS else 2
ENVS = 8  # for each rank
STEPS = 200
STEPS_BEFORE_LEARNING = 20


def train(rank: int, folder: Path) -> None:
    device = torch.device("cuda", rank) if HAS_GPUS else torch.device("cpu")
    dist.init_process_group(
        "nccl" if HAS_GPUS else "gloo", (folder / "meeting").as_uri(), rank=rank, world_size=RANKS
    )
    envs = gymnasium.make_vec("CartPole-v1", ENVS)
    envs.action_space.seed(rank)
    buffer = alfbuf.ReplayBuffer(
        step_spec(envs),
        num_environments=ENVS,
        max_length=1000,
        episodes=envs,
        transforms=[NStep(3, gamma=0.99)],
        device=device,
        seed=0,  # The ranks draw differently all the same.
    )
    network = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
    parallel_network = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)

    observation, _ = envs.reset(seed=rank * ENVS)  # Each env of each rank gets its own seed.
    for step in range(STEPS):
        row = {"observation": observation, "action": envs.action_space.sample()}
        observation, reward, terminated, truncated, _ = envs.step(row["action"])
        buffer.add_batch(row | {"reward": reward, "terminated": terminated, "truncated": truncated})

        # Every rank must make the same number of updates, or the others wait for it for ever.
        if step >= STEPS_BEFORE_LEARNING:
            batch, _ = buffer.get_batch(64)
            with torch.no_grad():
                next_value = network(batch["next_observation"]).amax(1)
            target = batch["reward"] + batch["discount"] * next_value
            value = parallel_network(batch["observation"]).gather(1, batch["action"][:, None])
            optimizer.zero_grad()
            nn.functional.mse_loss(value[:, 0], target).backward()
            optimizer.step()

    buffer.save(folder / f"replay_{rank}.safetensors")
    torch.save(network.state_dict(), folder / f"network_{rank}.pt")
    dist.destroy_process_group()


def main() -> None:
    _, loopback = socket.if_nameindex()[0]
    os.environ["GLOO_SOCKET_IFNAME"] = loopback  # The ranks are all on this machine.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.spawn(train, (folder,), RANKS)
        for rank in range(RANKS):
            buffer = alfbuf.load(folder / f"replay_{rank}.safetensors")
            episodes = buffer.list_episodes()
            print(f"rank {rank} stored {len(buffer)} rows, of {len(episodes)} episodes")
        first = torch.load(folder / "network_0.pt", map_location="cpu")
        second = torch.load(folder / "network_1.pt", map_location="cpu")
        torch.testing.assert_close(first, second)
        print("The ranks have the same weights.")


if __name__ == "__main__":
    main()
