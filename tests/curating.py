"""A dataset in a folder that is recorded and curated, and an audit of what is left after a fault.

Every value follows from its row's place and from a few counts, so no copy of the data is needed.
`python -m tests.curating` kills a process that works on it, over and over.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np

import alfbuf
from alfbuf import ReplayBuffer, TensorSpec, TextSpec
from alfbuf.replay import Prioritized
from tests.buffers.processes.children import Child, shared_integers, until

ENVS = 2
EPISODE = 3
WIDTH = 600
FLAG = TensorSpec((), "bool")
SPEC = {
    "observation": TensorSpec((WIDTH,), "int64"),
    "task": TextSpec(),
    "terminated": FLAG,
    "truncated": FLAG,
}
EXTRA = {"label": (TensorSpec((), "int64"), 7), "note": (TextSpec(), "checked")}
MOST_EPISODES = 2**16


def task_of(env, position, edits):
    return f"{env} {position} {edits};" * (20 + (position + edits) % 50)


class Curator:
    """Works on a folder, and notes in shared memory what it has begun and what has returned.

    Attributes:
        added: for each env, the episodes whose add has returned.
        edits: ``[2, envs, episodes]``: how many edits of each have begun, and returned.
        drops: likewise, for its drop.
        extras: ``[2, fields]``: whether each of `EXTRA` is wanted, and was last there.
    """

    def __init__(self, path):
        self.path = path
        self.added = shared_integers(ENVS)
        self.edits, self.drops = shared_integers(2, 2, ENVS, MOST_EPISODES)
        self.extras = shared_integers(2, len(EXTRA))
        self.buffer = ReplayBuffer(
            SPEC, ENVS, None, episodes="no_final", selector=Prioritized(), path=path
        )

    def add(self, rng):
        env = rng.randrange(ENVS)
        positions = EPISODE * self.added[env] + np.arange(EPISODE)
        ends = np.arange(EPISODE) == EPISODE - 1
        steps = {
            "observation": (positions * ENVS + env)[:, None].repeat(WIDTH, 1),
            "task": [task_of(env, position, 0) for position in positions],
            "terminated": ends,
            "truncated": ends,
        }
        steps |= {n: [EXTRA[n][1]] * EPISODE for n in EXTRA.keys() & self.buffer.data_spec.keys()}
        self.buffer.add_episode(steps, env)
        self.added[env] += 1

    def edit(self, rng):
        if place := self._some_episode(rng):
            self.edits[0][place] += 1
            positions = EPISODE * place[1] + np.arange(EPISODE)
            tasks = [task_of(place[0], position, self.edits[0][place]) for position in positions]
            self.buffer.set_field("task", place[0], positions, tasks)
            self.edits[1][place] += 1

    def drop(self, rng):
        if place := self._some_episode(rng):
            self.drops[0][place] = True
            self.buffer.drop_episodes(place[0], EPISODE * place[1])
            self.drops[1][place] = True

    def compact(self, rng):
        self.buffer.compact()

    def change_fields(self, rng):
        which = rng.randrange(len(EXTRA))
        name = [*EXTRA][which]
        self.extras[0, which] ^= 1
        if self.extras[0, which]:
            self.buffer.add_field(name, *EXTRA[name])
        else:
            self.buffer.remove_field(name)
        self.extras[1, which] ^= 1

    def act(self, rng):
        actions = [self.add, self.edit, self.drop, self.compact, self.change_fields]
        rng.choices(actions, [12, 4, 2, 1, 1])[0](rng)

    def returned(self):
        """What a fault must not undo, if it comes after this."""
        return self.added.copy(), self.edits[1].copy(), self.drops[1].copy()

    def audit(self, promised=None):
        """Opens the folder, checks it, and goes on from what is there.

        Args:
            promised: what `returned` gave at the last flush, if the power was cut.
        """
        added, edits, drops = promised or self.returned()
        self.buffer = buffer = alfbuf.load(self.path)
        buffer.end_episodes()
        for which, name in enumerate(EXTRA):
            assert (name in buffer.data_spec) in self.extras[:, which], "a change of fields is lost"
            self.extras[:, which] = name in buffer.data_spec
        assert not buffer.get_earliest_position().any(), "the oldest rows are gone"
        ends = buffer.get_current_position().tolist()
        listed = buffer.list_episodes()
        for env, end in enumerate(ends):
            assert EPISODE * added[env] <= end <= EPISODE * (self.added[env] + 1), "an add is lost"
            assert promised or not end % EPISODE, "a part of an episode is stored"
            kept = set((listed.begins[listed.env_ids == env] // EPISODE).tolist())
            for episode in range(end // EPISODE):
                place = env, episode
                assert (episode not in kept) in (drops[place], self.drops[0][place]), "a wrong drop"
                self.drops[:, env, episode] = episode not in kept
                if episode in kept:
                    self._check_episode(env, episode, range(edits[place], self.edits[0][place] + 1))
            self._forget_from(env, end)
        if buffer.can_sample():
            batch, info = buffer.get_batch(8)
            assert (info.positions * ENVS + info.env_ids == batch["observation"].T).all()

    def _check_episode(self, env, episode, possible_edits):
        positions = EPISODE * episode + np.arange(EPISODE)
        rows = self.buffer.get_field(None, env, positions)
        assert (positions * ENVS + env == rows["observation"].numpy().T).all(), "a wrong row"
        for name in EXTRA.keys() & rows.keys():
            assert [*rows[name]] == [EXTRA[name][1]] * EPISODE, f"a wrong {name}"
        for position, task in zip(positions, rows["task"], strict=True):
            assert task in [task_of(env, position, edits) for edits in possible_edits], (
                "a wrong task"
            )
        # The rows may be of different edits, so they get the last that was begun.
        edits = self.edits[1, env, episode] = self.edits[0, env, episode]
        if len(possible_edits) > 1:
            tasks = [task_of(env, position, edits) for position in positions]
            self.buffer.set_field("task", env, positions, tasks)

    def _forget_from(self, env, end):
        """An episode that lost its end is filled up and dropped, so that the next is in step."""
        episodes, rest = divmod(end, EPISODE)
        self.edits[:, env, episodes:] = self.drops[:, env, episodes:] = 0
        self.added[env] = episodes + bool(rest)
        if rest:
            positions = np.full(EPISODE - rest, end - 1)
            if self.buffer.list_episodes([env]).begins[-1:].tolist() != [end - rest]:
                raise AssertionError("an episode that is cut was dropped")
            self.buffer.add_episode(self.buffer.get_field(None, env, positions), env)
            self.buffer.drop_episodes(env, [end - 1, end])
            self.drops[:, env, episodes] = True

    def _some_episode(self, rng):
        env = rng.randrange(ENVS)
        place = env, rng.randrange(self.added[env] or 1)
        return place if self.added[env] and not self.drops[0][place] else None


def run(kills, seed):
    """Raises AssertionError at the first broken guarantee. Gives how many episodes were added."""
    rng = random.Random(seed)
    episodes = 0
    rounds = shared_integers(1)

    def work(curator, own_rng):
        curator.buffer = alfbuf.load(curator.path)
        while True:
            curator.act(own_rng)
            rounds[0] += 1

    for first in range(0, kills, 20):  # a new folder grows most often
        with tempfile.TemporaryDirectory() as folder:
            curator = Curator(Path(folder))
            for _ in range(min(20, kills - first)):
                curator.buffer = rounds[0] = False
                with Child(work, curator, random.Random(rng.random())) as child:
                    until(lambda: rounds[0] or (child.is_done() and child.result()))
                    time.sleep(rng.uniform(0, 0.05))
                    assert not child.is_done(), child.result()
                if rng.random() < 0.5:  # so that every row's checksum is checked too
                    Path(folder, "alfbuf.live").unlink(missing_ok=True)
                curator.audit()
            episodes += int(curator.added.sum())
    return episodes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    episodes = run(options.kills, options.seed)
    print(f"{options.kills:,} kills of a curator lost none of {episodes:,} episodes")


if __name__ == "__main__":
    main()
