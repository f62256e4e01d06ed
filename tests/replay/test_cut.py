"""Episodes that were closed before their end came, on each engine."""

import copy
import multiprocessing
import os
import signal

import numpy as np
import pytest

import alfbuf
from alfbuf import ReplayBuffer
from alfbuf.data import from_arrays
from alfbuf.errors import DTypeError, NotEnoughDataError, OutOfRangeError
from alfbuf.replay import EpisodeReturn, Episodes, NStep, Prioritized, Transform
from tests.engine.gpu.places import KINDS, use_place
from tests.replay.helpers import NUMBER, STEP, distinct, episode


@pytest.fixture(params=["host", *KINDS])
def device(request):
    if request.param == "host":
        yield "cpu"
        return
    with use_place(request.param) as place:
        yield place.device


def new_buffer(layout="no_final", envs=1, spec=STEP, max_length=16, **options):
    options = {"transforms": [EpisodeReturn(1)], "seed": 0} | options
    return ReplayBuffer(spec, envs, max_length, episodes=layout, **options)


def write(buffer, observations, ending=None, env=0):
    """Each step's reward is 1, so a return counts the steps that are left."""
    steps = episode(observations, [1] * len(observations), ending)
    buffer.extend({name: np.array([steps[name]]) for name in buffer.data_spec}, [env])


def returns_in(buffer):
    batch, _ = buffer.get_batch(300)
    return dict(distinct(batch["observation"], batch["discounted_return"]))


def cut_flags(buffer):
    return buffer.list_episodes().is_cut.tolist()


def whole_cut_whole(**options):
    buffer = new_buffer(**options)
    write(buffer, [0, 1], "terminated")
    write(buffer, [10, 11, 12])
    buffer.end_episodes()
    write(buffer, [20, 21], "truncated")
    return buffer


WHOLE_RETURNS = {0: 2, 1: 1, 20: 2, 21: 1}


@pytest.mark.parametrize("selector", [None, Prioritized()])
def test_a_cut_episode_is_listed_and_never_drawn(device, selector):
    buffer = whole_cut_whole(device=device, selector=selector)
    assert cut_flags(buffer) == [False, True, False]
    assert returns_in(buffer) == WHOLE_RETURNS
    assert distinct(buffer.get_episodes(100)[0]["observation"]) == {(0, 1), (20, 21)}
    for boundary in ("cross", "within"):
        windows = buffer.get_batch(100, 2, boundary=boundary)[0]["observation"]
        assert distinct(windows) == {(0, 1), (20, 21)}
    (batch, _), *_ = buffer.batches(100, shuffle=False)
    assert batch["observation"].tolist() == [0, 1, 20, 21]
    cut = buffer.list_episodes().select(1)
    assert buffer.get_episode(cut)[1].mask.tolist() == [False] * 3
    assert buffer.get_episode(cut, transformed=False)[1].mask.tolist() == [True] * 3


def test_errors_say_that_an_episode_is_cut(device):
    buffer = whole_cut_whole(device=device)
    with pytest.raises(OutOfRangeError, match=r"EpisodeReturn needs .* its episode is cut"):
        buffer.read(0, 3)
    with pytest.raises(OutOfRangeError, match="the episode at position 2 is cut"):
        buffer.read(0, 1, 2)
    listed = buffer.list_episodes()
    buffer.drop_episodes(listed.select(~listed.is_cut))
    for draw in (buffer.get_batch, buffer.get_episodes):
        with pytest.raises(NotEnoughDataError, match=r"1 of 1 are cut.*cut=False"):
            draw(1)


class ReadsToTheEnd(Transform):
    def reach(self, episodes):
        return 0, float("inf")

    def output_spec(self, spec, episodes):
        return spec

    def bind(self, read, rows, rng):
        return read


class TakesCutEpisodes(ReadsToTheEnd):
    takes_cut_episodes = True


@pytest.mark.parametrize(
    ("transform", "drawn"),
    [
        (NStep(2, 1), {0, 1, 10, 11, 20}),
        (ReadsToTheEnd(), {0, 1, 20, 21}),
        (TakesCutEpisodes(), {0, 1, 10, 11, 12, 20, 21}),
    ],
)
def test_only_transforms_that_need_an_end_bar_it(engine_name, transform, drawn):
    batch, _ = whole_cut_whole(transforms=[transform]).get_batch(300)
    assert distinct(batch["observation"]) == drawn


