import itertools

import numpy as np
import pytest
import torch

from alfbuf import BoundedTensorSpec, TensorSpec, nest, spec_like
from alfbuf.errors import DTypeError, FieldError, ShapeError, StructureError

DEPTH = 500
LEAVES = 2**20
AXES = 32 if np.__version__.startswith("1.") else 64

WALKS = {
    "flatten": nest.flatten,
    "flatten_with_path": nest.flatten_with_path,
    "flatten_up_to": lambda value: nest.flatten_up_to(value, value),
    "pack_sequence_as": lambda value: nest.pack_sequence_as(value, [1]),
    "assert_same_structure": lambda value: nest.assert_same_structure(value, value),
    "map_structure": lambda value: nest.map_structure(max, value, value),
    "map_structure_up_to": lambda value: nest.map_structure_up_to(value, abs, value),
    "stack_nests": lambda value: nest.stack_nests([value, value]),
    "get_nest_batch_size": nest.get_nest_batch_size,
    "convert_device": nest.convert_device,
    "spec_like": spec_like,
}
walks = pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)


def deep(depth, leaf):
    for level in range(depth):
        leaf = [{"0": leaf}, [leaf], (leaf,)][level % 3]
    return leaf


def loop():
    value = {"0": []}
    value["0"] += [value, value]
    return value


@walks
def test_the_deepest_nest_works_and_a_deeper_one_is_refused(walk):
    walk(deep(DEPTH, torch.ones(1)))
    for value in (deep(DEPTH + 1, 1), deep(20 * DEPTH, 1), loop()):
        with pytest.raises(StructureError, match=f"{DEPTH} levels deep, or it contains itself"):
            walk(value)


def test_a_path_goes_as_deep_as_a_nest_may():
    path = ".".join("0" * DEPTH)
    assert nest.flatten_with_path(deep(DEPTH, 7)) == [(path, 7)]
    assert nest.get_field(nest.set_field(deep(DEPTH, 7), path, 8), path) == 8
    for beyond in (".".join("0" * 5000), "missing"):
        with pytest.raises(StructureError, match="contains itself"):
            nest.get_field(loop(), beyond)


def test_a_mismatch_is_named_however_deep_it_or_the_other_nest_is():
    with pytest.raises(StructureError, match="expected a dict, got a list"):
        nest.flatten_up_to({"a": 1}, [deep(20 * DEPTH, 1)])
    with pytest.raises(StructureError, match=r"lacks .*\.a'"):
        nest.assert_same_structure(deep(DEPTH - 1, {"a": 1}), deep(DEPTH - 1, {"b": 1}))


@walks
def test_too_many_leaves_are_refused(walk):
    with pytest.raises(StructureError, match="1,048,576 leaves"):
        walk([0] * (LEAVES + 1))


def test_the_most_leaves_work():
    assert len(nest.flatten([0] * LEAVES)) == LEAVES


@pytest.mark.parametrize("leaf", [0, []])
def test_a_small_nest_that_repeats_its_parts_without_end_is_refused(leaf):
    for _ in range(20):
        leaf = [leaf] * 100
    with pytest.raises(StructureError, match="leaves"):
        nest.flatten(leaf)


NO_PATHS = [1.5, False, b"a", ["a"], [], (), np.arange(2), loop(), deep(20 * DEPTH, 1)]


@pytest.mark.parametrize("path", NO_PATHS, ids=range(len(NO_PATHS)))
def test_a_path_that_is_no_string_is_refused(path):
    with pytest.raises(FieldError, match="a path is a string"):
        nest.get_field({"a": 1}, path)
    with pytest.raises(FieldError, match="a path is a string"):
        nest.set_field({"a": 1}, path, 2)


def test_an_index_or_a_key_stands_for_its_path():
    assert [nest.get_field([5, 6], index) for index in (0, 1, np.int64(1))] == [5, 6, 6]
    assert nest.set_field([5, 6], 0, 7) == [7, 6]
    assert nest.get_field({("a", 1): 5}, ("a", 1)) == 5


def test_a_shape_has_as_many_axes_as_numpy_allows():
    spec = TensorSpec((1,) * AXES)
    assert spec.zeros().numpy().ndim == AXES
    for shape in ((1,) * (AXES + 1), (1,) * 100, itertools.repeat(1), range(10**18)):
        with pytest.raises(ShapeError, match=f"at most {AXES} axes"):
            TensorSpec(shape)
    with pytest.raises(ShapeError, match="axes"):
        spec.zeros([1])


HUGE = [(2**61,), (2**31, 2**31), (0, 2**40, 2**40), (10**5000,), (-(10**5000),)]


@pytest.mark.parametrize("shape", HUGE, ids=range(len(HUGE)))
def test_sizes_that_overflow_are_refused(shape):
    for make in (TensorSpec, BoundedTensorSpec, TensorSpec(()).zeros):
        with pytest.raises(ShapeError, match="multiply"):
            make(shape)


def test_the_largest_shape_is_numpys():
    assert TensorSpec((0, 2**63 - 1), "uint8").shape == np.empty((0, 2**63 - 1), "uint8").shape


def test_a_deep_nest_is_no_shape_dtype_or_bound():
    value = 1
    for _ in range(20 * DEPTH):
        value = [value]
    with pytest.raises(ShapeError, match="integers"):
        TensorSpec(value)
    with pytest.raises(DTypeError, match="cannot store"):
        TensorSpec((), value)
    for bound in (value, "high", 10**400):
        with pytest.raises(DTypeError, match="maximum must be numbers"):
            BoundedTensorSpec((), maximum=bound)
