import torch

from alfbuf.replay import NStep
from benchmarks import cuda
from benchmarks.gpu_peer import ByHand
from benchmarks.records import GAMMA
from tests.gpu.places import use_place

SMALL = {"envs": 4, "length": 8, "batches": (4,), "frames": 16, "frame_batch": 2}


def test_every_row_runs_on_the_emulated_driver():
    with use_place("emulated") as place:

        def capture(call):
            with place.capture() as graph:
                call()
            return graph.replay

        rows = [*cuda.measure(cuda.Bench("cpu", **SMALL, calls=1, rounds=1, capture=capture))]
    assert [row["table"] for row in rows] == ["eager", "graph"] * 7 + ["frames"] * 4


def test_its_peer_gives_the_same_transitions():
    bench = cuda.Bench("cpu")
    steps = bench.steps(2, 6, observation=(), next_observation=(), action=())
    steps["terminated"][0, 3], steps["truncated"][1, 2] = True, True
    buffer = bench.filled(steps, episodes="transitions", transforms=[NStep(3, GAMMA)])
    peer, step = ByHand(steps), {name: leaf[:, 5] for name, leaf in steps.items()}
    buffer.add_batch(step), peer.add(step)
    batch, info = next(buffer.batches(99))
    theirs = peer.read(info.env_ids, info.positions % 6, 3)
    torch.testing.assert_close(theirs, {name: batch[name] for name in theirs})
