"""Shards that die, stall or lose messages, and the checkpoints that they come back from."""

import errno
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch

from alfbuf import TensorSpec, errors
from alfbuf.distributed import ShardedReplay
from alfbuf.distributed.connections import MAX_PENDING_CALLS
from alfbuf.distributed.shard import Shard
from alfbuf.replay import NStep, Prioritized, SamplesPerInsert
from alfbuf.system import files
from tests.distributed.data import SPEC, fill, observations, step

FIXTURE = Path(__file__).parent / "fixtures" / "version_1"


def prioritized(folder, **options):
    selector = Prioritized(alpha=1, eps=0)
    options = {"num_environments": 2, "num_shards": 2, "data_spec": SPEC, "seed": 0} | options
    return ShardedReplay(max_length=4, selector=selector, checkpoint_dir=folder, **options)


def names_in(folder):
    return sorted(file.name for file in folder.iterdir() if file.name != ".lock")


def saved_observations(folder):
    """From a copy of the folder, since a replay may still be using it."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        with prioritized(copy) as replay:
            return observations(replay)


def probabilities(replay):
    replay.flush()
    batch, info = replay.get_batch(2000)
    return dict(zip(batch["observation"].tolist(), info.probabilities.tolist(), strict=True))


def write_fixture(folder):
    """What made the fixtures. Observations 2 to 5 of env 0 and 1000 of env 1 are left."""
    replay = prioritized(folder, limiter=SamplesPerInsert(1000, 0, 10_000))
    for time in range(6):
        replay.add_batch(step([0], time), [0], priorities=[max(time - 1, 1)])
    replay.add_batch(step([1], 0), [1], priorities=[10])
    replay.get_batch(5000)
    replay.selector.beta = 0.75  # which version 1 did not keep
    replay.save()
    replay.close()


@pytest.mark.parametrize("source", ["version 1", "version 2", "with a BOM and CRLF", "saved now"])
def test_a_checkpoint_brings_back_rows_priorities_and_counts(remotes, tmp_path, source):
    folder = tmp_path / "shards"
    fixture = FIXTURE.with_name("version_2") if source == "version 2" else FIXTURE
    write_fixture(folder) if source == "saved now" else shutil.copytree(fixture, folder)
    if "BOM" in source:
        text = (folder / "shards.json").read_text()
        (folder / "shards.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    replay = prioritized(folder, limiter=SamplesPerInsert(1000, 0, 10_000))
    assert replay.selector.beta == (0.75 if source in ("version 2", "saved now") else 0.4)
    assert replay.can_sample(12_000)  # 7,000 were due, and 5,000 drawn
    assert not replay.can_sample(12_001)
    assert probabilities(replay) == pytest.approx({2: 0.05, 3: 0.1, 4: 0.15, 5: 0.2, 1000: 0.5})
    fill(replay, [6], [0])  # evicts 2, and gets the largest priority of the other shard
    weights = {3: 2, 4: 3, 5: 4, 6: 10, 1000: 10}
    assert probabilities(replay) == pytest.approx(
        {key: value / 29 for key, value in weights.items()}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "newer release"),
        ({"version": 2}, "settings"),
        ({"version": 2, "settings": [0.5]}, "damaged"),
        ({"version": 2, "settings": [2000] * 16}, "alpha"),
        ({"saves": ["../x", 1]}, "damaged"),
        ({"largest_priority": -1}, "damaged"),
        ({"largest_priority": True}, "damaged"),
        ({"largest_priority": float("nan")}, "damaged"),
        ({"largest_priority": 1e300}, "damaged"),
        ({"saves": ""}, "damaged"),
        ({"saves": [1, 2**62]}, "damaged"),
        ({"added": 2**62}, "damaged"),
        ({"drawn": 2**62}, "damaged"),
        ({"drawn": 1.5}, "damaged"),
        ({"padding": " " * 2**20}, "at most 1 MiB"),
        ({"saves": [1, 7]}, r"shard-1\.7\.safetensors is missing"),
        ({"saves": [1]}, "2 envs in 1 shards, and not 2 in 2"),
    ],
)
def test_a_wrong_manifest_is_refused(remotes, tmp_path, change, message):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "shards.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(errors.FormatError, match=message):
        prioritized(tmp_path)
    assert all(remote.state == "dead" for remote in remotes)
    assert names_in(tmp_path) == names_in(FIXTURE)


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.symlink_to("gone")])
def test_a_manifest_that_is_no_file_is_refused(remotes, tmp_path, make):
    make(tmp_path / "shards.json")
    with pytest.raises(errors.FormatError, match="expected a file"):
        prioritized(tmp_path)


def test_a_checkpoint_dir_that_is_a_file_is_refused(remotes, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(errors.InvalidValueError, match="cannot save to"):
        prioritized(tmp_path / "file")


def save_until_killed(folder, call):
    """SIGKILL comes just before the save's nth call that syncs, renames or deletes."""
    replay = prioritized(folder)
    fill(replay, [1])
    calls = itertools.count()

    def watch(frame, event, function):
        is_step = event == "c_call" and function in (os.fsync, os.replace, os.unlink)
        if is_step and next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    replay.save()


