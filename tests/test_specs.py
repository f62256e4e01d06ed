import pickle

import numpy as np
import pytest
import torch

from alfbuf import BoundedTensorSpec, TensorSpec, spec_like
from alfbuf.errors import DTypeError, InvalidValueError, ShapeError


@pytest.mark.parametrize(
    "spec", [TensorSpec([2, 3], "int8"), BoundedTensorSpec((2,), np.float32, [-1, 0], 5)]
)
def test_specs_are_values(spec):
    twin = pickle.loads(pickle.dumps(spec))
    assert twin == spec
    assert len({spec, twin}) == 1
    assert spec.replace(dtype=torch.float64) != spec
    with pytest.raises(AttributeError):
        spec.shape = ()


def test_bounds_count_in_equality_and_cannot_be_written():
    spec = BoundedTensorSpec((2,), torch.float32, [0, 0], 1)
    assert spec == BoundedTensorSpec((2,), torch.float32, 0, 1)
    assert spec != spec.replace(maximum=2)
    assert spec != TensorSpec((2,))
    with pytest.raises(ValueError, match="read-only"):
        spec.minimum[0] = -1


def test_properties_and_makers():
    spec = TensorSpec.from_tensor(torch.zeros(5, 2, 3, dtype=torch.float16), 1)
    assert (spec.shape, spec.numel, spec.ndim, spec.is_discrete) == ((2, 3), 6, 2, False)
    assert torch.equal(spec.constant(7, (4,)), torch.full((4, 2, 3), 7, dtype=torch.float16))
    assert (spec.zeros().sum(), spec.ones([2]).sum()) == (0, 12)
    assert 0 <= spec.rand([100]).min() < spec.rand([100]).max() <= 1
    assert spec.randn([100]).min() < 0
    assert TensorSpec.from_array(np.zeros(3, np.uint8)) == TensorSpec((3,), torch.uint8)


def test_samples_cover_the_bounds_and_follow_torchs_seed():
    spec = BoundedTensorSpec((2,), torch.uint8, [0, 254], [1, 255])
    torch.manual_seed(0)
    drawn = spec.sample([200])
    assert [set(column) for column in drawn.T.tolist()] == [{0, 1}, {254, 255}]
    torch.manual_seed(0)
    assert torch.equal(spec.sample([200]), drawn)
    reals = BoundedTensorSpec((), torch.float32, -3, -2).sample([200])
    assert -3 <= reals.min() < -2.9 < -2.1 < reals.max() <= -2


def test_spec_like():
    example = {"image": np.zeros((4, 4), np.uint8), "rest": (1.0, 1, True, torch.zeros(2))}
    scalars = [TensorSpec((), dtype) for dtype in (torch.float32, torch.int64, torch.bool)]
    assert spec_like(example) == {
        "image": TensorSpec((4, 4), torch.uint8),
        "rest": (*scalars, TensorSpec((2,))),
    }


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: TensorSpec(3), ShapeError, "sequence"),
        (lambda: TensorSpec((-1,)), ShapeError, "negative"),
        (lambda: TensorSpec((), str), DTypeError, "cannot store"),
        (lambda: TensorSpec((), torch.int64).rand(), DTypeError, "floating"),
        (lambda: BoundedTensorSpec((), torch.uint8, 0, 256), DTypeError, "256"),
        (lambda: BoundedTensorSpec((), torch.float32, 2, 1), InvalidValueError, "minimum 2"),
        (lambda: BoundedTensorSpec((2,), torch.float32, [0, 0, 0]), ShapeError, "minimum"),
        (lambda: BoundedTensorSpec((), maximum=np.inf).sample(), InvalidValueError, "infinite"),
        (lambda: spec_like({"a": {"b": "text"}}), DTypeError, r"'a\.b'"),
    ],
)
def test_bad_arguments_are_named(make, error, words):
    with pytest.raises(error, match=words):
        make()
