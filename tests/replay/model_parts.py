"""The model's selectors and transforms. It imports nothing from alfbuf."""

import dataclasses
import math

import numpy as np

ANY = math.inf  # a value that means nothing, and is not compared
UNKNOWN = math.nan  # a value that is not known yet, which no valid sample holds

ACHIEVED = "observation.achieved_goal"
DESIRED = "observation.desired_goal"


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


@dataclasses.dataclass
class Online:
    base: object

    @property
    def beta(self):
        return self.base.beta

    def chances(self, model, anchors):
        return self.base.chances(model, anchors)

    def take(self, model, group, window, size):
        """The anchors that a group's next batch begins with."""
        found = []
        length = window.batch_length or 1
        for env in group:
            reached = model.first_undrawn[env]
            for row in model.stored(env):
                if row.position >= reached and model.window_at(env, row.position, window):
                    reached = row.position + length
                    if window.boundary == "pad":
                        reached = min(reached, row.episode.rows[-1].position + 1)
                    found.append(
                        (row.position - len(model.history[env]), env, row.position, reached)
                    )
        for _, env, _, reached in sorted(found)[:size]:
            model.first_undrawn[env] = reached
        return [(env, position) for _, env, position, _ in sorted(found)[:size]]


def under(field, row):
    return [path for path in row if f"{path}.".startswith(f"{field}.")]


@dataclasses.dataclass
class FrameStack:
    field: str
    size: int

    def reach(self, has_final_rows, layout):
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
    total = 0 * np.nan_to_num(rows[first]["reward"])
    count = 0
    for row in rows[first : None if takes_all else len(episode.steps)]:
        total = total + gamma**count * np.array(row["reward"])
        count = count + 1
        if row["terminated"]:
            return total, count, 0
        if count == limit:
            return total, count, gamma**count
    return total if episode.is_closed else total * UNKNOWN, count, gamma**count


@dataclasses.dataclass
class NStep:
    n: int
    gamma: float

    def reach(self, has_final_rows, layout):
        return 0, self.n - (not has_final_rows)

    def apply(self, episode, rows, goal):
        result = []
        for first, row in enumerate(rows):
            total, count, discount = discounted(episode, rows, first, self.n, self.gamma)
            result.append(row | {"reward": total, "discount": discount if count else 0})
            last = rows[first + max(count - 1, 0)]
            result[-1] |= {flag: last[flag] for flag in ("terminated", "truncated")}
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

    def reach(self, has_final_rows, layout):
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

    def reach(self, has_final_rows, layout):
        return self.distance, self.distance

    def apply(self, episode, rows, goal):
        actions = [row["action"] for row in rows]
        end = actions[-1] if episode.is_closed else UNKNOWN
        actions = actions[:1] * self.distance + actions + [end] * self.distance
        return [
            row | {"neighbours": [actions[index], actions[index + 2 * self.distance]]}
            for index, row in enumerate(rows)
        ]


@dataclasses.dataclass
class Chunk:
    field: str
    offsets: tuple

    def reach(self, has_final_rows, layout):
        return max(-min(self.offsets), int("_step" in layout)), max(*self.offsets, 0)

    def apply(self, episode, rows, goal):
        steps = rows if episode.layout == "no_final" else rows[: len(episode.steps)]
        result = [dict(row) for row in rows]
        for index, row in enumerate(result):
            wanted = [index + offset for offset in self.offsets]
            row[f"is_pad.{self.field}"] = [not 0 <= at < len(steps) for at in wanted]
            for path in under(self.field, rows[0]):
                row[path] = [rows[max(min(at, len(steps) - 1), 0)][path] for at in wanted]
        return result


@dataclasses.dataclass
class Map:
    """Adds the action's negative."""

    def reach(self, has_final_rows, layout):
        return 0, 0

    def apply(self, episode, rows, goal):
        return [row | {"negative": -np.array(row["action"])} for row in rows]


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

    def reach(self, has_final_rows, layout):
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