def test_a_later_episode_in_the_same_slots_is_not_cut(device):
    buffer = new_buffer(device=device, max_length=2)
    write(buffer, [0])
    buffer.end_episodes()
    write(buffer, [10], "terminated")
    write(buffer, [20], "terminated")
    assert returns_in(buffer) == {10: 1, 20: 1}
    assert cut_flags(buffer) == [False, False]


def test_a_complete_episode_in_a_cut_ones_slot_is_not_cut(device):
    buffer = new_buffer(device=device, max_length=1)
    write(buffer, [0])
    buffer.end_episodes()
    assert cut_flags(buffer) == [True]
    write(buffer, [10])
    buffer.end_episodes(cut=False)
    assert returns_in(buffer) == {10: 1}
    assert cut_flags(buffer) == [False]


def test_an_added_episode_is_whole_without_a_flag_and_cuts_the_open_one(device):
    buffer = new_buffer(device=device)
    write(buffer, [0, 1])
    buffer.add_episode(episode([10, 11], [1, 1], None))
    buffer.end_episodes()
    assert returns_in(buffer) == {10: 2, 11: 1}
    assert cut_flags(buffer) == [True, False]


def test_end_episodes_can_be_told_that_an_episode_is_complete(device):
    buffer = new_buffer(device=device)
    write(buffer, [0, 1])
    with pytest.raises(DTypeError, match="cut must be"):
        buffer.end_episodes(cut="no")
    buffer.end_episodes(cut=False)
    assert returns_in(buffer) == {0: 2, 1: 1}
    assert cut_flags(buffer) == [False]


def test_a_missing_final_row_cuts_only_if_a_reward_is_lost(device):
    buffer = new_buffer("next_step", 2, device=device)
    write(buffer, [0, 1], "terminated", env=0)
    write(buffer, [10, 11], "truncated", env=1)
    buffer.end_episodes()
    assert returns_in(buffer) == {0: 2, 1: 1}
    assert cut_flags(buffer) == [False, True]


WITHOUT_TRUNCATED = {
    "layout": Episodes("no_final", truncated=None),
    "spec": {name: spec for name, spec in STEP.items() if name != "truncated"},
}


def test_without_a_truncated_field_end_episodes_stands_for_it(device):
    buffer = new_buffer(**WITHOUT_TRUNCATED, device=device)
    write(buffer, [0, 1])
    buffer.end_episodes()
    write(buffer, [10])
    buffer.end_episodes(cut=True)
    write(buffer, [20])
    buffer.load_state_dict(buffer.state_dict())
    buffer.end_episodes()
    assert returns_in(buffer) == {0: 2, 1: 1}
    assert cut_flags(buffer) == [False, True, True]


@pytest.mark.parametrize("continues", [False, True])
def test_a_restore_cuts_unless_the_episode_goes_on(device, continues):
    buffer = new_buffer(device=device)
    write(buffer, [0, 1])
    buffer.load_state_dict(buffer.state_dict())
    assert cut_flags(buffer) == [True]
    if continues:
        buffer.continue_episodes()
    write(buffer, [2], "terminated")
    assert returns_in(buffer) == ({0: 3, 1: 2, 2: 1} if continues else {2: 1})
    assert cut_flags(buffer) == ([False] if continues else [True, False])


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_that_a_device_skips_cuts(kind):
    with use_place(kind) as place:
        buffer = new_buffer(device=place.device, selector=Prioritized(), sync=False)
        write(buffer, [0], "terminated")
        write(buffer, [10, 11])
        assert cut_flags(buffer) == [False, False]
        step = buffer.get_field(None, [0], [1])
        buffer.add_batch(step, priorities=-step["reward"])
        with pytest.raises(ValueError, match="skipped"):
            buffer.check()
        assert returns_in(buffer) == {0: 1}
        assert cut_flags(buffer) == [False, True]


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_sees_a_cut_that_comes_after_its_capture(kind):
    with use_place(kind) as place:
        buffer = new_buffer(device=place.device, sync=False)
        write(buffer, [0], "terminated")
        write(buffer, [10])
        buffer.get_batch(50)
        with place.capture() as graph:
            batch, _ = buffer.get_batch(50)
        buffer.load_state_dict(buffer.state_dict())
        graph.replay()
        assert distinct(batch["observation"]) == {0}
        buffer.continue_episodes()
        write(buffer, [11], "terminated")
        write(buffer, [20])
        buffer.end_episodes()
        graph.replay()
        assert distinct(batch["observation"]) == {0, 10, 11}
        assert cut_flags(buffer) == [False, False, True]


