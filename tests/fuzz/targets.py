"""Each target damages a copy of a stored sample in `home`, and gives the calls that read it."""

import functools
import json
import shutil
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # the first optimizer would import it, which is no input's cost

import alfbuf
from alfbuf import ReplayBuffer
from alfbuf.data import from_lerobot, from_rlds, to_lerobot
from alfbuf.datasets.exporters import lerobot  # noqa: F401, and likewise the libraries of these two
from alfbuf.datasets.importers import rlds_features, tfrecords  # noqa: F401
from alfbuf.engine.reading import read_as_written
from alfbuf.experiments import training
from alfbuf.experiments.run_folder import RunFolder
from alfbuf.files.inspection import describe
from alfbuf.store.objects import Encoded, object_array
from tests.datasets.importers import lerobot_files, rlds_files
from tests.fixtures import make_bytes, make_grown, make_video
from tests.fuzz.mutations import in_bytes, in_json, in_state, in_words
from tests.released import stories
from tests.video.pictures import video

TESTS = Path(__file__).parents[1]
RELEASED = TESTS / "released" / "version_1"
WITH_BYTES = {f"bytes {version}": make_bytes.home_of(version) for version in make_bytes.VERSIONS}
BUILDERS = stories.PLAIN | dict.fromkeys(WITH_BYTES, make_bytes.build)
WITH_BYTES |= {f"default room {version}": make_grown.home_of(version) for version in (2, 3)}
BUILDERS |= {
    "default room 2": lambda: make_grown.build(4),
    "default room 3": lambda: make_grown.build(None, more={"note": alfbuf.TextSpec()}),
}
WITH_BYTES["video"] = make_video.HOME
BUILDERS["video"] = make_video.build
SCRATCH = tempfile.TemporaryDirectory()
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
    entries = json.loads(raw[8:end])
    data = raw[end:-8]
    kind = rng.randrange(10)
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
    path = shutil.copytree(sample / "folder", home / "folder")
    kind = rng.randrange(10)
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
    buffer = build()
    state = in_state(saved(sample_of(name) / "state_dict.pt"), rng)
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


def packets(home, rng):
    """They are damaged before they are stored, as in a bad source, so their checksums are sound."""
    sample = alfbuf.load(make_video.HOME / "buffer.safetensors", read_only=True)
    positions = np.arange(*make_video.STORED)
    frames = read_as_written(sample.internals.engine, 0, np.array(0), positions, video())
    victim = rng.choice([value for values in frames for value in values if value])
    damaged = victim
    for _ in range(rng.choice([1, 1, 2, 20])):
        damaged = in_bytes(damaged, rng)
    frames = [tuple(damaged if each == victim else each for each in values) for values in frames]
    rows = sample.get_field(None, 0, positions)
    rows["observation"] = Encoded(video(), object_array(frames, (-1,)))
    buffer = make_video.build()
    buffer.extend({key: leaf[None] for key, leaf in rows.items()})
    export = functools.partial(to_lerobot, buffer, home / "out", 10, task="", progress=False)
    return [export, lambda: read_all(buffer)]


def rlds(home, rng):
    """Most damaged records get sound checksums, so that they reach the checks behind those."""
    root = shutil.copytree(sample_dataset(rlds_files.write), home / "dataset")
    kind = rng.randrange(10)
    if kind < 4:
        listing = root / rng.choice(["features.json", "features.json", "dataset_info.json"])
        listing.write_text(json.dumps(in_json(json.loads(listing.read_text()), rng)))
    else:
        record = rlds_files.example(rlds_files.episode(3))
        sound = rlds_files.framed(in_bytes(record, rng))
        shard = sound if kind < 9 else in_bytes(rlds_files.framed(record), rng)
        rlds_files.shard(root, 1).write_bytes(shard)
    return [lambda: read_all(from_rlds(root, progress=False))]


def lerobot_video(home, rng):
    root = shutil.copytree(sample_dataset(write_lerobot), home / "dataset")
    victim = rng.choice(sorted(root.rglob("*.mp4")))
    victim.write_bytes(in_bytes(victim.read_bytes(), rng))
    compress = rng.choice(["copy", "copy", None])
    return [lambda: read_all(from_lerobot(root, compress, progress=False))]


def write_lerobot(root):
    lerobot_files.write(root, "v3.0")


@functools.cache
def sample_dataset(write):
    """Written once in each process."""
    root = Path(tempfile.mkdtemp(dir=SCRATCH.name), "dataset")
    write(root)
    return root


def read_all(buffer):
    buffer.get_field(None, 0, range(len(buffer)))


# How often each is taken. A run is slow to score.
TARGETS = {file: 8, folder: 7, state_dict: 4, run_folder: 1, packets: 1, rlds: 2, lerobot_video: 1}
