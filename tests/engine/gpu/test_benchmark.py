import collections
import functools

import pytest
import torch

from alfbuf.replay import NStep
from benchmarks import cuda
from benchmarks.gpu_peer import ByHand
from benchmarks.records import GAMMA
from tests.engine.gpu.places import use_place

SMALL = {"envs": 4, "length": 8, "batches": (4,), "frames": 16, "frame_batch": 2}


def targets_of_a_small_run(engine):
    """How many rows of each table have each target."""
    with use_place("emulated") as place:

        def capture(call):
            with place.capture() as graph:
                call()
            return graph.replay

        compile = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
        options = {"calls": 1, "rounds": 1, "capture": capture, "compile": compile}
        rows = [*cuda.measure(cuda.Bench("cpu", engine, **SMALL, **options))]
    return collections.Counter((row["table"], row.get("at_least")) for row in rows)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("torch", {("eager", 1): 7, ("graph", 1): 7, ("compiled", 2): 3}),
        ("kernels", {("eager", 3): 7, ("graph", 2): 4, ("graph", 5): 2, ("graph", 3): 1}),
    ],
)
def test_every_row_runs_on_the_host_with_its_engines_target(name, targets):
    engine = cuda.ENGINES[name]._replace(kernels=None)  # The kernels need a GPU.
    assert targets_of_a_small_run(engine) == targets | {("frames", None): 4}


def test_its_peer_gives_the_same_transitions():
    bench = cuda.Bench("cpu")
    steps = bench.steps(2, 6, observation=(), next_observation=(), action=())
    steps["terminated"][0, 3] = True
    steps["truncated"][1, 2] = True
    buffer = bench.filled(steps, episodes="transitions", transforms=[NStep(3, GAMMA)])
    peer = ByHand(steps)
    step = {name: leaf[:, 5] for name, leaf in steps.items()}
    buffer.add_batch(step), peer.add(step)
    batch, info = next(buffer.batches(99))
    theirs = peer.read(info.env_ids, info.positions % 6, 3)
    torch.testing.assert_close(theirs, {name: batch[name] for name in theirs})
