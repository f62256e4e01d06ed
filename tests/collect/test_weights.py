import multiprocessing
import time

import pytest
import torch
from torch import nn

from alfbuf.collect import SharedWeights
from alfbuf.errors import InvalidValueError

FORK = multiprocessing.get_context("fork")


def mixed_module(value):
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Linear(2, 1).bfloat16())
    module.register_buffer("flag", torch.tensor([False]))
    module.register_buffer("transposed", torch.zeros(2, 3).T)
    for tensor in module.state_dict().values():
        tensor.fill_(value)
    return module


def test_every_dtype_and_buffer_arrives_with_its_version():
    source = mixed_module(0)
    copy = mixed_module(9)
    weights = SharedWeights(source, version=4)
    assert weights.pull(copy) == 4
    torch.testing.assert_close(copy.state_dict(), source.state_dict())

    source = mixed_module(3)
    source.transposed[0, 1] = 5
    assert weights.publish(source) == weights.version == 5
    assert weights.pull(copy, held=4) == 5
    torch.testing.assert_close(copy.state_dict(), source.state_dict())


def test_the_newest_version_is_not_copied_again():
    weights = SharedWeights(mixed_module(1))
    copy = mixed_module(2)
    assert weights.pull(copy, held=0) == 0
    assert copy[0].bias.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("other", "named"),
    [(nn.Linear(3, 1), "weight"), (nn.Linear(2, 1, bias=False), "bias"), (len, "Module")],
)
def test_another_module_is_refused(other, named):
    weights = SharedWeights(nn.Linear(2, 1))
    with pytest.raises(InvalidValueError, match=named):
        weights.publish(other)
    assert weights.version == 0


def publish_for_ever(weights, module):
    while True:
        for tensor in module.state_dict().values():
            tensor.numpy().fill(weights.version + 1)
        weights.publish(module)


def test_a_reader_gets_whole_versions_while_publishers_are_killed():
    module = nn.Sequential(*(nn.Linear(100, 100) for _ in range(8)))
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    weights = SharedWeights(module)

    def pull_whole():
        version = weights.pull(module)
        assert all((tensor.numpy() == version).all() for tensor in module.state_dict().values())
        return version

    for attempt in range(10):
        publisher = FORK.Process(target=publish_for_ever, args=(weights, module), daemon=True)
        wanted = weights.version + 3
        publisher.start()
        while pull_whole() < wanted:
            time.sleep(0.001)
        time.sleep(attempt / 3000)
        publisher.kill()
        publisher.join()
        pull_whole()
