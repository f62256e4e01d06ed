"""After `flush`, a folder keeps its flushed rows, whichever later pages reached the disk."""

import contextlib
import dataclasses
import os
import random
import shutil

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.errors import FormatError
from alfbuf.formats import edit_log, recovery
from alfbuf.replay import NStep, Prioritized
from alfbuf.store.generator import ROWS_CHECKSUM
from alfbuf.store.index import NEXT, OPEN, PHASE
from alfbuf.store.schema import Kind
from tests.formats.disks import Disk, PowerCut, killed_at_each_line
from tests.formats.samples import FLAG, NUMBER, contents, make, write

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ENVS = 3
LENGTH = 24
STEPS = 3
WIDE = TensorSpec((75,), torch.int64)  # so that rows lie across sectors and pages
FLAGS = {"terminated": FLAG, "truncated": FLAG}
SPEC = {"observation": WIDE, "note": WIDE, "reward": TensorSpec(()), **FLAGS}


@dataclasses.dataclass
class Row:
    number: int
    begin: int
    terminated: bool
    truncated: bool
    is_final: bool
    notes: list[int]  # each value that the row may have on the disk


class Story:
    """A buffer in a folder, beside every row that it was given."""

    def __init__(self, layout, path, rng, codec=None):
        self.has_final_rows = layout == "next_step"
        self.rng = rng
        spec = SPEC if self.has_final_rows else SPEC | {"next_observation": WIDE}
        spec = spec | {"observation": alfbuf.CompressedSpec(WIDE, codec)} if codec else spec
        parts = {
            "max_bytes": ENVS * 500,
            "episodes": layout,
            "selector": Prioritized(),
            "transforms": [NStep(STEPS, 0.5)],
        }
        self.buffer = ReplayBuffer(spec, ENVS, LENGTH, path=path, **parts)
        self.rows = [[] for _ in range(ENVS)]
        self.flushed = [0] * ENVS
        self.restarts = set(range(ENVS))

    def add(self):
        env = self.rng.randrange(ENVS)
        rng = self.rng
        rows = self.rows[env]
        count = rng.randint(1, 6)
        for _ in range(count):
            last = None if env in self.restarts else rows[-1]
            self.restarts.discard(env)
            has_flag = bool(last and (last.terminated or last.truncated))
            is_final = has_flag and self.has_final_rows
            begins = not last or last.is_final or (has_flag and not is_final)
            ending = 1 if is_final else rng.random()
            flags = ending < 0.15, 0.15 <= ending < 0.2
            begin = len(rows) if begins else last.begin
            rows.append(Row(rng.getrandbits(40), begin, *flags, is_final, [0]))
        new = rows[-count:]
        numbers = np.array([[row.number] * WIDE.numel for row in new])
        steps = {"observation": numbers, "note": 0 * numbers, "reward": np.ones(count, np.float32)}
        steps |= {name: [getattr(row, name) for row in new] for name in FLAGS}
        if not self.has_final_rows:
            steps["next_observation"] = -numbers
        self.buffer.extend({name: [values] for name, values in steps.items()}, [env])

    def edit(self):
        env = self.rng.randrange(ENVS)
        note = self.rng.getrandbits(40)
        stored = range(int(self.buffer.get_earliest_position(env)), len(self.rows[env]))
        positions = self.rng.sample(stored, min(len(stored), 3))
        for position in positions:
            self.rows[env][position].notes.append(note)
        self.buffer.set_field("note", env, positions, np.full((len(positions), WIDE.numel), note))

    def remove(self):
        self.buffer.remove_up_to(2, [self.rng.randrange(ENVS)])

    def flush(self):
        self.buffer.flush()
        self.flushed = [*map(len, self.rows)]
        for row in (row for rows in self.rows for row in rows):
            del row.notes[:-1]

    def reopen(self, image):
        """Checks what is there, and goes on with it. Returns how many flushed rows were due."""
        oldest = self.buffer.get_earliest_position().tolist()
        self.buffer = buffer = alfbuf.load(image)
        lows = buffer.get_earliest_position().tolist()
        highs = buffer.get_current_position().tolist()
        due = [range(*span) for span in zip(oldest, self.flushed, strict=True)]
        for env, rows in enumerate(self.rows):
            assert set(due[env]) <= set(range(lows[env], highs[env]))
            assert highs[env] <= len(rows)
            del rows[highs[env] :]
            for position in range(lows[env], highs[env]):
                row = rows[position]
                found = buffer.get_field(None, env, position)
                assert found["observation"].unique().tolist() == [row.number]
                assert (found["terminated"], found["truncated"]) == (row.terminated, row.truncated)
                [note] = found["note"].unique().tolist()
                assert note in row.notes
                row.notes = [note]
                assert buffer.get_episode_begin_position(position, env) == row.begin
        self.flushed = highs
        self.restarts = set(range(ENVS))
        self.check_samples()
        buffer.end_episodes()  # no final row from before the cut will come
        return sum(map(len, due))

    def check_samples(self):
        if not self.buffer.can_sample(1):
            return
        batch, info = self.buffer.get_batch(150)
        anchors = zip(info.env_ids.tolist(), info.positions.tolist(), strict=True)
        for (env, position), index in {anchor: at for at, anchor in enumerate(anchors)}.items():
            rows = self.rows[env]
            rest = [row for row in rows[position:] if row.begin == rows[position].begin]
            has_final_row = self.has_final_rows and not rest[-1].terminated
            steps = rest[: min(STEPS, len(rest) - has_final_row)]
            assert batch["reward"][index] == 2 - 0.5 ** (len(steps) - 1)
            assert batch["discount"][index] == (0 if steps[-1].terminated else 0.5 ** len(steps))
            if not steps[-1].terminated:
                after = rest[len(steps)].number if self.has_final_rows else -steps[-1].number
                assert batch["next_observation"][index].unique().tolist() == [after]


