import torch

import alfbuf

buffer = alfbuf.ReplayBuffer(alfbuf.TensorSpec((3,)), 2, 100, path="replay")
buffer.extend(torch.randn(2, 10, 3))
buffer.flush()
assert len(alfbuf.load("replay")) == 20

buffer.save("replay.safetensors")
assert len(alfbuf.load("replay.safetensors", max_length=4)) == 8

with buffer.frozen():
    torch.save(buffer.state_dict(), "replay.pt")
buffer.load_state_dict(torch.load("replay.pt", weights_only=True))
