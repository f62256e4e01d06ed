"""What a release stored opens whole, and goes on. The random stream is no part of that."""

import json

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, load, nest
from alfbuf.distributed import ShardedReplay
from tests.experiments.runs import metrics, params
from tests.released import stories
from tests.replay import model, model_parts

every_format = pytest.mark.parametrize("form", ["state_dict.pt", "buffer.safetensors", "folder"])
every_layout = pytest.mark.parametrize("layout", stories.LAYOUTS)
ENVS = range(len(stories.SCRIPTS))


def opened(path, build, **arguments):
    if path.suffix != ".pt":
        return load(path, **arguments)
    buffer = build()
    buffer.load_state_dict(torch.load(path, weights_only=True))
    return buffer


def reopened(path, layout):
    """The story of a fixture, with the buffer that it left."""
    arguments = stories.replay_arguments(layout)
    own_code = {"transforms": arguments["transforms"]} if layout == "transitions" else {}
    story = stories.Story(layout).tell()
    story.buffer = opened(path, lambda: ReplayBuffer(**arguments), **own_code)
    story.model.was_loaded.update(ENVS)
    for name in ("data_spec", "selector", "limiter"):
        assert getattr(story.buffer, name) == arguments[name]
    assert list(story.buffer.transforms) == arguments["transforms"]
    return story


def assert_rows_match(record, index, wanted):
    for path, leaf in stories.flat(record).items():
        known = np.asarray(wanted[path]) != model_parts.ANY
        found = np.asarray(leaf[index], float)
        assert found[known] == pytest.approx(np.asarray(wanted[path], float)[known]), path


def check_contents(story):
    buffer = story.buffer
    assert buffer.get_current_position().tolist() == [*map(len, story.model.history)]
    assert len(buffer) == sum(len(story.model.stored(env)) for env in ENVS)
    rows, info = buffer.gather_all()
    for env in ENVS:
        for index, row in enumerate(story.model.stored(env)):
            assert_rows_match(rows, (env, index), row.fields)
            assert info.mask[env, index] == (not row.is_final)
            begin = buffer.get_episode_begin_position(row.position, env)
            assert begin == row.episode.rows[0].position
            assert info.is_last[env, index] == (
                row.episode.is_closed and row is row.episode.rows[-1]
            )


def check_samples(story):
    """The limiter's count, and each anchor's probability and values."""
    added = sum(map(len, story.model.history))
    allowed = stories.RATIO * (added - stories.MIN_SIZE) + stories.TOLERANCE - story.drawn
    assert (story.buffer.can_sample(allowed), story.buffer.can_sample(allowed + 1)) == (True, False)
    [chances] = story.model.chances(model.Window())
    size = round(25 / min(chances.values()))  # an anchor is missed with a chance under 1e-10
    batch, info = story.buffer.get_batch(size)
    story.drawn += size
    anchors = zip(info.env_ids.tolist(), info.positions.tolist(), strict=True)
    drawn = {anchor: index for index, anchor in enumerate(anchors)}
    assert {k: info.probabilities[v].item() for k, v in drawn.items()} == pytest.approx(chances)
    for (env, position), index in drawn.items():
        row = story.model.history[env][position]
        [goal] = story.model.goals(row)
        assert_rows_match(batch, index, story.model.transformed(row.episode, goal)[row.index])


def go_on(story, *checks):
    for script in ["", ".", ".T..", "..t"]:
        for env in ENVS:
            story.play(env, script, has_priorities=False)
        for check in checks:
            check(story)


@every_format
@every_layout
@pytest.mark.parametrize("continues", [False, True])
def test_a_replay_buffer(engine_name, copy_of, layout, form, continues):
    story = reopened(copy_of(layout) / form, layout)
    if continues:
        story.buffer.continue_episodes()
        story.model.was_loaded.clear()
    go_on(story, check_contents, check_samples)


