"""Dotted, nested and sibling keys, through every transform.

The oracle knows a spec only as a list of paths. A field is the leaf that has its path, or else all
the leaves whose paths begin with it.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

import alfbuf
from alfbuf import ReplayBuffer, TensorSpec, nest
from alfbuf.errors import FieldError, ShapeError
from alfbuf.nest.fields import without_fields
from alfbuf.replay import (
    Chunk,
    EpisodeReturn,
    FrameStack,
    Hindsight,
    Map,
    Normalize,
    NStep,
    Transform,
)
from tests.conftest import use_engine
from tests.replay.helpers import STEP, episode

STEPS = 4
GAMMA = 0.5
ACHIEVED = "observation.achieved_goal"
DESIRED = "observation.desired_goal"
FLAGS = ["terminated", "truncated"]
SEEN = ["observation.a", "observation.a.b", "observation.a.b.c", "observation.ab", f"{DESIRED}.x"]
OTHERS = ["action", "action.joint", "action.joint.0", "action.grip", "reward.cost", "terminated.by"]


def named(field, paths):
    return [field] if field in paths else [path for path in paths if path.startswith(f"{field}.")]


def spelled(draw, leaves):
    """A nest with these paths, in which each group is a dict or dotted keys, in any order."""
    result = {}
    for head in dict.fromkeys(path.partition(".")[0] for path in leaves):
        inner = {
            p.removeprefix(f"{head}."): v
            for p, v in leaves.items()
            if p[: len(head) + 1] == f"{head}."
        }
        if head in leaves:
            result[head] = leaves[head]
        if head in leaves or draw(st.booleans()):
            result |= {f"{head}.{key}": item for key, item in spelled(draw, inner).items()}
        else:
            result[head] = spelled(draw, inner)
    return dict(draw(st.permutations([*result.items()])))


class Negated(Transform):
    def __init__(self, path):
        self.path = path

    def bind(self, read, rows, rng):
        return lambda path, at: -read(path, at) if path == self.path else read(path, at)


class Story:
    """One episode that terminates. `values` has each leaf at every step, and once more after them.

    Each method gives a transform, and does to `values` what that should.
    """

    def __init__(self, draw, layout):
        self.draw = draw
        self.layout = layout
        self.has_goals = draw(st.booleans())
        paths = [ACHIEVED, DESIRED] if self.has_goals else ["observation"]
        paths += draw(st.lists(st.sampled_from(SEEN + OTHERS), min_size=2, unique=True))
        self.seen = named("observation", paths)
        self.values = {}
        for index, path in enumerate([*paths, "reward"]):
            is_scalar = path in (ACHIEVED, DESIRED, "reward")
            shape = () if is_scalar else draw(st.sampled_from([(), (1,), (7,), (2, 3), (500,)]))
            values = np.random.default_rng(index).integers(1, 99, (STEPS + 1, *shape))
            self.values[path] = values.astype(
                draw(st.sampled_from(["f4"] if is_scalar else ["f4", "f8", "i2"]))
            )
        self.fields = sorted(
            {*paths, *(path.rpartition(".")[0] for path in paths)} - {"", "terminated"}
        )
        self.values["terminated"] = np.arange(STEPS + 1) == STEPS - 1
        self.values["truncated"] = np.zeros(STEPS + 1, bool)
        self.following = np.arange(1, STEPS + 1) if layout == "transitions" else None

    def leaves(self):
        leaves = {path: values[:STEPS] for path, values in self.values.items()}
        if self.following is not None:
            leaves |= {f"next_{path}": self.values[path][self.following] for path in self.seen}
        return leaves

    def some_field(self, without=()):
        allowed = [field for field in self.fields if not {*named(field, self.values)} & {*without}]
        if not allowed:
            return None, []
        field = self.draw(st.sampled_from(allowed))
        return field, named(field, self.values)

    def hindsight(self):
        if not self.has_goals:
            return None
        achieved = self.values[ACHIEVED]
        self.values[DESIRED] = np.full_like(achieved, achieved[-1])
        self.values["reward"] = np.roll(achieved, -1) - achieved[-1]
        return Hindsight(torch.sub, "final", 1, "keep")

    def normalize(self):
        field, paths = self.some_field(without=[ACHIEVED, DESIRED, "reward"])
        for path in paths:
            values = self.values[path].astype(float)
            scaled = (values - values[:STEPS].mean(0)) / values[:STEPS].std(0).clip(0.01)
            self.values[path] = scaled.clip(-5, 5).astype(
                "f8" if self.values[path].dtype == "f8" else "f4"
            )
        return field and Normalize(field)

    def negate(self):
        path = self.draw(st.sampled_from([path for path in self.values if path not in FLAGS]))
        self.values[path] = -self.values[path]
        return Negated(path)

    def episode_return(self):
        self.values["discounted_return"] = self.sums(STEPS)
        return EpisodeReturn(GAMMA)

    def stack(self):
        field, paths = self.some_field(without=["reward"])
        for path in paths:
            self.values[path] = self.values[path][
                (np.arange(STEPS + 1)[:, None] + [-2, -1, 0]).clip(0)
            ]
        return field and FrameStack(field, 3)

    def chunks(self):
        wanted = np.arange(STEPS + 1)[:, None] + [-1, 0, 2]
        taken = ["reward", *self.seen]
        chunks = []
        for _ in range(self.draw(st.integers(0, 3))):
            field, paths = self.some_field(without=taken)
            if field:
                taken += paths
                chunks.append(Chunk(field, [-1, 0, 2]))
                self.values |= {p: self.values[p][wanted.clip(0, STEPS - 1)] for p in paths}
                self.values[f"is_pad.{field}"] = (wanted < 0) | (wanted >= STEPS)
        return chunks

    def n_step(self):
        self.following = (np.arange(STEPS) + 2).clip(max=STEPS)
        self.values["reward"] = self.sums(2)
        self.values["discount"] = np.float32([GAMMA**2] * (STEPS - 2) + [0, 0])
        self.values["terminated"] = self.values["terminated"][self.following - 1]
        return NStep(2, GAMMA)

    def sums(self, limit):
        rewards = self.values["reward"][:STEPS]
        runs = [rewards[first : first + limit] for first in range(STEPS)]
        return np.float32([sum(GAMMA**at * each for at, each in enumerate(run)) for run in runs])

    def transforms(self):
        makers = [self.hindsight, self.normalize, self.negate, self.episode_return, self.stack]
        transforms = [make() for make in makers if self.draw(st.booleans())] + self.chunks()
        transforms += [self.n_step()] if self.draw(st.booleans()) else []
        transforms += [Map(dict)] if self.draw(st.booleans()) else []
        return [transform for transform in transforms if transform]


def assert_leaves(batch, wanted):
    found = {path: leaf.numpy() for path, leaf in nest.flatten_with_path(batch)}
    assert found.keys() == wanted.keys()
    for path, leaf in found.items():
        assert (leaf.shape, leaf.dtype) == (wanted[path].shape, wanted[path].dtype), path
        np.testing.assert_allclose(leaf, wanted[path], 1e-5, 1e-5, err_msg=path)


@pytest.mark.parametrize("engine", ["c", "plain"])
@pytest.mark.parametrize("layout", ["next_step", "same_step", "transitions"])
@settings(max_examples=settings.default.max_examples // 2)
@given(data=st.data())
def test_a_field_is_its_leaf_or_else_all_that_begins_with_it(engine, layout, data):
    story = Story(data.draw, layout)
    stored = story.leaves()
    steps = spelled(data.draw, {path: stored[path] for path in story.values})
    if layout == "transitions":
        twins = {path: leaf for path, leaf in stored.items() if path not in story.values}
        steps |= spelled(data.draw, twins)
    final = {path: story.values[path][-1] for path in story.seen}
    final = None if layout == "transitions" else final.get("observation", final)
    spec = alfbuf.spec_like(nest.map_structure(lambda leaf: leaf[0], steps))
    transforms = story.transforms()
    note(f"{spec}\n{transforms}")
    with use_engine(engine), tempfile.TemporaryDirectory() as folder:
        buffer = ReplayBuffer(spec, 1, 8, episodes=layout, transforms=transforms, seed=0)
        buffer.add_episode(steps, final_observation=final)
        if data.draw(st.integers(0, 3)) == 3:
            buffer.save(Path(folder, "file"))
            buffer = alfbuf.load(Path(folder, "file"), transforms=transforms)

    wanted = story.leaves()
    everywhere = np.arange(STEPS)
    assert_leaves(buffer.read(0, everywhere)[0], wanted)
    batch, info = buffer.get_batch(16, 2, boundary="pad")
    anchors = {path: leaf[info.positions.numpy()] for path, leaf in wanted.items()}
    assert_leaves(nest.map_structure(lambda leaf: leaf[:, 0], batch), anchors)

    field, paths = story.some_field()
    some = buffer.read(0, everywhere, fields=[field])[0]
    assert_leaves(some, {path: wanted[path] for path in paths})
    part = buffer.get_field(field, 0, everywhere)
    assert_leaves({field: part}, {path: stored[path] for path in paths})
    buffer.set_field(field, 0, everywhere, nest.map_structure(torch.neg, part))
    negated = {path: -stored[path] for path in paths}
    assert_leaves(buffer.get_field(None, 0, everywhere), stored | negated)


def droid(*transforms):
    spec = STEP | {"action": TensorSpec((7,)), "action.joint": TensorSpec((500,))}
    buffer = ReplayBuffer(spec, 1, episodes="no_final", transforms=transforms, seed=0)
    actions = {"action": np.ones((60, 7)), "action.joint": np.full((60, 500), 2)}
    buffer.add_episode(episode(range(60)) | actions)
    return buffer


def test_a_leaf_is_chunked_without_the_keys_that_begin_with_its_name(engine_name):
    batch, _ = droid(Chunk("action", range(50))).get_batch(256)
    assert torch.equal(batch["action"], torch.ones(256, 50, 7))
    assert torch.equal(batch["action.joint"], torch.full((256, 500), 2.0))


@pytest.mark.parametrize("order", [1, -1])
def test_the_masks_of_two_such_chunks_lie_side_by_side(order):
    chunks = [Chunk("action", [0, 1]), Chunk("action.joint", [-1])]
    masks = droid(*chunks[::order]).read(0, 0)[0]["is_pad"]
    assert {key: mask.tolist() for key, mask in masks.items()} == {
        "action": [False, False],
        "action.joint": [True],
    }


def test_an_empty_dict_beside_dotted_keys_of_its_name_is_refused():
    spec = STEP | {"action": {}, "action.joint": TensorSpec((500,))}
    with pytest.raises(FieldError, match="spread over"):
        ReplayBuffer(spec, 1, episodes="no_final", transforms=[Chunk("action", range(50))])


@pytest.mark.parametrize("order", [1, -1])
def test_a_path_names_its_leaf_whatever_the_order_of_the_keys(order):
    record = dict([("a", {"b": {"c": 1}}), ("a.b", 2)][::order])
    assert nest.get_field(record, "a.b") == 2
    assert nest.set_field(record, "a.b", 3) == {"a": {"b": {"c": 1}}, "a.b": 3}
    assert without_fields(record, ["a.b"]) == {"a": {"b": {"c": 1}}}


def test_a_built_in_whose_subclass_promises_another_spec_is_refused():
    class Unstacked(FrameStack):
        def output_spec(self, spec, episodes):
            return spec

    with pytest.raises(ShapeError, match=r"'action\.joint'.*Unstacked promises"):
        droid(Unstacked("action.joint", 50))


@pytest.mark.parametrize("fault", ["fewer rows", "narrower dtype", "missing"])
def test_the_c_core_writes_to_no_output_of_the_wrong_size(fault):
    with use_engine("c"):
        buffer = droid(Chunk("action", range(50)), NStep(2, 0.5))
    maker = buffer.internals.sampler.batch_maker(None, "cross", 0, None)

    def spoiled(arrays, index):
        if fault == "missing":
            return arrays[:index]
        array = arrays[index]
        wrong = array[:-1].copy() if fault == "fewer rows" else np.empty(array.shape, np.uint8)
        is_same = wrong.nbytes == array.nbytes
        return [*arrays[:index], wrong[:1].copy() if is_same else wrong, *arrays[index + 1 :]]

    for index in range(len(maker.plan.outputs)):

        def sample(prepared, anchor_infos, row_infos, arrays, mode, index=index):
            return buffer.internals.engine.sample(
                prepared, anchor_infos, row_infos, spoiled(arrays, index), mode
            )

        with pytest.raises(ShapeError, match="does not have the size"):
            maker.make(64, 0, sample)
    outputs = spoiled([np.empty((4, 7), "f4")], 0)
    with pytest.raises(ShapeError, match="does not have the size"):
        buffer.internals.engine.gather([0], np.zeros(4, int), np.arange(4), outputs, None)


def test_a_copy_between_layouts_leaves_the_siblings_of_both_observations_alone():
    spec = STEP | {"observation.age": TensorSpec(()), "next_observation.age": TensorSpec(())}
    rows = ReplayBuffer(spec, 1, episodes="next_step")
    ages = {"observation.age": [5, 6], "next_observation.age": [7, 8]}
    rows.add_episode(episode([1, 2]) | ages, final_observation=3)
    pairs = ReplayBuffer(
        spec | {"next_observation": STEP["observation"]}, 1, episodes="transitions"
    )
    pairs.copy_from(rows)
    found = {path: leaf[0].tolist() for path, leaf in pairs.gather_all()[0].items()}
    assert found == found | ages | {"next_observation": [2, 3]}
    back = ReplayBuffer(spec, 1, episodes="next_step")
    back.copy_from(pairs)
    assert back.gather_all()[0]["observation.age"].tolist() == [[5, 6, 0]]