def test_a_save_killed_at_any_point_leaves_one_whole_checkpoint_and_no_more(remotes, tmp_path):
    outcomes = set()
    for call in itertools.count():
        folder = tmp_path / str(call)
        replay = prioritized(folder)
        fill(replay, [0])
        replay.save()
        replay.close()
        (folder / "notes.partial").touch()  # the user's own
        saver = multiprocessing.get_context("fork").Process(
            target=save_until_killed, args=(folder, call)
        )
        saver.start()
        saver.join()
        saves = {(0, 1000): 1, (0, 1, 1000, 1001): 2}[*sorted(observations(prioritized(folder)))]
        shard_files = [f"shard-{shard}.{saves}.safetensors" for shard in (0, 1)]
        assert names_in(folder) == ["notes.partial", *shard_files, "shards.json"]
        if saver.exitcode != -signal.SIGKILL:
            break
        outcomes.add(saves)
    assert (saver.exitcode, outcomes) == (0, {1, 2})


def test_the_draft_of_a_missing_shard_goes_at_the_next_save(remotes, tmp_path):
    replay = prioritized(tmp_path, patience=0.01, skip_missing_shards=True)
    replay.save()
    (tmp_path / "shard-1.2.safetensors.0123abcd.partial").touch()
    remotes[1].become("cut off")
    replay.save()
    assert names_in(tmp_path) == ["shard-0.2.safetensors", "shard-1.1.safetensors", "shards.json"]


