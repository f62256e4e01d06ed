"""A run's files on a full disk, after a kill, damaged, resaved by an editor, and inspected."""

import csv
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import zipfile
from pathlib import Path

import gin
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alfbuf import ReplayBuffer
from alfbuf.envs import step_spec
from alfbuf.errors import AlfbufError, NoSpaceError
from alfbuf.experiments import (
    DQN,
    events,
    load_config,
    run_report,
    score,
    train,
    training_log,
)
from alfbuf.experiments.run_folder import RunFolder
from alfbuf.experiments.toy_envs import BitFlip
from alfbuf.files.inspection import describe
from alfbuf.replay import Prioritized, SamplesPerInsert
from alfbuf.specs import TensorSpec
from tests.experiments.runs import FIXTURE, assert_refused, brief, checkpoint, params

RELEASED = Path(__file__).parents[1] / "released" / "version_1"
RESUME = ("train", FIXTURE / "config.gin", "--root_dir=run", *params("train.max_steps=300"))


@pytest.fixture
def run():
    return Path(shutil.copytree(FIXTURE, "run"))


def messages(result):
    """The lines of stderr, without the progress bar and the note on resuming."""
    return [x for x in result.err.splitlines() if x.strip() and "%|" not in x and "resum" not in x]


@pytest.mark.parametrize(
    ("name", "failing_mode"),
    [
        *((name, "xb") for name in ("checkpoint.pt", "metrics.csv", "summary.json", "best.pt")),
        *((name, "ab") for name in ("tfevents", "training.jsonl")),
    ],
)
def test_a_full_disk_gives_one_line(alfbuf, run, monkeypatch, name, failing_mode):
    def opening(file, mode="r", *arguments, **options):
        if name in str(file) and mode == failing_mode:
            open(file, mode).close()  # A full disk still takes an empty file.
            return open("/dev/full", "wb")
        return open(file, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", opening)
    for module in (events, training_log):
        monkeypatch.setattr(module, "open", opening, raising=False)
    result = alfbuf(*RESUME, *params("train.tensorboard=True", "train.log_every=50"))
    [line] = messages(result)
    assert (result.status, line[:25]) == (1, "alfbuf: cannot write run/")
    assert line.endswith("No space left on device")
    assert alfbuf("eval", run).status == 0


@pytest.mark.parametrize("room", [0, 100, 50_000, 399_999])
def test_a_checkpoint_that_does_not_fit_leaves_the_last_one(run, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(NoSpaceError, match=r"cannot write run/checkpoint\.pt"):
            RunFolder(run).write_checkpoint({"weights": torch.zeros(100_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(run)) == sorted(os.listdir(FIXTURE))
    assert (run / "checkpoint.pt").read_bytes() == (FIXTURE / "checkpoint.pt").read_bytes()


class KillsItsSaver:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_drafts_of_a_killed_save_go_even_if_the_run_never_saves_again(alfbuf, run):
    saver = multiprocessing.get_context("fork").Process(
        target=RunFolder(run).write_checkpoint, args=[{"state": KillsItsSaver()}]
    )
    saver.start()
    saver.join()
    assert list(run.glob("checkpoint.pt.*.partial"))
    (run / "shards").mkdir()
    of_release_0_1 = [".checkpoint.pt", ".metrics.csv", ".run.json"]
    for name in (*of_release_0_1, "shards/shard-0.2.safetensors.0123abcd", "notes"):
        (run / f"{name}.partial").touch()
    assert alfbuf("train", run / "config.gin", "--root_dir=run").status == 0
    assert [file.name for file in run.rglob("*.partial")] == ["notes.partial"]


HEADINGS = {
    "=1+1": "'=1+1",
    "'=1+1": "''=1+1",
    " @SUM(A1)": "' @SUM(A1)",
    "-q": "'-q",
    "+q": "'+q",
    "a\rb": r"a\rb",
    "\t=1\n": r"\t=1\n",
    "\0\ud800": r"\x00\ud800",
    'é, "q"': 'é, "q"',
    7: "7",
}


@gin.configurable
class OddlyNaming(DQN):
    def update(self, batch, weights):
        priorities = super().update(batch, weights)[1]
        return {name: index for index, name in enumerate(HEADINGS)}, priorities


def test_any_name_of_a_metric_is_text_in_one_cell(alfbuf):
    flags = brief("OffPolicy.agent=@OddlyNaming", "train.single_process=True")
    flags += ["--root_dir=run", *params("train.tensorboard=True")]
    assert alfbuf("train", *flags).status == 0
    assert alfbuf("train", *flags, *params("train.max_steps=1800")).status == 0
    with open("run/metrics.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3
    assert [float(rows[-1][name]) for name in HEADINGS.values()] == [*range(len(HEADINGS))]
    assert len(EventAccumulator("run/tensorboard").Reload().Scalars(r"a\rb")) == 2
    assert alfbuf("plot", "run").status == 0


def test_a_run_folder_that_windows_has_resaved_is_the_same_run(alfbuf, run):
    for name in ("run.json", "config.gin", "metrics.csv"):
        (run / name).write_text((run / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert alfbuf("eval", run) == alfbuf("eval", FIXTURE)
    assert RunFolder(run).read_metrics() == RunFolder(FIXTURE).read_metrics()
    more = params("train.max_steps=300\r")  # as a shell script with CRLF passes it
    result = alfbuf("train", run / "config.gin", "--root_dir=run", *more)
    assert json.loads(result.out)["env_steps"] == 300


def rewrite(key, **changes):
    state = checkpoint("run")
    state[key] |= changes
    torch.save(state, "run/checkpoint.pt")


def compress():
    with (
        zipfile.ZipFile(FIXTURE / "checkpoint.pt") as old,
        zipfile.ZipFile("run/checkpoint.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))


@pytest.mark.parametrize(
    "damage",
    [
        compress,
        lambda: rewrite("_extra_state", steps="many"),
        lambda: rewrite("_extra_state", updates=-1),
        lambda: rewrite("_extra_state", return_sum=None),
        lambda: rewrite("progress._extra_state", rows=[{"env_steps": 100}]),
        lambda: rewrite("progress._extra_state", rows=7),
        lambda: rewrite("progress._extra_state", seconds="1"),
        lambda: torch.save([], "run/checkpoint.pt"),
    ],
)
def test_a_checkpoint_that_makes_no_sense_is_refused_by_every_command(alfbuf, run, damage):
    damage()
    for command in (RESUME, ("eval", run), ("inspect", run)):
        assert_refused(alfbuf(*command), "checkpoint.pt is damaged")


@pytest.mark.parametrize(
    ("name", "text", "command", "words"),
    [
        ("config.gin", "train.seed = [1,", RESUME, "config.gin is damaged"),
        ("config.gin", "train.seed = [1,", ("eval", "run"), "config.gin is damaged"),
        ("metrics.csv", "x" * 200_000, ("plot", "run"), "metrics.csv is damaged"),
        ("run.json", '{"format": 1, "import_folders": "ab"}', ("eval", "run"), "run.json is dam"),
    ],
    ids=["config-train", "config-eval", "metrics", "info"],
)
def test_damaged_text_gives_one_line(alfbuf, run, name, text, command, words):
    (run / name).write_text(text)
    assert_refused(alfbuf(*command), words)


def test_eval_refuses_a_config_that_has_lost_a_line(alfbuf):
    flags = brief("make_env.options={'max_episode_steps': 3}", "train.single_process=True")
    alfbuf("train", "--root_dir=run", *flags)
    config = Path("run/config.gin")
    config.write_text(config.read_text().replace("make_env.options", "# "))
    assert_refused(alfbuf("eval", "run"), "config.gin is damaged", "make_env.options")


def resume():
    load_config(FIXTURE / "config.gin")
    return train("run")


def mutated(content, rng):
    at = rng.randrange(len(content))
    noise = rng.randbytes(rng.choice([1, 1, 4]))
    return rng.choice([content[:at], content[:at] + noise + content[at + len(noise) :]])


@pytest.mark.parametrize("name", ["run.json", "config.gin", "metrics.csv", "checkpoint.pt"])
def test_random_damage_gives_the_same_score_or_one_of_our_errors(name):
    rng = random.Random(0)
    wanted = score(FIXTURE, 1)
    refusals = 0

    def evaluate():
        assert score("run", 1) == wanted

    readers = [evaluate, RunFolder("run").read_metrics, lambda: run_report.describe("run"), resume]
    for _ in range(30):
        shutil.copytree(FIXTURE, "run", dirs_exist_ok=True)
        Path("run", name).write_bytes(mutated((FIXTURE / name).read_bytes(), rng))
        for read in readers:
            try:
                read()
            except AlfbufError:
                refusals += 1
    assert refusals


def test_inspect_says_of_a_run_what_it_says_of_the_same_buffer_in_a_file(alfbuf):
    folder = RELEASED / "experiments" / "her_bitflip"
    buffer = ReplayBuffer(
        {**step_spec(BitFlip(3)), "version": TensorSpec((), torch.int64)},
        num_environments=2,
        max_length=32,
        episodes="same_step",
        selector=Prioritized(),
        limiter=SamplesPerInsert(2, 40, 16),
    )
    state = checkpoint(folder)
    prefix = "experience.buffer."
    buffer.load_state_dict({k.removeprefix(prefix): v for k, v in state.items() if prefix in k})
    buffer.save("saved")
    head, table = describe("saved").split("\n\n")
    counts = [line for line in head.splitlines() if line.startswith(("steps", "episodes"))]
    shutil.copy(folder / "checkpoint.pt", "best.pt")
    for path in (folder, folder / "checkpoint.pt", "best.pt"):
        lines = alfbuf("inspect", path).out.splitlines()
        assert lines[0] == "a run at 200 env steps and 61 updates"
        assert {*counts, *table.splitlines()} <= {*lines}
        assert any(line.endswith("NStep(gamma=0.9, n=1)") for line in lines)


def test_inspect_reads_only_the_rows_in_use_and_runs_no_config(alfbuf):
    alfbuf("train", "--root_dir=run", *brief("train.single_process=True"))
    state = checkpoint("run")
    rewards = state["experience.buffer.data|reward"]
    rewards[:, -1] = 99
    rewards[0, 0] = torch.nan
    torch.save(state, "run/checkpoint.pt")
    Path("run/config.gin").write_text("import no_such_module")
    [line] = [x for x in alfbuf("inspect", "run").out.splitlines() if x.startswith("reward")]
    assert line.endswith(" to 1, and 1 NaN")


def test_inspect_describes_a_runs_shards_or_says_that_it_has_no_buffer(alfbuf):
    shutil.copytree(RELEASED / "experiments" / "ppo_cartpole", "run")
    assert alfbuf("inspect", "run").out.endswith("run/checkpoint.pt holds no buffer\n")
    shutil.copytree(RELEASED / "same_step" / "shards", "run/shards")
    report = alfbuf("inspect", "run").out
    assert all(describe(f"run/shards/shard-{i}.1.safetensors") in report for i in (0, 1))
    os.remove("run/checkpoint.pt")
    assert_refused(alfbuf("inspect", "run"), "run has no checkpoint.pt")


def test_a_run_that_began_uncompressed_resumes_under_a_config_with_a_codec(alfbuf):
    small = ["OffPolicy.capacity=400", "SamplesPerInsert.min_size=400", "train.single_process=True"]
    lz4 = ["OffPolicy.codec='lz4'", "OffPolicy.max_bytes=99999"]
    for folder, first in {"plain": [], "compressed": lz4}.items():
        for more in (first, [*lz4, "train.max_steps=300"]):
            bindings = brief(*small, "train.max_steps=200", *more)
            assert alfbuf("train", "dqn_pixels", f"--root_dir={folder}", *bindings).status == 0
        assert ("experience.buffer.state|bytes" in checkpoint(folder)) == bool(first)
    assert "encoded" in alfbuf("inspect", "compressed").out
