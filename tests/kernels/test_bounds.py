"""Nonsense arguments and scrambled memory. Under `make sanitize`, the core must stay in bounds."""

import numpy as np
import pytest
import torch

from alfbuf import RingBuffer, TensorSpec
from alfbuf.kernels import protocol
from alfbuf.kernels.protocol import BOUNDS, CENSUS, CURSORS, DECLINED, WRITTEN, Column, Tagging

core = pytest.importorskip("alfbuf.kernels._core")

EXTREMES = np.array([0, 1, 2, 3, 7, -1, -2, 2**31, 2**62, 2**63 - 1, -(2**63)])
REALS = np.array([0, 0.5, 1, 2, -1, 1e308, np.inf, -np.inf, np.nan])
REFUSALS = (ValueError, TypeError, IndexError, OverflowError, BufferError)


def test_the_functions_refuse_or_survive_anything():
    rng, outcomes = np.random.default_rng(0), set()

    def size(usual):
        return usual if rng.random() < 0.9 else int(rng.integers(0, 12))

    def integers(*shape):
        return rng.choice(EXTREMES[: rng.choice([3, len(EXTREMES)])], tuple(map(size, shape)))

    def reals(*shape):
        return rng.choice(REALS, tuple(map(size, shape)))

    def length():
        return 9 if rng.random() < 0.8 else int(rng.choice(EXTREMES))

    def floats(count):
        return np.ones(size(count), np.float32)

    def gathering(ways):
        outputs = tuple(reals(4, width) for width in (2, 41) for _ in range(ways))
        return integers(ways, 4), (reals(3, 2), reals(3, 41)), outputs

    nodes = protocol.tree_levels(9)[-1]
    calls = {
        core.gather: lambda: gathering(rng.integers(1, 3)),
        core.locate: lambda: (integers(2), integers(2), 0, length(), reals(4), integers(3, 4)),
        core.resolve: lambda: (integers(CURSORS, 2), length(), *(integers(4) for _ in range(3))),
        core.episode_bounds: lambda: (
            *(
                integers(CURSORS, 2),
                integers(18).astype(np.int32),
                integers(18),
                rng.random() < 0.5,
            ),
            *(integers(4), integers(4), integers(BOUNDS, 4)),
        ),
        core.nearby_rows: lambda: (
            integers(4),
            integers(2, 4),
            integers(4, 3),
            length(),
            integers(4, 3),
        ),
        core.look_ahead: lambda: (
            *(integers(2), floats(18), rng.random() < 0.5, reals(4), integers(4), integers(4)),
            *(integers(BOUNDS, 4), integers(protocol.PLACE, 2, 4), floats(4), floats(4)),
        ),
        core.survey: lambda: (
            *(integers(CURSORS, 2), integers(18).astype(np.int32), integers(3).tolist()),
            *(integers(2), integers(2), integers(CENSUS, 2), integers(18) > 0, integers(7)),
        ),
        core.tree_set: lambda: (reals(2, nodes), length(), integers(4), reals(4)),
        core.tree_find: lambda: (
            *(reals(2, nodes), integers(2), length(), length()),
            *(reals(4), integers(3, 4), reals(4)),
        ),
    }
    assert calls.keys() == {f for f in vars(core).values() if type(f) is type(core.gather)}
    for _ in range(600):
        for function, make in calls.items():
            arguments = list(make())
            if rng.random() < 0.1:
                odd = [None, "text", b"bytes", np.zeros(8, np.uint8)[1:], np.zeros((4, 4)).T]
                arguments[rng.integers(len(arguments))] = odd[rng.integers(len(odd))]
            try:
                function(*arguments)
                outcomes.add((function, "ran"))
            except REFUSALS:
                outcomes.add((function, "refused"))
    assert len(outcomes) == 2 * len(calls)


def make_writer():
    memory = np.zeros(protocol.monitor_bytes(CURSORS * 2), np.uint8)
    monitor = core.Monitor(memory)
    monitor.reset()
    # Each array is allocated by itself, so that the sanitizer knows its edges.
    columns = (
        Column(np.zeros((6, 2), np.float32), "f", None),
        Column(np.zeros(6, bool), "b", None),
    )
    tagging = Tagging(np.zeros(6, np.int32), np.zeros(6, np.int64), 1, -1, True, True)
    return core.Writer(monitor, 2, 3, columns, tagging, [0, 1]), memory, columns[0].rows


def test_a_writer_survives_scrambled_cursors_and_journals():
    rng = np.random.default_rng(0)
    writer, memory, _ = make_writer()
    words = memory[protocol.HEADER_BYTES :].view(np.int64)
    for _ in range(2000):
        words[:] = rng.choice(EXTREMES, len(words))
        memory[protocol.PENDING_AT : protocol.SEAL_AT].view(np.int64)[:] = rng.choice(EXTREMES)
        steps = rng.integers(0, 9)
        leaves = [rng.random((2, steps, 2)), rng.random((2, steps)) < 0.3]
        assert writer.offer(leaves, None, protocol.TIMED) == WRITTEN


@pytest.mark.parametrize(
    ("values", "env_ids", "lengths"),
    [
        (np.ones((2, 1, 3), np.float32), None, None),
        (np.ones((2, 2, 2), np.float32), None, None),
        (np.ones((2, 1, 2), ">f4"), None, None),
        (np.ones((2, 1, 2), np.float16), None, None),
        (np.ones((2, 1, 4), np.float32)[..., ::2], None, None),
        (torch.ones(1, 1, 1).expand(2, 1, 2), None, None),
        (torch.ones(2, 1, 2, device="meta"), None, None),
        (torch.ones(2, 1, 2).to_sparse(), None, None),
        (torch._neg_view(torch.ones(2, 1, 2)), None, None),
        (np.ones((2, 1, 2)), np.array([0, 2]), None),
        (np.ones((2, 1, 2)), np.array([-1, 0]), None),
        (np.ones((2, 1, 2)), np.array([1, 1]), None),
        (np.ones((2, 1, 2)), np.array([0, 1], np.int32), None),
        (np.ones((2, 1, 2)), 2**70, None),
        (np.ones((2, 1, 2), "f4"), None, np.array([1, 2])),
        (np.ones((2, 1, 2), "f4"), None, np.array([-1, 1])),
        (np.ones((2, 1, 2), "f4"), None, np.array([1])),
    ],
    ids=lambda _: "",
)
def test_a_writer_declines_what_it_cannot_copy_as_it_is(values, env_ids, lengths):
    writer, _, rows = make_writer()
    leaves = [values, np.zeros((2, 1), bool)]
    if lengths is None:
        assert writer.offer(leaves, env_ids, protocol.TIMED) == DECLINED
    else:
        assert writer.append(leaves, env_ids, 0, lengths) == DECLINED
    assert not rows.any()


def test_a_tensor_that_has_no_memory_is_stored_as_the_zeros_that_it_means():
    ring = RingBuffer(TensorSpec((2,)), 1, 1)
    ring.enqueue([[1, 1]])
    ring.enqueue(torch._efficientzerotensor((1, 2)))
    assert ring.dequeue().tolist() == [[[0, 0]]]
