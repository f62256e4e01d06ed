import time

import pytest
import torch

from alfbuf import Queue, ReplayBuffer, TensorSpec, errors, ipc
from alfbuf.collect import hangs
from alfbuf.distributed import RemoteActors, ShardedReplay, cluster
from alfbuf.replay import NStep, Prioritized, SamplesPerInsert
from tests.distributed.data import COUNTING_SPEC, Constant, Counting


def make_replay(**options):
    parts = {"episodes": "same_step", "transforms": [NStep(1, 0.5)], "seed": 0} | options
    return ShardedReplay(COUNTING_SPEC, 5, 1000, num_shards=2, write_steps=3, prefetch=0, **parts)


def assert_whole_transitions(replay):
    batch, info = replay.get_batch(3000)
    assert torch.equal(batch["next_observation"], batch["observation"] + 1)
    assert torch.equal(batch["env"], info.env_ids)
    assert info.env_ids.unique().tolist() == [0, 1, 2, 3, 4]
    return batch


def test_actors_run_beside_their_shard_and_take_each_version(remotes):
    replay = make_replay()
    policy = Constant(1)
    with RemoteActors(Counting, policy, replay, 2, version=7) as actors:
        assert [remote.node for remote in remotes] == ["a", "b", "a", "a", "b", "b"]
        actors.check()
        policy.value.fill_(2)
        assert actors.publish() == 8
        policy.value.fill_(3)  # never published
        actors.check()
    batch = assert_whole_transitions(replay)
    assert {*zip(batch["action"].tolist(), batch["version"].tolist(), strict=True)} == {
        (1, 7),
        (2, 8),
    }
    assert actors.totals == (60, 10, 50.0)
    assert len(replay) == 60 + 10
    assert [remote.state for remote in remotes] == ["up"] * 2 + ["dead"] * 4
    with pytest.raises(errors.StateError, match="closed"):
        actors.check()


def test_the_limiter_holds_all_actors_together(remotes):
    replay = make_replay(limiter=SamplesPerInsert(ratio=2, min_size=50, tolerance=40))
    actors = RemoteActors(Counting, Constant(1), replay)
    for _ in range(20):
        actors.check()
    final_rows = 2 * 5  # which two orders for each env can add, unforeseen
    assert 50 <= len(replay) <= 50 + 20 + final_rows
    for batches in range(1, 101):
        actors.get_batch(8, timeout=10)
        assert -40 <= 2 * (len(replay) - 50) - 8 * batches <= 40 + 2 * final_rows
    assert actors.get_batch(30, timeout=10)[1].env_ids.unique().tolist() == [0, 1, 2, 3, 4]


def test_a_stalled_actor_does_not_hold_the_others_back(remotes):
    replay = make_replay(limiter=SamplesPerInsert(1, 10, 9), patience=0.05)
    actors = RemoteActors(Counting, Constant(1), replay)
    remotes[2].become("paused")
    for _ in range(30):
        assert actors.get_batch(4, timeout=10)[1].env_ids.min() >= 3


def test_new_steps_get_the_largest_priority_of_any_shard(remotes):
    replay = make_replay(selector=Prioritized(alpha=1, eps=0))
    actors = RemoteActors(Counting, Constant(1), replay)
    actors.check()
    replay.update_priority(0, 0, 4.0)
    actors.publish()
    actors.check()
    batch, info = replay.get_batch(3000)
    is_high = (batch["version"] == 1) | ((info.env_ids == 0) & (info.positions == 0))
    assert batch["version"].unique().tolist() == [0, 1]
    torch.testing.assert_close(info.probabilities, info.probabilities.min() * (1 + 3 * is_high))


@pytest.mark.parametrize(("victim", "said"), [(1, "shard 1"), (3, "actor of envs 3 to 4 died")])
def test_an_actor_is_started_again_after_its_death_or_its_shards(remotes, caplog, victim, said):
    replay = make_replay()
    actors = RemoteActors(Counting, Constant(1), replay)
    actors.get_batch(1)
    remotes[victim].kill()
    for _ in range(6):
        actors.get_batch(1)
    assert said in caplog.text
    assert (remotes[3].state, remotes[-1].state, remotes[-1].node) == ("dead", "up", "b")
    assert remotes[-1].guest._actor.totals.steps
    assert_whole_transitions(replay)