@pytest.mark.parametrize("draft", ["shards.json.partial", "shards.json.alfbuf-0123abcd.partial"])
def test_the_manifests_draft_of_a_killed_run_is_removed(remotes, tmp_path, draft):
    """The first name is that of release 0.1.0."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    (tmp_path / draft).touch()
    prioritized(tmp_path)
    assert names_in(tmp_path) == names_in(FIXTURE)


def test_a_save_that_fails_after_replacing_the_manifest_keeps_its_files(
    remotes, tmp_path, monkeypatch
):
    replay = prioritized(tmp_path)
    fill(replay, [0])
    replay.save()
    fill(replay, [1])
    sync_folder = files.sync_folder

    def fail_once_after_the_new_manifest(folder):
        if json.loads((folder / "shards.json").read_text())["saves"] == [2, 2]:
            monkeypatch.setattr(files, "sync_folder", sync_folder)
            raise OSError(errno.EIO, "cannot sync")
        sync_folder(folder)

    monkeypatch.setattr(files, "sync_folder", fail_once_after_the_new_manifest)
    with pytest.raises(errors.InvalidValueError, match="cannot sync"):
        replay.save()
    assert saved_observations(tmp_path) == {0, 1, 1000, 1001}


def test_shard_files_whose_manifest_is_lost_are_not_deleted(remotes, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "shards.json").unlink()
    prioritized(tmp_path)
    assert names_in(tmp_path) == ["shard-0.1.safetensors", "shard-1.1.safetensors"]


def test_another_buffers_or_a_cut_file_is_refused(remotes, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    with pytest.raises(errors.FormatError, match="episodes"):
        prioritized(tmp_path, episodes="next_step")
    with pytest.raises(errors.FormatError):
        prioritized(tmp_path, data_spec=SPEC | {"reward": TensorSpec((2,))})
    file = tmp_path / "shard-1.1.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(errors.FormatError, match="shard-1"):
        prioritized(tmp_path)


def test_a_failed_save_leaves_the_last_checkpoint(remotes, tmp_path):
    replay = prioritized(tmp_path)
    fill(replay, [0])
    replay.save()
    fill(replay, [1])
    (tmp_path / "shard-1.2.safetensors").mkdir()
    with pytest.raises(errors.InvalidValueError, match=r"cannot save to .*shard-1\.2"):
        replay.save()
    assert not (tmp_path / "shard-0.2.safetensors").exists()
    assert saved_observations(tmp_path) == {0, 1000}
    (tmp_path / "shard-1.2.safetensors").rmdir()
    replay.save()
    assert saved_observations(tmp_path) == {0, 1, 1000, 1001}
    assert names_in(tmp_path) == ["shard-0.2.safetensors", "shard-1.2.safetensors", "shards.json"]


def test_a_save_needs_a_folder_that_all_can_see(remotes, tmp_path):
    with pytest.raises(errors.StateError, match="checkpoint_dir"):
        prioritized(None).save()
    replay = prioritized(tmp_path)
    remotes[-1].guest.save = lambda file: remotes[-1].guest.exchange()
    with pytest.raises(errors.StateError, match="shared folder"):
        replay.save()


def test_a_dead_shard_comes_back_from_its_checkpoint(remotes, tmp_path, caplog):
    replay = prioritized(tmp_path)
    fill(replay, [0])
    replay.save()
    fill(replay, [1, 2])
    replay.flush()
    remotes[1].kill()
    assert probabilities(replay) == pytest.approx(dict.fromkeys([0, 1, 2, 1000], 1 / 4))
    assert "shard 1 (envs 1 to 1) died" in caplog.text
    assert "is back, with 1 rows" in caplog.text
    assert [remote.node for remote in remotes] == ["a", "b", "b"]

    fill(replay, [7], [1])  # in the place that position 1 had
    replay.update_priority([0, 1, 1], [1, 1, 2], [6, 0, 0])
    assert probabilities(replay) == pytest.approx({0: 0.1, 1: 0.6, 2: 0.1, 1000: 0.1, 1007: 0.1})
    batch, info = replay.get_batch(2000)
    replay.update_priority(info.env_ids, info.positions, batch["observation"] == 1007)
    assert probabilities(replay) == {1007: 1}


@pytest.mark.parametrize("name", ["OutOfMemoryError", "NodeDiedError", "RuntimeEnvSetupError"])
def test_a_shard_comes_back_whatever_ray_calls_its_death(remotes, tmp_path, caplog, name):
    from ray import exceptions

    replay = prioritized(tmp_path)
    fill(replay, [0])
    replay.save()
    remotes[1].become(getattr(exceptions, name)(""))
    replay.flush()
    assert replay.missing_shards == []
    assert observations(replay) == {0, 1000}
    assert "shard 1 (envs 1 to 1) died" in caplog.text


def test_a_shard_that_fails_within_a_round_leaves_right_probabilities(remotes):
    replay = ShardedReplay(SPEC, 3, num_shards=3, prefetch=4, patience=0.01, seed=0)
    fill(replay, range(5))
    replay.get_batch(100)
    remotes[2].become("paused")
    infos = [replay.get_batch(100)[1] for _ in range(20)]
    for info in infos:
        anchors = 15 if (info.env_ids == 2).any() else 10
        torch.testing.assert_close(info.probabilities, torch.full((100,), 1 / anchors))
    assert infos[-1].env_ids.unique().tolist() == [0, 1]


def test_a_stalled_shard_has_a_bounded_backlog_and_keeps_its_rows(remotes, tmp_path, caplog):
    replay = prioritized(tmp_path, write_steps=1, patience=0.01, skip_missing_shards=True)
    fill(replay, [0])
    replay.save()
    remotes[1].become("paused")
    fill(replay, range(1, 100))
    assert len(remotes[1].waiting) == MAX_PENDING_CALLS + 1  # and one that asks whether it is back
    assert replay.missing_shards == [1]
    assert caplog.text.count("going on without it") == 1
    assert observations(replay) == {96, 97, 98, 99}
    replay.save()
    assert saved_observations(tmp_path) == {96, 97, 98, 99, 1000}
    remotes[1].become("up")
    assert replay.missing_shards == []
    assert len(replay) == 8


def test_with_every_shard_away_a_batch_times_out(remotes):
    replay = ShardedReplay(SPEC, 1, num_shards=1)
    fill(replay, [0])
    remotes[0].become("cut off")
    with pytest.raises(errors.WaitTimeoutError):
        replay.get_batch(1, timeout=0.05)


@pytest.mark.parametrize("lost", [[1], [2], [3], [2, 3], [3, 4]])
def test_no_transition_crosses_lost_steps(remotes, lost):
    """Rows 0 to 2 are an episode, 3 is its final row, and 4 to 7 begin the next."""
    parts = {"episodes": "next_step", "transforms": [NStep(1, 0.5)]}
    replay = ShardedReplay(SPEC, 1, **parts, num_shards=1, skip_missing_shards=True)
    for time in range(8):
        remotes[0].become("cut off" if time in lost else "up")
        while time not in lost and replay.missing_shards:
            pass
        replay.add_batch(step([0], time, terminated=time == 2))
        replay.flush()
    batch = replay.get_batch(500)[0]
    goes_on = batch["discount"] > 0
    assert torch.equal(batch["next_observation"][goes_on], batch["observation"][goes_on] + 1)
    known = {time for time in (0, 1, 4, 5, 6) if time not in lost and time + 1 not in lost}
    assert set(batch["observation"].tolist()) == known | ({2} - {*lost})


def test_a_shard_that_dies_at_every_start_is_given_up(remotes, monkeypatch):
    replay = ShardedReplay(SPEC, 2, num_shards=2)
    original = type(remotes[0]).call

    def call(self, *arguments):
        if self is not remotes[0]:
            self.state = "dead"
        return original(self, *arguments)

    monkeypatch.setattr(type(remotes[0]), "call", call)
    with pytest.raises(errors.WorkerError, match="after 3 restarts in a row, shard 1"):
        for _ in range(10):
            replay.flush()
    assert len(remotes) == 2 + 3


def test_an_error_in_a_draw_is_that_batchs_alone(remotes, monkeypatch):
    replay = ShardedReplay(SPEC, 2, num_shards=2)
    fill(replay, [0])
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "_sample", lambda *_: 1 / 0)
        with pytest.raises(errors.WorkerError, match=r"(?s)shard 0.*ZeroDivisionError"):
            replay.get_batch(1)
    assert observations(replay) == {0, 1000}


def stalled_replay(remotes, folder=None):
    """Shard 1 is missing, and env 1 has written all that can wait for it. Also gives how much."""
    options = {"episodes": "next_step", "write_steps": 2, "patience": 0.01, "prefetch": 0}
    replay = ShardedReplay(SPEC, 2, num_shards=2, checkpoint_dir=folder, **options)
    remotes[1].become("paused")
    with pytest.raises(errors.WaitTimeoutError, match=r"shard 1.*skip_missing_shards"):
        for written in range(100):
            replay.add_batch(step([0, 1], written), timeout=0)
    return replay, written


@pytest.mark.parametrize("call", ["add_batch", "end_episodes", "flush", "save"])
def test_no_step_is_dropped_while_a_shard_is_slow(remotes, tmp_path, call):
    replay, written = stalled_replay(remotes, tmp_path)
    fill(replay, range(written, 30), [0])  # the other shard's envs go on
    arguments = {"add_batch": [step([1], written), [1]], "end_episodes": [[1]]}.get(call, [])
    caller = threading.Thread(target=getattr(replay, call), args=arguments, daemon=True)
    caller.start()
    caller.join(0.1)
    assert caller.is_alive()
    with replay.intake.lock:
        remotes[1].become("up")
    caller.join(60)
    assert not caller.is_alive()
    fill(replay, range(written + (call == "add_batch"), 30), [1])
    batch, info = replay.get_batch(3000, 1)
    seen = batch["observation"][:, 0]
    final_rows = {999 + written} if call == "end_episodes" else set()  # which are no anchors
    assert set(seen.tolist()) == {*range(30), *range(1000, 1030)} - final_rows
    firsts = set(seen[info.is_first[:, 0]].tolist())
    assert firsts == ({0, 1000, 1000 + written} if call == "end_episodes" else {0, 1000})


def test_a_save_during_which_a_shard_dies_raises_and_keeps_the_last(remotes, tmp_path):
    replay = prioritized(tmp_path)
    fill(replay, [0])
    replay.save()
    fill(replay, [1])
    victim = remotes[1]
    call = remotes[1].call

    def die_in_save(method, *arguments):
        victim.state = "dead" if method == "save" else victim.state
        return call(method, *arguments)

    victim.call = die_in_save
    with pytest.raises(errors.WorkerError, match=r"shards \[1\] failed during the save"):
        replay.save()
    assert saved_observations(tmp_path) == {0, 1000}


def test_a_folder_serves_one_replay_of_this_process_at_a_time(remotes, tmp_path):
    with prioritized(tmp_path) as first:
        fill(first, [0])
        with pytest.raises(errors.StateError, match="in use by another ShardedReplay"):
            prioritized(tmp_path / ".." / tmp_path.name)
        first.save()
    second = prioritized(tmp_path)
    first.close()  # again, which must not free the folder
    with pytest.raises(errors.StateError, match="in use"):
        prioritized(tmp_path)
    assert observations(second) == {0, 1000}


def test_a_folder_is_held_until_the_process_that_has_it_is_killed(remotes, tmp_path):
    context = multiprocessing.get_context("fork")
    has_it = context.Event()

    def hold():
        with prioritized(tmp_path):
            has_it.set()
            signal.pause()

    holder = context.Process(target=hold, daemon=True)
    holder.start()
    try:
        assert has_it.wait(60)
        with pytest.raises(errors.StateError, match="in use by another ShardedReplay"):
            prioritized(tmp_path)
    finally:
        holder.kill()
        holder.join()
    prioritized(tmp_path).save()


def test_later_files_without_their_manifest_are_refused(remotes, tmp_path):
    with prioritized(tmp_path) as replay:
        replay.save()
        replay.save()
    (tmp_path / "shards.json").unlink()
    with pytest.raises(errors.FormatError, match=r"but no shards\.json"):
        prioritized(tmp_path)
    assert names_in(tmp_path) == ["shard-0.2.safetensors", "shard-1.2.safetensors"]
