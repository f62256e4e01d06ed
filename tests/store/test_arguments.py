"""A count is an integer, in any of the types that hold one."""

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.errors import DTypeError, InvalidValueError


@pytest.mark.parametrize("truth", [True, np.True_, np.array(True), torch.tensor(True)])
def test_a_bool_is_no_batch_size(truth):
    buffer = ReplayBuffer(TensorSpec(()), 1, 4)
    buffer.add(1.0)
    with pytest.raises(DTypeError, match="batch_size must be an integer"):
        buffer.get_batch(truth)
    assert buffer.get_batch(torch.tensor(2))[0].tolist() == [1, 1]


def test_an_add_that_need_not_wait_still_checks_its_timeout():
    buffer = ReplayBuffer(TensorSpec(()), 1, 4)
    with pytest.raises(InvalidValueError, match="timeout"):
        buffer.add(1.0, timeout="soon")
    with pytest.raises(InvalidValueError, match="timeout"):
        buffer.add_batch([1.0], timeout="soon")
    assert len(buffer) == 0
