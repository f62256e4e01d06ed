"""Each target damages a copy of a stored sample in `home`, and gives the calls that read it."""

import functools
import json
import shutil
import struct
import zlib
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer would import it, which is no input's cost

import alfbuf
from alfbuf import ReplayBuffer
from alfbuf.data.inspection import describe
from alfbuf.experiments import training
from alfbuf.experiments.run_folder import RunFolder
from tests.fixtures import make_bytes, make_grown
from tests.fuzz.mutations import in_bytes, in_json, in_state, in_words
from tests.released import stories

TESTS = Path(__file__).parents[1]
RELEASED = TESTS / "released" / "version_1"
WITH_BYTES = {f"bytes {version}": make_bytes.home_of(version) for version in make_bytes.VERSIONS}
BUILDERS = stories.PLAIN | dict.fromkeys(WITH_BYTES, make_bytes.build)
WITH_BYTES |= {f"default room {version}": make_grown.home_of(version) for version in (2, 3)}
BUILDERS |= {
    "default room 2": lambda: make_grown.build(4),
    "default room 3": lambda: make_grown.build(None, more={"note": alfbuf.TextSpec()}),
}
NAMES = [*BUILDERS, *stories.LAYOUTS]


def sample_of(name):
    return WITH_BYTES.get(name, RELEASED / name)


def use(buffer):
    """What has loaded must also be safe to read."""
    if isinstance(buffer, ReplayBuffer) and buffer.can_sample(2):
        buffer.get_batch(2)
    for env, position in enumerate(buffer.get_earliest_position().tolist()):
        buffer.get_field(None, env, position)


def readers(path, name, **options):
    own_code = name == "transitions"
    arguments = {"transforms": stories.replay_arguments(name)["transforms"]} if own_code else {}
    return [
        lambda: describe(path),
        lambda: use(alfbuf.load(path, **arguments, **options)),
    ]


def file(home, rng):
    """Most inputs get sound checksums, so that they reach the checks behind those."""
    name = rng.choice(NAMES)
    raw = (sample_of(name) / "buffer.safetensors").read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    entries, data, kind = json.loads(raw[8:end]), raw[end:-8], rng.randrange(10)
    if kind < 5:
        metadata = entries["__metadata__"]
        metadata["buffer"] = json.dumps(in_json(json.loads(metadata["buffer"]), rng))
    elif kind < 7:
        entries = in_json(entries, rng)
    else:
        data = in_words(data, rng)
    text = json.dumps(entries).encode()
    header = len(text).to_bytes(8, "little") + text
    mended = header + data + struct.pack("<II", zlib.crc32(header), zlib.crc32(data))
    (home / "file").write_bytes(mended if kind < 9 else in_bytes(raw, rng))
    return [*readers(home / "file", name), *readers(home / "file", name, read_only=True)[1:]]


def folder(home, rng):
    name = rng.choice([*NAMES, None, None, None])
    sample = sample_of(name) if name else TESTS / "fixtures" / "version_2"
    path, kind = shutil.copytree(sample / "folder", home / "folder"), rng.randrange(10)
    manifest = path / "alfbuf.json"
    block = rng.choice([path / "alfbuf.bin", rng.choice(sorted(path.glob("*.bin")))])
    if kind < 7:
        manifest.write_text(json.dumps(in_json(json.loads(manifest.read_text()), rng)))
    elif kind < 9:
        block.write_bytes(in_words(block.read_bytes(), rng))
    else:
        victim = rng.choice(sorted(path.iterdir()))
        victim.write_bytes(in_bytes(victim.read_bytes(), rng))
    in_place = readers(path, name, read_only=True)[1:]
    return [*in_place, *readers(path, name), *readers(path, name, repair=True)[1:]]


@functools.cache
def saved(path):
    return torch.load(path, weights_only=True)


def state_dict(home, rng):
    name = rng.choice(NAMES)
    build = BUILDERS.get(name, lambda: ReplayBuffer(**stories.replay_arguments(name)))
    buffer, state = build(), in_state(saved(sample_of(name) / "state_dict.pt"), rng)
    return [lambda: buffer.load_state_dict(state, strict=False), lambda: use(buffer)]


def run_folder(home, rng):
    """The config is left alone: it is a program, and not data."""
    sample = RELEASED / "experiments" / rng.choice(["her_bitflip", "ppo_cartpole"])
    run = shutil.copytree(sample, home / "run")
    victim = run / rng.choice(["run.json", "metrics.csv", "checkpoint.pt"])
    if victim.suffix == ".csv" or rng.random() < 0.5:
        victim.write_bytes(in_bytes(victim.read_bytes(), rng))
    elif victim.suffix == ".json":
        victim.write_text(json.dumps(in_json(json.loads(victim.read_text()), rng)))
    else:
        torch.save(in_state(saved(sample / victim.name), rng), victim)
    return [
        RunFolder(run).read_metrics if victim.suffix == ".csv" else lambda: training.score(run, 1)
    ]


# How often each is taken. A run is slow to score.
TARGETS = {file: 8, folder: 7, state_dict: 4, run_folder: 1}
