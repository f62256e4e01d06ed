"""A record gives the same rows in every container, and in every dtype that holds its values."""

import collections
import dataclasses
import pickle
import types

import gymnasium
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from tensordict import TensorDict, tensorclass

import alfbuf
from alfbuf import DataBuffer, Queue, ReplayBuffer, TensorSpec, nest, spec_like
from alfbuf.envs import SharedVectorEnv
from alfbuf.errors import DTypeError, FieldError, StructureError
from alfbuf.replay import (
    Chunk,
    EpisodeReturn,
    Episodes,
    FrameStack,
    Hindsight,
    Normalize,
    NStep,
    Prioritized,
)

pytestmark = pytest.mark.usefixtures("engine_name")


def as_namedtuple(fields):
    return collections.namedtuple("Step", fields)(**fields)


def as_dataclass(fields):
    return dataclasses.make_dataclass("Step", fields)(**fields)


def as_tensorclass(fields):
    return tensorclass(type("Step", (), {"__annotations__": dict.fromkeys(fields, object)}))(
        **fields
    )


def throughout(make):
    def convert(node):
        return make({k: convert(v) for k, v in node.items()}) if isinstance(node, dict) else node

    return convert


FORMS = {
    "dict": throughout(dict),
    "mapping": throughout(types.MappingProxyType),
    "TensorDict": TensorDict,
    "tensorclass": throughout(as_tensorclass),
    "dataclass": throughout(as_dataclass),
    "namedtuple": throughout(as_namedtuple),
    "dotted": lambda record: dict(nest.flatten_with_path(record)),
}


def observation(time):
    return {"state": torch.tensor([time, -time + 0.0]), "image": torch.tensor(10 + time)}


def step(time):
    return {
        "reward": torch.tensor(2.0**time),
        "observation": observation(time),
        "terminated": torch.tensor(False),
        "truncated": torch.tensor(time == 2),
    }


def distinct(batch, *paths):
    columns = [nest.get_field(batch, path).reshape(100, -1).double() for path in paths]
    return torch.hstack(columns).unique(dim=0).tolist()


@pytest.mark.parametrize("made_from", FORMS)
def test_any_record_fits_a_spec_made_from_any_other(made_from):
    spec = spec_like(FORMS[made_from](step(0)))
    transforms = [FrameStack("observation", 2), EpisodeReturn(1), NStep(2, 0.5)]
    for form in FORMS.values():
        buffer = ReplayBuffer(spec, 1, episodes="same_step", transforms=transforms, seed=0)
        for time in range(3):
            buffer.add(form(step(time)), final_observation=form(observation(3)))
        batch, _ = buffer.get_batch(100)
        paths = ["observation.image", "next_observation.image", "reward", "discount"]
        assert distinct(batch, *paths, "discounted_return") == [
            [10, 10, 11, 12, 2, 0.25, 7],
            [10, 11, 12, 13, 4, 0.25, 6],
            [11, 12, 12, 13, 4, 0.5, 4],
        ]
        assert distinct(batch, "next_observation.state") == [[1, -1, 2, -2], [2, -2, 3, -3]]


def test_a_namedtuple_gives_a_namedtuple_that_travels(tmp_path):
    record = throughout(as_namedtuple)(step(0) | {"terminated": torch.tensor(True)})
    buffer = ReplayBuffer(spec_like(record), 1, episodes="next_step", transforms=[NStep(1, 0.5)])
    buffer.add(record)
    buffer.add(step(1))
    buffer.save(tmp_path / "file")
    batch = pickle.loads(pickle.dumps(alfbuf.load(tmp_path / "file").get_batch(1)[0]))
    assert batch._fields == (*record._fields, "discount", "next_observation")
    assert (batch.next_observation.image.item(), batch.discount.item()) == (11, 0)


@pytest.mark.parametrize(
    "made_from", [list, tuple, lambda v: as_namedtuple({"z": v[0], "a": v[1]})]
)
def test_containers_with_an_order_go_by_it(made_from):
    queue = Queue(made_from([TensorSpec(()), TensorSpec((2,))]), 4)
    for record in [[1, [2, 3]], (1, (2, 3)), as_namedtuple({"z": 1, "a": [2, 3]})]:
        queue.put(record)
        assert [leaf.tolist() for leaf in queue.get()] == [1, [2, 3]]
    with pytest.raises(StructureError, match="got a list of 3"):
        queue.put([1, [2, 3], 4])


def test_namedtuples_match_by_name_before_order():
    items = DataBuffer(as_namedtuple({"a": TensorSpec(()), "b": TensorSpec(())}), 1)
    items.add_batch(as_namedtuple({"b": [2], "a": [1]}))
    assert [leaf.item() for leaf in items.get_all()] == [1, 2]
    with pytest.raises(StructureError, match=r"lacks \['b'\] and has extra \['c'\]"):
        items.add_batch(as_namedtuple({"a": [1], "c": [2]}))