def check_for(actors, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        actors.check()
        time.sleep(0.005)


def limited_replay(**options):
    return make_replay(limiter=SamplesPerInsert(1, 30, 100), **options)


def test_an_actor_that_ray_kills_for_its_memory_is_logged_as_dead_and_replaced(remotes, caplog):
    from ray.exceptions import OutOfMemoryError

    actors = RemoteActors(Counting, Constant(1), make_replay())
    remotes[3].become(OutOfMemoryError("killed"))
    for _ in range(3):
        actors.check()
    assert "envs 3 to 4 died (Ray killed it" in caplog.text
    assert remotes[4].guest._actor.totals.steps


def test_a_hung_actor_is_killed_and_replaced_but_not_one_that_the_limiter_holds(remotes, caplog):
    replay = limited_replay()
    actors = RemoteActors(Counting, Constant(1), replay, hang_timeout=0.1)
    remotes[3].become("paused")
    check_for(actors, 0.8)
    assert "envs 3 to 4 made no progress for 0.1 s (hang_timeout)" in caplog.text
    assert [remote.state for remote in remotes[2:]] == ["up", "dead", "up"]
    for _ in range(10):
        actors.get_batch(30, timeout=10)
    assert remotes[4].guest._actor.totals.steps


def test_an_actor_may_take_longer_to_start_but_not_for_ever(remotes, monkeypatch, caplog):
    replay = limited_replay()
    with monkeypatch.context() as patch:
        patch.setattr(type(remotes[0]), "become", lambda self, state: None)  # nobody answers
        actors = RemoteActors(Counting, Constant(1), replay, hang_timeout=0.02, max_restarts=0)
        check_for(actors, 0.2)
    monkeypatch.setattr(hangs, "START_SECONDS", 0.1)
    with pytest.raises(errors.WorkerError, match=r"had not started after 0\.12 s"):
        check_for(actors, 10)


def test_an_actor_that_waits_for_its_shard_has_not_hung(remotes, caplog):
    actors = RemoteActors(Counting, Constant(1), limited_replay(patience=0.01), hang_timeout=0.05)
    for remote in (remotes[1], remotes[3]):
        remote.become("paused")
    check_for(actors, 0.4)
    assert "shard 1 (envs 3 to 4) gave no answer" in caplog.text
    assert len(remotes) == 4


def test_a_pause_of_the_learner_is_no_hang_of_an_actor(remotes):
    actors = RemoteActors(Counting, Constant(1), limited_replay(), hang_timeout=0.1)
    remotes[3].become("paused")
    actors.check()
    time.sleep(0.3)
    actors.check()
    assert len(remotes) == 4


def test_a_slow_actor_sends_short_chunks_that_join_up(remotes):
    class Slow(Counting):
        def step(self, action):
            time.sleep(0.01)
            return super().step(action)

    replay = make_replay()
    actors = RemoteActors(Slow, Constant(1), replay, hang_timeout=0.04)
    for _ in range(3):
        actors.check()
    actors.close()
    assert actors.totals == (5 * 6, 5, 25.0)  # six chunks of one step, where three were ordered
    assert len(assert_whole_transitions(replay)["observation"].unique()) == 5


def test_an_actor_that_keeps_failing_ends_them_all_with_its_traceback(remotes):
    actors = RemoteActors(Counting, Constant(13), make_replay(), max_restarts=1)
    with pytest.raises(errors.WorkerError, match=r"(?s)after 1 restarts.*envs 0 to 2.*boom"):
        actors.get_batch(1, timeout=10)
    assert {remote.state for remote in remotes[2:]} == {"dead"}


def test_what_actors_cannot_fill_is_refused(remotes):
    with pytest.raises(errors.InvalidValueError, match="same_step"):
        RemoteActors(Counting, Constant(1), make_replay(episodes="next_step"))
    with pytest.raises(errors.InvalidValueError, match="actors_per_shard must be at most 2"):
        RemoteActors(Counting, Constant(1), make_replay(), 3)
    local = ReplayBuffer(COUNTING_SPEC, 2, episodes="same_step")
    for message, *arguments in [
        ("env_fn: expected a function", Counting(), Constant(1), make_replay()),
        ("policy: expected an nn.Module", Counting, print, make_replay()),
        ("replay: expected a ShardedReplay", Counting, Constant(1), local),
    ]:
        with pytest.raises(errors.InvalidValueError, match=message):
            RemoteActors(*arguments)


def test_a_users_error_leaves_its_process_as_text(remotes, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with pytest.raises(errors.WorkerError, match=r"(?s)in step.*ValueError: boom"):
        cluster._RayActor([], (Counting, ())).call("step", (13,))


@pytest.mark.parametrize(
    "make",
    [lambda: Queue(TensorSpec(()), 4), ipc.Event, lambda: torch.zeros(1).share_memory_()],
    ids=["queue", "event", "tensor"],
)
def test_what_is_shared_on_this_machine_is_not_copied_in_silence(remotes, make):
    replay = make_replay()
    shared = make()
    policy = Constant(1)
    with pytest.raises(errors.UnsupportedError, match="env_fn holds a shared"):
        RemoteActors(lambda: (Counting(), shared)[0], policy, replay)
    policy.held = shared
    with pytest.raises(errors.UnsupportedError, match="policy holds a shared"):
        RemoteActors(Counting, policy, replay)
    assert len(remotes) == 2  # the shards
    RemoteActors(Counting, Constant(1).share_memory(), replay).close()
