"""What a ReplayBuffer must do, by brute force on plain lists. It imports nothing from alfbuf.

It forgets nothing: an evicted row is only marked as such. Transforms rewrite whole episodes, and
each anchor's validity is found by looking at every row that it needs.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

ANY = math.inf  # a value that means nothing, and is not compared
UNKNOWN = math.nan  # a value that is not known yet, which no valid sample holds

ACHIEVED, DESIRED = "observation.achieved_goal", "observation.desired_goal"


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
        self.max_length, self.layout = max_length, layout
        self.selector, self.transforms = selector, transforms
        self.history = [[] for _ in range(envs)]
        self.was_loaded = set()
        self.largest_priority = 1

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
        history.append(row)
        episode.rows.append(row)
        if row.is_final or (self.layout in ("transitions", "no_final") and is_flagged(fields)):
            episode.close()
        self.remove(env, len(self.stored(env)) - self.max_length)

    def end_episode(self, env):
        self.was_loaded.discard(env)
        if self.history[env]:
            self.history[env][-1].episode.close()

    def remove(self, env, count):
        removed = self.stored(env)[: max(count, 0)]
        for row in removed:
            row.is_stored = False
        return removed

    def set_priority(self, env, position, priority):
        if (row := self.history[env][position]).is_stored:
            row.priority, self.largest_priority = priority, max(self.largest_priority, priority)

    def window_at(self, env, position, window):
        """The rows of the sample at an anchor, with None for padding; or None if it is invalid."""
        history, length = self.history[env], window.batch_length or 1
        anchor, rows = history[position], []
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
        reaches = [transform.reach(row.episode.has_final_rows) for transform in self.transforms]
        before, after = sum(reach[0] for reach in reaches), sum(reach[1] for reach in reaches)
        earlier, later = row.episode.rows[: row.index + 1], row.episode.rows[row.index + 1 :]
        if any(not other.is_stored and row.index - other.index <= before for other in earlier):
            return False
        return row.episode.is_closed or len(later) >= after

    def chances(self, window):
        """For each group, the chance of each ``(env, position)`` that can be drawn."""
        groups = np.split(np.arange(len(self.history)), window.groups or 1)
        anchors = [
            [
                (env, row.position)
                for env in group.tolist()
                for row in self.stored(env)
                if self.window_at(env, row.position, window)
            ]
            for group in groups
        ]
        return [self.selector.chances(self, valid) for valid in anchors]

    def goals(self, anchor):
        """The goals that a sample at `anchor` may have. None stands for the stored ones."""
        for transform in self.transforms:
            if isinstance(transform, Hindsight):
                return transform.goals(anchor)
        return [None]

    def transformed(self, episode, goal):
        rows = [dict(row.fields) for row in episode.rows]
        for transform in self.transforms:
            rows = transform.apply(episode, rows, goal)
        return rows


def normalized(weights):
    total = sum(weights.values())
    return {anchor: weight / total for anchor, weight in weights.items() if weight}


@dataclasses.dataclass
class Uniform:
    beta = 0

    def chances(self, model, anchors):
        return normalized(dict.fromkeys(anchors, 1))


@dataclasses.dataclass
class Prioritized:
    alpha: float
    beta: float
    eps: float

    def chances(self, model, anchors):
        sums = {(env, at): model.history[env][at].priority + self.eps for env, at in anchors}
        return normalized({anchor: value**self.alpha for anchor, value in sums.items() if value})


@dataclasses.dataclass
class Recent:
    steps: int
    ratio: float
    base: object

    @property
    def beta(self):
        return self.base.beta

    def chances(self, model, anchors):
        base = self.base.chances(model, anchors)
        recent = [(env, at) for env, at in anchors if len(model.history[env]) - at <= self.steps]
        if not (base and recent):
            return base
        mixture = {anchor: (1 - self.ratio) * base.get(anchor, 0) for anchor in anchors}
        for anchor in recent:
            mixture[anchor] += self.ratio / len(recent)
        return normalized(mixture)


def under(field, row):
    return [path for path in row if f"{path}.".startswith(f"{field}.")]


@dataclasses.dataclass
class FrameStack:
    field: str
    size: int

    def reach(self, has_final_rows):
        return self.size - 1, 0

    def apply(self, episode, rows, goal):
        result = [dict(row) for row in rows]
        for path in under(self.field, rows[0]):
            frames = [rows[0][path]] * self.size
            for row, stacked in zip(rows, result, strict=True):
                stacked[path] = frames = [*frames[1:], row[path]]
                if (twin := f"next_{path}") in row:
                    stacked[twin] = [*frames[1:], row[twin]]
        return result


def discounted(episode, rows, first, limit, gamma, takes_all=False):
    """The sum of up to `limit` rewards from row `first` on, their count, and the discount."""
    total, count = 0 * np.nan_to_num(rows[first]["reward"]), 0
    for row in rows[first : None if takes_all else len(episode.steps)]:
        total, count = total + gamma**count * np.array(row["reward"]), count + 1
        if row["terminated"]:
            return total, count, 0
        if count == limit:
            return total, count, gamma**count
    return total if episode.is_closed else total * UNKNOWN, count, gamma**count


@dataclasses.dataclass
class NStep:
    n: int
    gamma: float

    def reach(self, has_final_rows):
        return 0, self.n - (not has_final_rows)

    def apply(self, episode, rows, goal):
        result = []
        for first, row in enumerate(rows):
            total, count, discount = discounted(episode, rows, first, self.n, self.gamma)
            result.append(row | {"reward": total, "discount": discount if count else 0})
            for path in under("observation", row):
                if not episode.has_final_rows:
                    following = rows[first + count - 1][f"next_{path}"]
                elif count and first + count < len(rows):
                    following = rows[first + count][path]
                else:
                    following = np.full(np.shape(row[path]), ANY if episode.is_closed else UNKNOWN)
                result[-1][f"next_{path}"] = following
        return result


@dataclasses.dataclass
class EpisodeReturn:
    gamma: float

    def reach(self, has_final_rows):
        return 0, math.inf

    def apply(self, episode, rows, goal):
        settings = None, self.gamma, episode.layout == "no_final"
        return [
            row | {"discounted_return": discounted(episode, rows, first, *settings)[0]}
            for first, row in enumerate(rows)
        ]


@dataclasses.dataclass
class Neighbours:
    """A user's transform: the actions `distance` rows behind and ahead, or at the edges."""

    distance: int

    def reach(self, has_final_rows):
        return self.distance, self.distance

    def apply(self, episode, rows, goal):
        actions = [row["action"] for row in rows]
        end = actions[-1] if episode.is_closed else UNKNOWN
        actions = actions[:1] * self.distance + actions + [end] * self.distance
        return [
            row | {"neighbours": [actions[index], actions[index + 2 * self.distance]]}
            for index, row in enumerate(rows)
        ]


