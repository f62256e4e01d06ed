"""A replayed graph runs no host code, so a call that needs the host would repeat itself."""

import pytest
import torch

from alfbuf import DataBuffer, ReplayBuffer
from alfbuf.errors import UnsupportedError
from alfbuf.replay import Prioritized
from tests.faults import REAL, contents

pytestmark = pytest.mark.cuda

CALLS = {
    "get_batch": lambda buffer, values, ids: buffer.get_batch(4),
    "add_batch": lambda buffer, values, ids: buffer.add_batch(values),
    "add": lambda buffer, values, ids: buffer.add(values[0]),
    "enqueue": lambda buffer, values, ids: buffer.enqueue(values),
    "extend": lambda buffer, values, ids: buffer.extend(values[:, None]),
    "dequeue": lambda buffer, values, ids: buffer.dequeue(),
    "gather_all": lambda buffer, values, ids: buffer.gather_all(),
    "get_field": lambda buffer, values, ids: buffer.get_field("", ids, 0),
    "set_field": lambda buffer, values, ids: buffer.set_field("", ids, 0, values),
    "update_priority": lambda buffer, values, ids: buffer.update_priority(ids, [0, 0], values),
}
ON_THE_DEVICE = ("get_batch", "add_batch", "add", "enqueue", "extend")


def check_refusal(buffer, call):
    before = contents(buffer)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(UnsupportedError, match="graph"):
        call()
    assert contents(buffer) == before
    call()


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, "output_device") for name in CALLS]
    + [(name, "device") for name in CALLS if name not in ON_THE_DEVICE],
)
def test_a_call_that_needs_the_host_is_refused_during_a_capture(name, option):
    call = CALLS[name]
    buffer = ReplayBuffer(REAL, 2, 8, selector=Prioritized(), **{option: "cuda"})
    values = torch.ones(2, device="cuda")
    buffer.add_batch(values)
    check_refusal(buffer, lambda: call(buffer, values, [0, 1]))


def test_a_data_buffer_on_the_host_refuses_a_capture():
    items = DataBuffer(REAL, 8, output_device="cuda")
    values = torch.ones(2, device="cuda")
    check_refusal(items, lambda: items.add_batch(values))
    check_refusal(items, lambda: items.get_batch(4))