def write_and_die(buffer):
    write(buffer, [0, 1])
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
@pytest.mark.parametrize("calls_end_episodes", [False, True])
@pytest.mark.parametrize("options", [{}, WITHOUT_TRUNCATED])
def test_a_writer_that_dies_leaves_a_cut_episode(options, calls_end_episodes):
    buffer = new_buffer(**options, allow_multiprocess=True)
    writer = multiprocessing.get_context("fork").Process(target=write_and_die, args=(buffer,))
    writer.start()
    writer.join()
    if calls_end_episodes:
        buffer.end_episodes()
    write(buffer, [10], "terminated")
    assert returns_in(buffer) == {10: 1}
    assert cut_flags(buffer) == [True, False]


def test_every_format_keeps_cuts(engine_name, tmp_path):
    buffer = whole_cut_whole(path=tmp_path / "folder")
    buffer.save(tmp_path / "file")
    restored = new_buffer()
    restored.load_state_dict(buffer.state_dict())
    others = [restored, copy.deepcopy(buffer), alfbuf.load(tmp_path / "file")]
    others.append(alfbuf.load(tmp_path / "file", num_environments=2))
    buffer.flush()
    del buffer
    for other in [*others, alfbuf.load(tmp_path / "folder")]:
        assert returns_in(other) == WHOLE_RETURNS
        assert sum(cut_flags(other)) == 1


@pytest.mark.parametrize("layout", ["no_final", "next_step", "same_step", "transitions"])
def test_a_copy_keeps_cuts_and_makes_its_own(device, layout):
    source = new_buffer("next_step", 2, device=device)
    write(source, [0, 1, 2])
    source.end_episodes()
    source.add_episode(episode([10, 11], [1, 1], None), final_observation=12)
    write(source, [20, 21, 22])
    write(source, [30, 31, 32], env=1)
    spec = STEP | ({"next_observation": NUMBER} if layout == "transitions" else {})
    target = new_buffer(layout, spec=spec, device=device)
    own = episode([40, 41], [1, 1], None) | {"next_observation": [41, 42]}
    target.extend({name: np.array([own[name]]) for name in spec})
    target.copy_from(source)
    assert returns_in(target) == {10: 2, 11: 1}
    assert cut_flags(target) == [True, True, False, True, True]
    assert target.list_episodes().is_closed.tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("truncated", ["truncated", None])
@pytest.mark.parametrize("ends", [{"episode_ends": [2, 5]}, {}])
def test_imported_episodes_are_whole(truncated, ends):
    arrays = {"observation": np.arange(5), "reward": np.ones(5), "terminated": np.arange(5) == 1}
    layout = Episodes("no_final", truncated=truncated)
    buffer = from_arrays(arrays, episodes=layout, transforms=[EpisodeReturn(1)], **ends)
    assert returns_in(buffer) == {0: 2, 1: 1, 2: 3, 3: 2, 4: 1}
    assert cut_flags(buffer) == [False, False]


def test_an_episode_whose_end_a_power_cut_took_is_cut(tmp_path):
    buffer = new_buffer(path=tmp_path / "folder")
    write(buffer, [0, 1], "terminated")
    write(buffer, [10, 11])
    buffer.flush()
    write(buffer, [987_654_321], "terminated")
    copied = tmp_path / "copied"
    copied.mkdir()
    last_row = np.int64(987_654_321).tobytes()
    for file in (tmp_path / "folder").glob("alfbuf.*"):
        if file.suffix in (".bin", ".json"):
            (copied / file.name).write_bytes(file.read_bytes().replace(last_row, bytes(8)))
    recovered = alfbuf.load(copied)
    assert len(recovered) == 4
    assert returns_in(recovered) == {0: 2, 1: 1}
    assert cut_flags(recovered) == [False, True]
