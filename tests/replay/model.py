"""What a ReplayBuffer must do, by brute force on plain lists. It imports nothing from alfbuf.

It forgets nothing: an evicted row is only marked as such. Transforms rewrite whole episodes, and
each anchor's validity is found by looking at every row that it needs.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from tests.replay.model_parts import EpisodeReturn, Hindsight, NStep


class Window(NamedTuple):
    batch_length: int | None = None
    boundary: str = "cross"
    burn_in: int = 0
    groups: int | None = None


@dataclasses.dataclass(eq=False)
class Episode:
    """`has_final_rows` also in "no_final", if a transform needs next observations."""

    layout: str
    has_final_rows: bool
    rows: list = dataclasses.field(default_factory=list)
    is_closed: bool = False
    is_dropped: bool = False
    is_cut: bool = False

    @property
    def steps(self):
        return [row for row in self.rows if not row.is_final]

    @property
    def lacks_final_observation(self):
        return self.has_final_rows and self.is_closed and not self.rows[-1].is_final

    def close(self):
        last = self.rows[-1]
        if self.has_final_rows and not last.fields["terminated"]:
            last.is_final = True
        self.is_closed = True


@dataclasses.dataclass(eq=False)
class Row:
    fields: dict
    position: int
    priority: float
    episode: Episode
    index: int
    is_final: bool = False
    is_stored: bool = True


def is_flagged(fields):
    return fields["terminated"] or fields["truncated"]


class Model:
    def __init__(self, envs, max_length, layout, selector, transforms):
        self.max_length = max_length
        self.layout = layout
        self.selector = selector
        self.transforms = transforms
        self.history = [[] for _ in range(envs)]
        self.was_loaded = set()
        self.in_doubt = set()  # the envs whose next row may be a final row that lost its episode
        self.largest_priority = 1
        self.first_undrawn = [0] * envs

    def stored(self, env):
        return [row for row in self.history[env] if row.is_stored]

    def append(self, env, fields, priority=None):
        history = self.history[env]
        if env in self.was_loaded:
            self.end_episode(env)
        if history and not history[-1].episode.is_closed:
            episode = history[-1].episode
        else:
            needs_next = any(isinstance(each, NStep | Hindsight) for each in self.transforms)
            is_blind = self.layout == "no_final" and needs_next
            episode = Episode(self.layout, is_blind or self.layout in ("next_step", "same_step"))
        if priority is None:
            priority = self.largest_priority
        self.largest_priority = max(self.largest_priority, priority)
        row = Row(dict(fields), len(history), priority, episode, len(episode.rows))
        if episode.has_final_rows and episode.rows and is_flagged(episode.rows[-1].fields):
            row.is_final = True
        if env in self.in_doubt:
            row.is_final = True
            if not is_flagged(fields):
                self.in_doubt.discard(env)
        history.append(row)
        episode.rows.append(row)
        if row.is_final or (self.layout in ("transitions", "no_final") and is_flagged(fields)):
            episode.close()
        self.remove(env, len(self.stored(env)) - self.max_length)

    def awaiting_final_rows(self):
        """The envs whose last row is a flagged step, in the layout where a final row follows."""
        return {
            env
            for env, history in enumerate(self.history)
            if self.layout == "next_step"
            and history
            and not history[-1].episode.is_closed
            and is_flagged(history[-1].fields)
        }

    def end_episode(self, env, cut=True):
        cut = cut or env in self.was_loaded
        self.was_loaded.discard(env)
        if self.history[env]:
            last = self.history[env][-1]
            if cut and not last.episode.is_closed and not last.fields["terminated"]:
                last.episode.is_cut = True
            last.episode.close()

    def remove(self, env, count):
        removed = self.stored(env)[: max(count, 0)]
        for row in removed:
            row.is_stored = False
        return removed

    def set_priority(self, env, position, priority):
        row = self.history[env][position]
        if row.is_stored:
            row.priority = priority
            self.largest_priority = max(self.largest_priority, priority)

    def window_at(self, env, position, window):
        """The rows of the sample at an anchor, with None for padding; or None if it is invalid."""
        history = self.history[env]
        length = window.batch_length or 1
        anchor = history[position]
        rows = []
        if anchor.is_final and (length == 1 or window.boundary == "pad"):
            return None
        for at in range(position - window.burn_in, position + length):
            row = history[at] if 0 <= at < len(history) else None
            if row and (row.episode is anchor.episode or window.boundary == "cross"):
                if not self.is_readable(row):
                    return None
                rows.append(row)
            elif window.boundary == "pad" and (at < position or anchor.episode.is_closed):
                rows.append(None)
            else:
                return None
        return rows

    def is_readable(self, row):
        if row.episode.is_dropped:
            return False
        if row.episode.is_cut and any(isinstance(each, EpisodeReturn) for each in self.transforms):
            return False
        reaches = [each.reach(row.episode.has_final_rows, self.layout) for each in self.transforms]
        before = sum(reach[0] for reach in reaches)
        after = sum(reach[1] for reach in reaches)
        earlier = row.episode.rows[: row.index + 1]
        later = row.episode.rows[row.index + 1 :]
        if any(not other.is_stored and row.index - other.index <= before for other in earlier):
            return False
        return row.episode.is_closed or len(later) >= after

    def chances(self, window):
        """For each group, the chance of each ``(env, position)`` that can be drawn."""
        return [self.selector.chances(self, valid) for valid in self.anchors(window)]

    def anchors(self, window):
        groups = np.split(np.arange(len(self.history)), window.groups or 1)
        return [
            [
                (env, row.position)
                for env in group.tolist()
                for row in self.stored(env)
                if self.window_at(env, row.position, window)
            ]
            for group in groups
        ]

    def episodes(self, env):
        """Those with a stored row, oldest first."""
        return [*dict.fromkeys(row.episode for row in self.stored(env))]

    def goals(self, anchor):
        """The goals that a sample at `anchor` may have. None stands for the stored ones."""
        for transform in self.transforms:
            if isinstance(transform, Hindsight):
                return transform.goals(anchor)
        return [None]

    def early_endings(self, episode, goal):
        """The steps on which an episode terminates under `goal`, before it was known to end."""
        if goal is None:
            return []
        hindsight = next(each for each in self.transforms if isinstance(each, Hindsight))
        rows = hindsight.apply(episode, [row.fields for row in episode.rows], goal)
        has_ended = episode.is_closed or episode.steps[-1].fields["terminated"]
        steps = episode.steps[:-1] if has_ended else episode.steps
        return [step for step in steps if rows[step.index]["terminated"]]

    def transformed(self, episode, goal):
        rows = [dict(row.fields) for row in episode.rows]
        for transform in self.transforms:
            rows = transform.apply(episode, rows, goal)
        return rows
