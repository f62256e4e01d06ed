"""Writes the fixtures of version 1: `python -m tests.released.make_fixtures FOLDER`.

It was run with the release that wrote that version, commit d01336d. The files are never
made again, since they stand for what users have on their disks.
"""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import alfbuf
from alfbuf.distributed import ShardedReplay, cluster
from alfbuf.experiments import load_config, train
from tests.distributed.standins import StandInCluster
from tests.released import stories

SHORT_RUN = [
    *("train.max_steps=200", "train.eval_every=100", "train.eval_episodes=2", "MLP.hidden=[4]"),
    *("train.single_process=True", "train.tensorboard=False", "train.target_return=None"),
]
SMALL_REPLAY = [
    *("OffPolicy.capacity=64", "OffPolicy.num_envs=2", "OffPolicy.batch_size=8"),
    *("SamplesPerInsert.min_size=40", "SamplesPerInsert.ratio=2", "SamplesPerInsert.tolerance=16"),
]
RUNS = {
    "her_bitflip": [*SMALL_REPLAY, "BitFlip.bits=3"],
    "sac_pendulum": SMALL_REPLAY,
    "ppo_cartpole": ["OnPolicy.num_envs=2", "OnPolicy.horizon=50", "OnPolicy.context='fork'"],
}


def write_each_format(buffer, home):
    torch.save(buffer.state_dict(), home / "state_dict.pt")
    buffer.save(home / "buffer.safetensors")
    buffer.flush()


def die_in_a_commit(folder):
    """Is killed when the plain twin has staged the cursors of a write, and applied none."""

    def watch(frame, event, argument):
        if frame.f_code.co_name == "_apply_journal":
            os.kill(os.getpid(), signal.SIGKILL)

    buffer = alfbuf.ReplayBuffer(**stories.replay_arguments("next_step"), seed=1, path=folder)
    story = stories.Story("next_step", buffer).tell()
    sys.settrace(watch)
    story.play(0, "T!", has_priorities=False)


def main(home):
    print(f"writing with {alfbuf.__file__}")
    home.mkdir(parents=True)
    for layout in stories.LAYOUTS:
        arguments = stories.replay_arguments(layout)
        buffer = alfbuf.ReplayBuffer(**arguments, seed=1, path=home / layout / "folder")
        write_each_format(stories.Story(layout, buffer).tell().buffer, home / layout)
        with pytest.MonkeyPatch.context() as patch:
            StandInCluster(cluster, patch)
            replay = ShardedReplay(**stories.sharded_arguments(layout, home / layout / "shards"))
            stories.Story(layout, replay).tell().buffer.save()
    for name, build in stories.PLAIN.items():
        buffer = build(seed=1, path=home / name / "folder")
        stories.fill_plain(buffer)
        write_each_format(buffer, home / name)
    for name, bindings in RUNS.items():
        load_config(name, bindings=[*SHORT_RUN, *bindings])
        train(home / "experiments" / name)
    os.environ["ALFBUF_KERNELS"] = "plain"
    writer = multiprocessing.get_context("spawn").Process(
        target=die_in_a_commit, args=[home / "killed"]
    )
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL


if __name__ == "__main__":
    main(Path(sys.argv[1]))
