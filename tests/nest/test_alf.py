"""The functions, keywords and errors that code written for ALF uses, against hand-worked values."""

import collections

import numpy as np
import pytest
import torch

from alfbuf import BoundedTensorSpec, TensorSpec, nest
from alfbuf.errors import FieldError, InvalidValueError, ShapeError, StructureError

Pair = collections.namedtuple("Pair", "b a")


def test_alfs_keywords_work_beside_ours():
    tree = {"a": Pair(1, 2)}
    assert nest.get_field(nested=tree, field="a.b") == nest.get_field(nest=tree, path="a.b") == 1
    assert nest.set_field(nested=tree, field="a.b", new_value=5) == {"a": Pair(5, 2)}
    assert nest.transform_nest(nested=tree, field="a", func=sum) == {"a": 3}
    assert nest.pack_sequence_as(nest=tree, flat_seq=[7, 8]) == {"a": Pair(7, 8)}
    assert nest.convert_device(nests=[torch.ones(1)], device="meta")[0].is_meta
    with pytest.raises(RuntimeError, match="field 'a'"):
        nest.assert_same_structure(nest1=tree, nest2={"a": 1})
    with pytest.raises(TypeError, match="twice"):
        nest.get_field(tree, path="a", field="a.b")


def test_a_deep_nest_must_have_the_containers_of_a_shallow_one():
    nest.assert_same_structure_up_to(shallow_nest=[0, {"a": 0}], deep_nest=[(1, 2), {"a": [3]}])
    with pytest.raises(RuntimeError, match=r"lacks \['1.a'\]"):
        nest.assert_same_structure_up_to([0, {"a": 0}], [(1, 2), {"b": [3]}])


def test_pruning():
    tree = {"a": 1, "b": Pair({"c": 2, "d": 3}, [4, 5]), "e": 6}
    slim = {"a": torch.zeros(3), "b": Pair({"d": TensorSpec(())}, None)}
    assert nest.prune_nest_like(tree, slim) == {"a": 1, "b": Pair({"d": 3}, None)}
    slim = {"a": None, "b": Pair((), [(), np.zeros(2)])}
    assert nest.prune_nest_like(tree, slim, value_to_match=()) == {"a": 1, "b": Pair((), [(), 5])}
    for slim in [{"x": 0}, {"a": [0]}, {"b": 0}, {"b": Pair(None, [0])}]:
        with pytest.raises(StructureError, match=next(iter(slim))):
            nest.prune_nest_like(tree, slim)


def test_finding_fields():
    values = torch.ones(2)
    tree = {"z": [Pair({"a": None}, values), {"a": ()}], "a": {"a": 1}, "b": ({"a": 0}, "a")}
    assert nest.find_field(tree, "a") == [{"a": 1}, 0, values]
    assert nest.find_field(tree, "a", ignore_empty=False) == [{"a": 1}, 0, None, values, ()]
    assert nest.find_field(tree, 0) == nest.find_field(7, "a") == []


def test_transforming_several_nests():
    trees = [{"a": Pair(1, 2)}, {"a": {"b": 10}, "c": 0}]
    swapped = nest.transform_nests(trees, "a.b", lambda values: values[::-1])
    assert swapped == [{"a": Pair(10, 2)}, {"a": {"b": 1}, "c": 0}]
    assert trees[0] == {"a": Pair(1, 2)}
    assert nest.transform_nests([1, 2], None, lambda values: [sum(values)] * 2) == [3, 3]
    with pytest.raises(StructureError, match="2 nests, got 1"):
        nest.transform_nests(trees, "a.b", lambda values: values[:1])
    with pytest.raises(FieldError):
        nest.transform_nests(trees, "c", list)


def test_transposing():
    tree = Pair({"x": 1, "y": [2, 3]}, {"y": [5, 6], "x": 4})
    assert nest.nest_top_level(tree) == Pair(None, None)
    assert nest.transpose(tree) == {"x": Pair(1, 4), "y": [Pair(2, 5), Pair(3, 6)]}
    inner = {"x": None, "y": None}
    assert nest.transpose(tree, None, inner) == {"x": Pair(1, 4), "y": Pair([2, 3], [5, 6])}
    tree = [{"k": (1, 2)}, (3, 4)]
    assert nest.transpose(tree, shallow_nest=[{"k": 0}, 0]) == ([{"k": 1}, 3], [{"k": 2}, 4])
    assert nest.transpose([], new_shallow_nest=inner) == {"x": [], "y": []}
    assert nest.transpose(3) == nest.nest_top_level(3) == 3
    for tree in [[], [{"x": 1}, {"y": 1}]]:
        with pytest.raises(StructureError):
            nest.transpose(tree)