@pytest.mark.parametrize("form", ["mapping", "dataclass", "TensorDict"])
def test_specs_and_examples_in_other_containers_become_dicts(form):
    spec = spec_like(step(0))
    assert spec_like(FORMS[form](step(0))) == spec
    if form != "TensorDict":
        assert DataBuffer(FORMS[form](spec), 1).data_spec == spec


def test_a_record_that_contains_itself_is_refused():
    loop = collections.UserDict()
    loop[""] = loop
    for call in [spec_like, DataBuffer({"a": TensorSpec(())}, 1).add_batch]:
        with pytest.raises(StructureError, match="contains itself"):
            call(loop)


def flat_step(time, **more):
    fields = {"observation.state": float(time), "observation.image": 10 + time}
    return fields | {"next.reward": 1.0, "next.done": time == 1} | more


def flat_episodes(layout, **more):
    return Episodes(layout, reward="next.reward", terminated="next.done", truncated=None, **more)


@pytest.mark.parametrize("following", ["next_observation", "next.observation"])
@pytest.mark.parametrize("layout", ["next_step", "same_step", "transitions"])
def test_flat_keys_each_get_a_next_observation(layout, following):
    def row(time):
        after = {f"{following}.state": time + 1.0, f"{following}.image": 11 + time}
        return flat_step(time, **(after if layout == "transitions" else {}))

    episodes = flat_episodes(layout, next_observation=following)
    buffer = ReplayBuffer(spec_like(row(0)), 1, episodes=episodes, transforms=[NStep(2, 0.5)])
    final = {"observation.state": 2.0, "observation.image": 12} if layout == "same_step" else None
    for time in range(3 if layout == "next_step" else 2):
        buffer.add(row(time), final_observation=final)
    batch, _ = buffer.get_batch(100)
    keys = ["observation.state", "next.reward", f"{following}.state", f"{following}.image"]
    assert batch.keys() == {*keys, "observation.image", "next.done", "discount"}
    assert distinct(batch, *keys) == [[0, 1.5, 2, 12], [1, 1, 2, 12]]


def test_a_dotted_name_is_added_inside_the_dict_that_it_names():
    spec = spec_like({"observation": 0.0, "next": {"reward": 0.0, "done": False}})
    episodes = flat_episodes("next_step", next_observation="next.observation")
    buffer = ReplayBuffer(spec, 1, episodes=episodes, transforms=[NStep(1, 1)])
    assert buffer.output_spec["next"].keys() == {"reward", "done", "observation"}


def test_hindsight_relabels_flat_keys():
    def row(time):
        return flat_step(time, **{"observation.goal": -1.0})

    paths = {"achieved_goal": "observation.state", "desired_goal": "observation.goal"}
    transforms = [Hindsight(lambda got, goal: got - goal, "final", 1, "keep", **paths), NStep(1, 1)]
    buffer = ReplayBuffer(
        spec_like(row(0)), 1, episodes=flat_episodes("next_step"), transforms=transforms
    )
    for time in range(3):
        buffer.add(row(time))
    keys = ["observation.state", "observation.goal", "next_observation.goal", "next.reward"]
    assert distinct(buffer.get_batch(100)[0], *keys) == [[0, 2, 2, -1], [1, 2, 2, 0]]


def test_a_leaf_is_stacked_without_the_keys_that_begin_with_its_name():
    record = flat_step(0, **{"observation.state.speed": 5.0})
    stack = FrameStack("observation.state", 2)
    buffer = ReplayBuffer(
        spec_like(record), 1, episodes=flat_episodes("next_step"), transforms=[stack]
    )
    buffer.add(record)
    batch, _ = buffer.get_batch(100)
    assert distinct(batch, "observation.state", "observation.state.speed") == [[0, 0, 5]]


def test_a_field_that_is_partly_nested_and_partly_flat_is_refused():
    spec = spec_like(step(0) | {"observation.more": 0.0})
    with pytest.raises(FieldError, match=r"spread over .*observation\.more"):
        ReplayBuffer(spec, 1, episodes="next_step", transforms=[NStep(1, 1)])


def test_a_group_of_flat_keys_can_be_read_and_set():
    buffer = ReplayBuffer(spec_like(flat_step(0)), 1)
    buffer.add(flat_step(0))
    buffer.set_field("observation", 0, 0, {"state": 7, "image": 8})
    assert buffer.get_field("observation", 0, 0) == {"state": 7, "image": 8}


DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]
EDGES = [0, 1, 2, -1, 127, 128, 255, 256, 2**31, 2**63, -(2**63), 2**64, 0.5, -0.0, np.nan, np.inf]


