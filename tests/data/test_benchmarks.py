import torch

from benchmarks import cuda
from benchmarks.records import as_tensors, random_records

CPU = torch.device("cpu")


def test_the_cuda_benchmark_runs_on_the_cpu(storage_on_tensors):
    rows = list(cuda.measure(CPU, size=256, count=1))
    assert [sorted(row["values"]) for row in rows] == [["alfbuf", "torch by hand"]] * 4


def test_its_peer_stores_and_draws_whole_records():
    steps = as_tensors(random_records(cuda.ENVS, 2))
    peer = cuda.ByHand(steps, CPU, CPU)
    for value in (1, 2, 3):
        peer.add_batch([torch.full_like(field[:, 0], value) for field in steps])
    observation, _, reward, _, _ = peer.get_batch(200)
    assert set(reward.tolist()) == {2, 3}
    assert torch.equal(observation[:, 0], reward)