# These three take numbers or tensors, and depend on both of their arguments.
def goal_reward(achieved, desired):
    return (achieved + 3 * desired) % 16


def goal_ends(achieved, desired):
    return (achieved == desired) | ((achieved + desired) % 7 == 0)


def goal_sampler(achieved, desired, rng=None):
    return 1000 * achieved - desired


@dataclasses.dataclass
class Hindsight:
    strategies: tuple
    fraction: float
    relabels_terminated: bool

    def reach(self, has_final_rows):
        if self.strategies == ("sampler",):
            return 0, int(has_final_rows)
        return math.inf if "episode" in self.strategies else 0, math.inf

    def achieved(self, episode):
        """The goal that each step reached, as far as that is known."""
        if episode.has_final_rows:
            return [row.fields[ACHIEVED] for row in episode.rows[1:]]
        return [row.fields[f"next_{ACHIEVED}"] for row in episode.rows]

    def goals(self, anchor):
        if anchor.is_final or anchor.episode.lacks_final_observation or not self.fraction:
            return [None]
        achieved = self.achieved(anchor.episode)
        choices = {
            "future": achieved[anchor.index :],
            "final": achieved[-1:],
            "episode": achieved,
            "sampler": [goal_sampler(achieved[anchor.index], anchor.fields[DESIRED])],
        }
        kept = [None] if self.fraction < 1 else []
        return kept + [goal for strategy in self.strategies for goal in choices[strategy]]

    def apply(self, episode, rows, goal):
        if goal is None:
            return rows
        result = [row | {path: goal for path in row if path.endswith(DESIRED)} for row in rows]
        for row, old, achieved in zip(result, rows, self.achieved(episode), strict=False):
            row["reward"] = goal_reward(achieved, goal)
            if self.relabels_terminated:
                failed = old["terminated"] and not goal_ends(achieved, old[DESIRED])
                row["terminated"] = failed or goal_ends(achieved, goal)
        return result