@pytest.mark.parametrize("call", [nest.find_field, nest.prune_nest_like, nest.transpose])
def test_a_nest_that_contains_itself_is_refused(call):
    loop = []
    loop.append(loop)
    with pytest.raises(StructureError, match="contains itself"):
        call(loop, loop)


def test_shapes_of_nests():
    tree = {"a": ((), None), "b": torch.zeros(4, 5, 2), "c": np.zeros((4, 5))}
    assert nest.extract_any_leaf_from_nest(tree) is tree["b"]
    assert nest.extract_any_leaf_from_nest({"a": ()}) is None
    assert (nest.get_nest_shape(tree), nest.get_nest_size(tree, dim=1)) == ((4, 5, 2), 5)
    with pytest.raises(ShapeError, match="no axis 3"):
        nest.get_nest_size(tree, 3)
    with pytest.raises(StructureError, match="without leaves"):
        nest.get_nest_shape([])


def test_the_outer_rank_is_that_of_every_leaf():
    specs = [TensorSpec((2,)), TensorSpec(())]
    for outer in [(), (3,), (3, 2)]:
        assert nest.get_outer_rank([spec.zeros(outer) for spec in specs], specs) == len(outer)
    assert nest.get_outer_rank((), ()) == 0
    for shapes in [((3, 2), ()), ((3, 2), (3, 1)), ((3, 1), (3,)), ((), ())]:
        with pytest.raises(ShapeError, match="axes and then"):
            nest.get_outer_rank([torch.zeros(shape) for shape in shapes], specs)


def test_arithmetic_and_batch_axes():
    tree = Pair(torch.tensor([1, 2]), {"x": torch.tensor(0.5)})
    batched = nest.batch_nested_tensor(tree)
    assert nest.fast_map_structure(torch.Tensor.tolist, batched) == Pair([[1, 2]], {"x": [0.5]})
    torch.testing.assert_close(nest.unbatch_nested_tensor(batched), tree)
    torch.testing.assert_close(nest.zeros_like(tree), Pair(tree.b * 0, {"x": torch.tensor(0.0)}))
    assert (nest.sum_nest(tree).tolist(), tree.b.tolist()) == ([1.5, 2.5], [1, 2])
    assert [nest.is_namedtuple(value) for value in (tree, Pair, (1, 2))] == [True, False, False]
    with pytest.raises(ShapeError, match="batch of 1"):
        nest.unbatch_nested_tensor([torch.zeros(2)])


def test_specs_describe_and_copy_themselves():
    plain = TensorSpec((2,), "int32")
    bounded = BoundedTensorSpec((2,), "int32", -1, [3, 4])
    assert TensorSpec.from_spec(bounded) == plain != bounded == BoundedTensorSpec.from_spec(bounded)
    assert (TensorSpec.is_bounded(), bounded.is_bounded()) == (False, True)
    assert (plain.is_continuous, TensorSpec(()).is_continuous) == (False, True)
    assert plain.dtype_str == "int32"
    assert plain.replace((3,)) == TensorSpec((3,), "int32")
    assert bounded.replace(None, "int8", 0, maximum=1) == BoundedTensorSpec((2,), "int8", 0, 1)
    with pytest.raises(TypeError, match="shape"):
        plain.replace((3,), shape=(4,))
    with pytest.raises(InvalidValueError, match="expected a BoundedTensorSpec"):
        BoundedTensorSpec.from_spec(plain)
    with pytest.raises(AssertionError, match="exceeds"):
        bounded.replace(minimum=4)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64", "bfloat16"])
@pytest.mark.parametrize("make", [np.random.RandomState, np.random.default_rng])
def test_specs_make_numpy_arrays(dtype, make):
    high = 1 if dtype == "bool" else 255
    spec = BoundedTensorSpec((2,), dtype, [0, 1], high)
    dtype = dtype.replace("bfloat16", "float32")
    np.testing.assert_array_equal(spec.numpy_zeros(), np.zeros(2, dtype), strict=True)
    np.testing.assert_array_equal(spec.numpy_constant(1, [3]), np.ones((3, 2), dtype), strict=True)
    values = spec.numpy_sample(outer_dims=[5000], rng=make(0))
    np.testing.assert_array_equal(values, spec.numpy_sample([5000], make(0)))
    assert (values.dtype, spec.replace((), None, 0).numpy_sample().shape) == (dtype, ())
    extremes = np.float64([values.min(0), values.max(0)])
    np.testing.assert_allclose(extremes, [[0, 1], [high] * 2], atol=0.5)
