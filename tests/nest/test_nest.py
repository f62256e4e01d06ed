import collections

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alfbuf import nest
from alfbuf.errors import FieldError, ShapeError, StructureError

Pair = collections.namedtuple("Pair", ["left", "right"])

nests = st.recursive(
    st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner)
    ),
    max_leaves=8,
)


def leaves_by_hand(node, path=()):
    if isinstance(node, dict):
        items = sorted(node.items())
    elif isinstance(node, Pair):
        items = node._asdict().items()
    elif isinstance(node, list | tuple):
        items = enumerate(node)
    else:
        return [(".".join(path), node)]
    return [leaf for key, item in items for leaf in leaves_by_hand(item, (*path, str(key)))]


@given(nests)
def test_flattening_packing_and_paths_match_a_recursive_walk(value):
    expected = leaves_by_hand(value)
    assert nest.flatten_with_path(value) == expected
    assert nest.pack_sequence_as(value, nest.flatten(value)) == value
    for path, leaf in expected:
        assert nest.get_field(value, path) == leaf
        changed = leaves_by_hand(nest.set_field(value, path, "new"))
        assert changed == [(at, "new" if at == path else old) for at, old in expected]
    assert leaves_by_hand(value) == expected


def test_key_order_never_matters():
    ordered = collections.OrderedDict(b=2, a=1)
    assert nest.flatten(ordered) == nest.flatten({"a": 1, "b": 2}) == [1, 2]
    assert nest.map_structure(lambda x, y: x - y, ordered, {"a": 10, "b": 20}) == {
        "a": -9,
        "b": -18,
    }


def test_none_is_a_leaf_and_an_empty_container_has_none():
    assert nest.flatten({"a": None, "b": (), "c": {}}) == [None]
    assert nest.is_nested(())
    assert not nest.is_nested(None)
    assert not nest.is_nested("text")


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"observation": {"joints": [1]}}, "observation.joints"),
        ({"observation": {"joints": (1, 2)}}, "observation.joints"),
        ({"observation": {"joint": [1, 2]}}, "observation.joint"),
        ({"observation": {"joints": [1, [2]]}}, "observation.joints.1"),
        ({"observation": 3}, "observation"),
    ],
)
def test_a_mismatch_names_the_path(other, named):
    with pytest.raises(StructureError, match=f"'{named}'"):
        nest.assert_same_structure({"observation": {"joints": [1, 2]}}, other)


def test_up_to_stops_at_the_shallow_leaves():
    shallow = {"a": 0, "b": [0]}
    deep = {"a": (1, 2), "b": [[3]]}
    assert nest.flatten_up_to(shallow, deep) == [(1, 2), [3]]
    assert nest.map_structure_up_to(shallow, len, deep) == {"a": 2, "b": [1]}


def test_paths_reach_the_function_and_keys_may_hold_dots():
    value = {"a.b": Pair(1, 2)}
    assert nest.map_structure_with_path(lambda path, _: path, value) == {
        "a.b": Pair("a.b.left", "a.b.right")
    }
    assert nest.transform_nest(value, "a.b.right", str) == {"a.b": Pair(1, "2")}


def test_a_wrong_path_or_count_is_refused():
    with pytest.raises(FieldError, match=r"'a\.c'.*a\.b"):
        nest.get_field({"a": {"b": 1}}, "a.c")
    with pytest.raises(StructureError, match="expected 2 leaves, got 3"):
        nest.pack_sequence_as([0, 0], [1, 2, 3])


def test_tensor_helpers():
    stacked = nest.stack_nests([{"x": torch.tensor([t, -t]), "y": t} for t in range(3)])
    assert stacked["x"].tolist() == [[0, 0], [1, -1], [2, -2]]
    assert nest.get_nest_batch_size(stacked) == 3
    assert nest.convert_device(stacked | {"z": 1}, "meta")["x"].is_meta
    with pytest.raises(ShapeError, match=r"'y'.*3.*\(2,\)"):
        nest.get_nest_batch_size(stacked | {"y": torch.zeros(2)})