@pytest.mark.parametrize(
    ("layout", "codec"), [("next_step", None), ("transitions", None), ("next_step", "lz4")]
)
@pytest.mark.parametrize("seed", range(10))
def test_ten_power_cuts_in_a_row(layout, codec, seed, tmp_path, monkeypatch):
    rng = random.Random(f"{layout}{seed}")
    disk = Disk(monkeypatch)
    path = tmp_path / "first"
    story = Story(layout, path, rng, codec)
    due = 0
    actions = [story.add] * 8 + [story.edit] * 3 + [story.remove, story.flush]
    for cut in range(10):
        disk.watch(path)
        disk.syncs_left = rng.randrange(30)
        with contextlib.suppress(PowerCut):
            for _ in range(rng.choice([3, 15, 60])):
                rng.choice(actions)()
                disk.note()
        path = disk.cut(tmp_path / str(cut), rng)
        disk.syncs_left = -1
        due += story.reopen(path)
    assert due > 50


def copy_of(path):
    return alfbuf.load(shutil.copytree(path, f"{path}-copy"))


@contextlib.contextmanager
def writes_lost(buffer, slot):
    """Nothing that is written to this slot inside the block reaches the disk."""
    store = buffer.internals.store
    entries = store.schema.block_entries(has_checksums=True)
    rings = [store.arrays[key] for key in entries if entries[key].kind is Kind.BY_POSITION]
    before = [ring[0, slot].copy() for ring in rings]
    yield
    for ring, row in zip(rings, before, strict=True):
        ring[0, slot] = row


def test_no_row_from_before_a_load_comes_back(tmp_path):
    buffer = make(RingBuffer, [1, 2, 3], path=tmp_path / "live")
    state = make(RingBuffer, [7, 2, 3]).state_dict()
    state["state|cursors"][NEXT] = 1  # its unused slots hold what this buffer's did
    state["state|generator"][ROWS_CHECKSUM] = 0  # as in a state_dict of version 2
    buffer.load_state_dict(state)
    buffer.flush()
    with writes_lost(buffer, 1):
        write(buffer, 8, 9)
    assert contents(copy_of(tmp_path / "live")) == [7]


def test_no_row_that_was_given_up_comes_back(tmp_path):
    buffer = make(RingBuffer, [1], path=tmp_path / "live")
    buffer.flush()
    with writes_lost(buffer, 1):
        write(buffer, 2, 3)
    buffer = copy_of(tmp_path / "live")
    with writes_lost(buffer, 2):
        write(buffer, 8, 9)
    assert contents(copy_of(tmp_path / "live-copy")) == [1, 8]


def test_flushed_rows_behind_a_damaged_cursor_are_not_lost_in_silence(tmp_path):
    buffer = make(RingBuffer, [1, 2, 3], path=tmp_path / "live")
    buffer.flush()
    buffer.internals.store.next[0] = 1
    with pytest.raises(FormatError, match="ends at 1, and was flushed up to 3"):
        copy_of(tmp_path / "live")
    assert contents(alfbuf.load(tmp_path / "live-copy", repair=True)) == [1, 2, 3]