@settings(max_examples=300)
@given(st.sampled_from(DTYPES), st.sampled_from(DTYPES[:6]), st.data())
def test_a_discrete_field_takes_exactly_the_values_that_it_can_hold(sent, stored, data):
    with np.errstate(all="ignore"):
        values = np.array(data.draw(st.lists(st.sampled_from(EDGES), min_size=1, max_size=2)), "f8")
        values = values.astype(sent)
    low, high = (0, 1) if stored == "bool" else (np.iinfo(stored).min, np.iinfo(stored).max)
    fits = all(low <= value <= high and value % 1 == 0 for value in values.tolist())
    items = DataBuffer(TensorSpec((), stored), 2)
    form = data.draw(st.sampled_from([np.asarray, torch.from_numpy, lambda x: x[:, None]]))
    if fits:
        items.add_batch(form(values))
        assert items.get_all().tolist() == values.tolist()
    else:
        with pytest.raises(DTypeError):
            items.add_batch(form(values))


def test_an_integer_that_a_list_would_round_is_refused():
    with pytest.raises(DTypeError, match="pass an array"):
        DataBuffer(TensorSpec((), torch.int64), 2).add_batch([2**53 + 1, 1.0])


def test_flags_and_priorities_may_be_columns_of_floats():
    spec = {"terminated": TensorSpec((), torch.bool), "truncated": TensorSpec((), torch.bool)}
    buffer = ReplayBuffer(spec, 2, episodes="transitions", selector=Prioritized(1, eps=0), seed=0)
    for _ in range(2):
        buffer.add_batch({"terminated": np.float32([[1], [0]]), "truncated": np.uint8([0, 0])})
    assert buffer.get_episode_begin_position([1, 1], [0, 1]).tolist() == [1, 0]
    buffer.update_priority([0, 0, 1, 1], [0, 1, 0, 1], torch.tensor([[0.0], [0], [1], [0]]))
    _, info = buffer.get_batch(20)
    assert (info.env_ids.tolist(), info.positions.tolist()) == ([1] * 20, [0] * 20)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32, torch.int64])
def test_the_dtypes_of_jax_are_read_by_value(stored):
    names = ["bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3b11fnuz", "int4"]
    for dtype in [getattr(ml_dtypes, name) for name in names]:
        buffer = ReplayBuffer(TensorSpec((), stored), 1)
        buffer.extend(np.array([[3, -2]], dtype))
        buffer.add(dtype(6))
        assert buffer.gather_all()[0].tolist() == [[3, -2, 6]]


def test_every_bfloat16_of_jax_comes_back_bit_for_bit():
    bits = np.arange(2**16).astype(np.int16)
    bits = bits[bits & 0x7FFF <= 0x7F80]  # all but NaN
    values = bits.view(ml_dtypes.bfloat16)
    items = DataBuffer(spec_like(values[0]), len(values))
    items.add_batch(values)
    assert items.get_all().dtype is torch.bfloat16
    assert items.get_all().view(torch.int16).tolist() == bits.tolist()


def test_the_containers_of_hydra_hold_shapes_specs_and_parts():
    shape = OmegaConf.create({"shape": [2, "${size}"], "size": 3}).shape
    arguments = {
        "data_spec": spec_like(step(0)) | {"action": TensorSpec(shape)},
        "episodes": Episodes("next_step"),
        "selector": Prioritized(0.5),
        "transforms": [FrameStack("observation", 2), NStep(3, 0.5)],
    }
    config = OmegaConf.create(arguments, flags={"allow_objects": True})
    buffer = ReplayBuffer(num_environments=1, **config)
    assert buffer.data_spec["action"].shape == (2, 3)
    assert {name: getattr(buffer, name) for name in arguments} == arguments | {
        "transforms": tuple(arguments["transforms"])
    }


def test_the_lists_of_hydra_are_settings_of_transforms():
    assert Normalize(OmegaConf.create(["reward"])) == Normalize(["reward"])
    assert Chunk("reward", OmegaConf.create([0, 2])) == Chunk("reward", [0, 2])


class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Dict(n=gymnasium.spaces.Discrete(9))

    def reset(self, *, seed=None, options=None):
        return types.MappingProxyType({"n": 0}), {}

    def step(self, action):
        return as_dataclass(action), 0.0, False, False, {}


def test_a_vector_env_takes_actions_and_observations_in_any_named_container():
    with SharedVectorEnv([Echo] * 2, 1) as envs:
        envs.reset()
        for number, form in enumerate(FORMS.values()):
            observation = envs.step(form({"n": torch.tensor([[number], [8.0]])}))[0]
            assert observation["n"].tolist() == [number, 8]
