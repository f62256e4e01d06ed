import numpy as np
import torch

import alfbuf
from alfbuf.data import from_arrays
from alfbuf.replay import Chunk

place = np.random.default_rng(0).normal(size=(200, 2)).astype("float32")
arrays = {"observation": place, "action": -place}
chunks = [Chunk("observation", [-1, 0]), Chunk("action", range(8))]
buffer = from_arrays(
    arrays, episodes="no_final", episode_ends=range(20, 201, 20), transforms=chunks
)

episodes = buffer.list_episodes()  # env_ids, begins, lengths, returns, ...
steps, _ = buffer.get_episode(0, episodes.begins[3], transformed=False)
assert steps["action"].shape == (20, 2)

buffer.drop_episodes(0, episodes.begins[3])  # in every process and checkpoint
buffer.save("demos.safetensors")

begins = buffer.list_episodes().begins
training, held_out = (0, begins[2:]), (0, begins[:2])
policy = torch.nn.Linear(2 * 2, 8 * 2)
optimizer = torch.optim.Adam(policy.parameters())


def loss_on(batch):
    actions = policy(batch["observation"].flatten(1)).view(-1, 8, 2)
    return (actions - batch["action"])[~batch["is_pad"]["action"]].square().mean()


for epoch in range(3):
    for batch, info in buffer.batches(64, episodes=training):
        optimizer.zero_grad()
        loss_on(batch).backward()
        optimizer.step()
    print([loss_on(batch).item() for batch, _ in buffer.batches(64, episodes=held_out)])

batch, _ = buffer.read(0, [0, 19], fields=["action"])  # these anchors, and only this output
assert batch["action"].shape == (2, 8, 2)

more = alfbuf.ReplayBuffer(buffer.data_spec, 2, 500, episodes="no_final")
more.copy_from(buffer)
spec = buffer.data_spec | {"weight": alfbuf.TensorSpec(())}
wider = alfbuf.load("demos.safetensors", num_environments=3, data_spec=spec, fill=1)
assert len(more) == len(wider) == 180
