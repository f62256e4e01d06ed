import torch

from alfbuf import ReplayBuffer, spec_like
from alfbuf.replay import NStep

device = "cuda" if torch.cuda.is_available() else "cpu"
flags = torch.zeros(1024, dtype=torch.bool, device=device)
step = dict(observation=torch.randn(1024, 17, device=device), reward=flags.float())
step |= dict(terminated=flags, truncated=flags)
spec = spec_like({name: leaf[0] for name, leaf in step.items()})

parts = dict(episodes="no_final", transforms=[NStep(3, 0.99)])
buffer = ReplayBuffer(spec, 1024, 100, device=device, sync=False, **parts)
for _ in range(10):
    buffer.add_batch(step)
batch, info = buffer.get_batch(4096)
buffer.check()
