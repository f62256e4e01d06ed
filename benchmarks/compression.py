"""Real Atari frames, stored compressed: how much smaller, and how much slower to sample."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import numpy as np

from alfbuf import CompressedSpec, ReplayBuffer, spec_like
from alfbuf.replay import FrameStack, NStep
from benchmarks import torchrl_peer
from benchmarks.frames import BATCH, STACK
from benchmarks.records import GAMMA
from benchmarks.timing import MICROSECONDS, Row, Run, row, timer

GAMES = {"Pong": 30, "MsPacman": 12}  # with how many times smaller each should be
PLAYED = 10_000
REPEATS = 20
QUICK_PLAYED = 500
QUICK_REPEATS = 4
CODECS = ("lz4", "zstd")
PLAIN = "uncompressed"
SPARE = 1.02


def play(game: str, steps: int) -> dict[str, Any]:
    """Random play, in the layout "next_step"."""
    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1))
    env = gymnasium.wrappers.Autoreset(env)
    rows = []
    observation = env.reset(seed=0)[0]
    actions = np.random.default_rng(0).integers(6, size=steps)
    for action in actions:
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, np.float32(reward), terminated, truncated))
        observation = following
    names = ("observation", "action", "reward", "terminated", "truncated")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def filled(data: dict[str, Any], repeats: int, codec: str | None, **options: Any) -> ReplayBuffer:
    spec = spec_like({name: leaf[0] for name, leaf in data.items()})
    if codec:
        spec["observation"] = CompressedSpec(spec["observation"], codec)
    options["transforms"] = [FrameStack("observation", STACK), NStep(1, GAMMA)]
    buffer = ReplayBuffer(spec, 1, repeats * len(data["action"]), episodes="next_step", **options)
    for _ in range(repeats):
        buffer.extend({name: leaf[None] for name, leaf in data.items()})
    return buffer


def rows(run: Run) -> Iterator[Row]:
    steps, repeats = (QUICK_PLAYED, QUICK_REPEATS) if run.quick else (PLAYED, REPEATS)
    games = [game for game in GAMES if run.wants(game)]
    with torchrl_peer.connect(run, bool(games)) as torchrl, tempfile.TemporaryDirectory() as home:
        for game in games:
            data = play(game, steps)
            buffers = {PLAIN: filled(data, repeats, None)}
            for codec in CODECS:
                room = int(filled(data, 1, codec).bytes_in_use * repeats * SPARE)
                buffers[codec] = filled(data, repeats, codec, max_bytes=room)
                assert len(buffers[codec]) == steps * repeats
            whole = data["observation"].nbytes * repeats
            ratios = {codec: [whole / buffers[codec].nbytes] for codec in CODECS}
            measures = {
                name: timer(functools.partial(buffer.get_batch, BATCH), run.seconds)
                for name, buffer in buffers.items()
            }
            if torchrl:
                np.save(file := Path(home, f"{game}.npy"), data["observation"])
                frames = torchrl_peer.Frames(str(file), BATCH, STACK)
                measures["TorchRL"] = torchrl(frames, "sample")
                ratios["TorchRL"] = [torchrl(frames, "ratio")()]
            yield row("compression", f"{game}: size", "times smaller", ratios, at_least=GAMES[game])
            times = run.interleave(measures)
            name = f"{game}: sample {BATCH}"
            yield row("compression", name, MICROSECONDS, times, (CODECS[0], PLAIN), at_most=4)
