import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.data import BatchDataset, compilable, mix, prefetch

offline, online = (ReplayBuffer(TensorSpec(()), 1) for _ in range(2))
offline.add(0.0)
online.add(1.0)

both = mix([offline, online], shares=[0.25, 0.75])
with prefetch(both, 64, depth=2) as batches:
    assert next(batches)[0].sum() == 48

dataset = BatchDataset(both, 64, num_batches=5)
assert len([*torch.utils.data.DataLoader(dataset, batch_size=None)]) == 5

view = compilable(online)
mean = torch.compile(lambda: view.get_batch(32)[0].mean(), fullgraph=True, backend="aot_eager")
assert mean() == 1