def test_a_row_that_a_killed_writer_left_joins_no_later_episode(tmp_path):
    buffer = make(ReplayBuffer, [0], path=tmp_path / "live")
    buffer.flush()
    write(buffer, 1)
    buffer.internals.store.next[0] = 1  # it was killed before it published that row
    buffer.end_episodes()
    with writes_lost(buffer, 1):
        write(buffer, 3, 4)
    assert contents(copy_of(tmp_path / "live")) == [0, 1]


def test_a_terminal_step_stays_one_under_a_phase_of_another_time(tmp_path):
    spec = {"observation": NUMBER, "reward": NUMBER.replace(dtype="float32"), **FLAGS}
    parts = {"episodes": "next_step", "transforms": [NStep(1, 0.5)]}
    buffer = ReplayBuffer(spec, 1, 4, path=tmp_path / "live", **parts)
    for terminated in (True, False):
        buffer.add({"observation": 0, "reward": 1, "terminated": terminated, "truncated": False})
    buffer.flush()
    buffer.internals.store.cursors[PHASE] = OPEN
    assert copy_of(tmp_path / "live").get_batch(5)[0]["discount"].tolist() == [0] * 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("envs", [2, 256], ids=["env-major", "time-major"])
def test_a_copy_that_was_never_flushed_is_whole(envs, tmp_path):
    spec = {"x": NUMBER, "none": TensorSpec((0,)), **FLAGS}
    buffer = ReplayBuffer(spec, envs, 5, episodes="next_step", path=tmp_path / "live")
    rng = np.random.default_rng(0)
    for _ in range(12):
        flags = {name: rng.random(envs) < 0.2 for name in FLAGS}
        buffer.add_batch(dict(x=rng.integers(99, size=envs), none=np.zeros((envs, 0)), **flags))
    buffer.set_field("x", [0, 1], [8, 11], [-1, -2])
    buffer.clear([0])
    copy = copy_of(tmp_path / "live")
    copy.continue_episodes()
    torch.testing.assert_close(copy.state_dict(), buffer.state_dict())


def test_rows_are_checked_only_if_pages_may_be_lost(tmp_path, monkeypatch):
    checked = []
    make(RingBuffer, [1], path=tmp_path)
    monkeypatch.setattr(recovery, "recover", lambda store, kept: checked.append(kept))
    assert contents(alfbuf.load(tmp_path)) == [1] and not checked
    os.remove(tmp_path / "alfbuf.live")
    assert contents(alfbuf.load(tmp_path)) == [1] and len(checked) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_flushed", [True, False])
def test_a_killed_edit_breaks_no_row(tmp_path, is_flushed):
    def prepare(number):
        path = tmp_path / str(number)
        buffer = RingBuffer({"a": NUMBER, "b": NUMBER}, 1, 4, path=path)
        buffer.extend({"a": [[1, 1, 1]], "b": [[1, 1, 1]]})
        buffer.set_field("a", 0, [0, 1, 2], [1, 1, 1])  # whose place in the log is used again
        if is_flushed:
            buffer.flush()
        return buffer, path

    def edit(prepared):
        prepared[0].set_field(None, 0, 1, {"a": 2, "b": 2})

    names = {"edit_rows", "_append_edit", "_apply_edit"}
    for buffer, path in killed_at_each_line(prepare, edit, names):
        buffer.flush()
        rows = copy_of(path).dequeue(n=3)
        assert rows["a"].tolist() == rows["b"].tolist()
        assert rows["a"].tolist() in ([[1, 1, 1]], [[1, 2, 1]])


def test_recovery_does_not_undo_an_edit_of_rows_that_were_not_flushed(tmp_path):
    buffer = RingBuffer(NUMBER, 1, 4, path=tmp_path / "live")
    buffer.enqueue([0])
    buffer.flush()
    buffer.enqueue([0])
    buffer.set_field(None, 0, [0, 1], [1, 1])
    buffer.set_field(None, 0, 1, 2)
    assert copy_of(tmp_path / "live").dequeue(n=2).tolist() == [[1, 2]]


@pytest.mark.parametrize("is_flushed", [True, False])
def test_the_log_of_edits_stays_short(tmp_path, monkeypatch, is_flushed):
    monkeypatch.setattr(edit_log, "_MAX_LOG_BYTES", 500)
    buffer = RingBuffer(NUMBER, 1, 4, path=tmp_path)
    buffer.enqueue([0])
    if is_flushed:
        buffer.flush()
    for number in range(50):
        buffer.set_field(None, 0, 0, number)
        assert 0 < (tmp_path / "alfbuf.edits").stat().st_size < 600
    buffer.flush()
    assert (tmp_path / "alfbuf.edits").stat().st_size == 0