@every_layout
def test_a_folder_opens_through_the_constructor_and_again_later(copy_of, layout):
    folder = copy_of(layout) / "folder"
    story = stories.Story(layout).tell()
    for _ in range(2):
        story.buffer = ReplayBuffer(**stories.replay_arguments(layout), path=folder)
        story.buffer.continue_episodes()
        go_on(story, check_contents, check_samples)
        story.buffer = None


def test_a_folder_whose_writer_was_killed_has_its_last_write(copy_of):
    folder = copy_of("killed")
    assert np.fromfile(folder / "alfbuf.bin", np.int64, 1, offset=72) > 0  # the journal is pending
    story = reopened(folder, "next_step")
    buffer = story.buffer
    story.buffer = None
    story.model.was_loaded.remove(0)
    story.play(0, "T!", has_priorities=False)
    story.model.was_loaded.add(0)
    story.buffer = buffer
    go_on(story, check_contents, check_samples)


@every_layout
def test_a_shard_checkpoint(remotes, copy_of, layout):
    arguments = stories.sharded_arguments(layout, copy_of(layout) / "shards")
    story = stories.Story(layout).tell()
    story.model.selector = getattr(story.model.selector, "base", story.model.selector)
    for _ in range(2):
        story.model.was_loaded.update(ENVS)
        with ShardedReplay(**arguments) as story.buffer:
            go_on(story, check_samples)
            story.buffer.save()


@every_format
@pytest.mark.parametrize("name", stories.PLAIN)
def test_every_class_dtype_and_container(engine_name, copy_of, name, form):
    def assert_holds(env, positions):
        assert buffer.get_earliest_position()[env] == positions[0]
        assert buffer.get_current_position()[env] == positions[-1] + 1
        found = stories.flat(buffer.get_field(None, env, [positions]))
        torch.testing.assert_close(
            found, stories.flat(stories.items(env, positions)), rtol=0, atol=0
        )

    buffer = opened(copy_of(name) / form, stories.PLAIN[name])
    fresh = stories.PLAIN[name]()
    assert (type(buffer), buffer.name, buffer.max_length) == (type(fresh), fresh.name, 4)
    assert stories.flat(buffer.data_spec) == stories.flat(stories.ITEM_SPEC)
    assert buffer.data_spec["pose"]._fields == stories.Pose._fields
    assert_holds(0, [3, 4, 5])
    if buffer.num_environments > 1:
        assert_holds(1, [0])
    buffer.dequeue([0])
    buffer.extend(stories.items(0, [6, 7]), [0])
    assert_holds(0, [4, 5, 6, 7])
    drawn = buffer.dequeue([0], 4) if name == "RingBuffer" else buffer.get_batch(4)
    angles = nest.get_field(drawn[0] if name == "ReplayBuffer" else drawn, "pose.angle.7")
    assert set(angles.ravel().tolist()) <= {12, 15, 18, 21, 40}


@pytest.mark.parametrize("name", ["her_bitflip", "sac_pendulum", "ppo_cartpole"])
def test_a_run_is_scored_and_resumed(alfbuf, copy_of, name):
    run = copy_of(f"experiments/{name}")
    summary = json.loads((run / "summary.json").read_text())
    rows = metrics(run)
    before = torch.load(run / "checkpoint.pt", weights_only=True)
    scored = json.loads(alfbuf("eval", run).out)
    assert scored["eval_return"] == pytest.approx(summary["eval_return"], rel=1e-3)
    longer = params(f"train.max_steps={summary['env_steps'] + 20}")
    resumed = json.loads(alfbuf("train", run / "config.gin", f"--root_dir={run}", *longer).out)
    assert resumed["updates"] > summary["updates"]
    assert metrics(run)[:-1] == rows
    if name != "ppo_cartpole":  # twenty steps leave some of the old rows in the ring
        key = "experience.buffer.data|action"
        kept = torch.load(run / "checkpoint.pt", weights_only=True)[key] == before[key]
        assert 0.4 < kept.float().mean() < 1
