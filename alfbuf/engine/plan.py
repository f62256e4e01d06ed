"""A plan says, as plain data, which anchors are valid, how to draw them, and what to read there.

What to read is a tree of *nodes* for each output. A node has a value at each row of an episode.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.specs import TensorSpec
from alfbuf.store.selection import Selection

UNBOUNDED = 2**40  # a reach that only an episode's edge stops
MOST_SHARES = 4
LARGEST_WEIGHT = 1e280  # so that a sum of weights is finite
# Weights are rounded up to 2**-960, which must not show in a sum of them.
SMALLEST_MASS = 2.0**-880

# How a new goal is chosen. A user's function takes no step's goal.
FUTURE, FINAL, ANY_STEP, BY_USER = range(4)


class Setting(NamedTuple):
    """A number that the user may assign at any time, so the engine looks it up at each call."""

    owner: Any
    name: str

    @property
    def value(self) -> float:
        return float(getattr(self.owner, self.name))


# A replayed CUDA graph runs no Python. So those who keep settings on a GPU are told of each
# assignment, through their methods ``before_assignment(setting)`` and ``assigned(setting)``.
setting_watchers: weakref.WeakSet[Any] = weakref.WeakSet()


class Window(NamedTuple):
    """The rows of one sample: `burn_in` before its anchor, and `length` from it on.

    Attributes:
        final_rows: whether the last row of a closed episode, unless it terminated, serves only as
            an observation. So it does if no row holds the one after it, and that is needed.
    """

    length: int = 1
    burn_in: int = 0
    boundary: str = "cross"
    final_rows: bool = False


class AnchorRule(NamedTuple):
    """Which rows are valid anchors.

    Attributes:
        behind: the rows before the anchor that must be stored, in whichever episode.
        ahead: likewise, after it.
        before: the rows before those that must be stored, unless their episode's start is.
        after: the rows after those that must be stored, unless their episode has closed.
        is_within: whether the rows `behind` and `ahead` must be in one episode.
        must_be_step: whether a final row is barred.
        newest: if not 0, only that many of each env's newest rows count.
        must_be_first: whether only the first row of an episode counts. No plan sets it.
        bars_cut: whether no row of the window may be in a cut episode. `after` is then unbounded.
    """

    behind: int = 0
    ahead: int = 0
    before: int = 0
    after: int = 0
    is_within: bool = False
    must_be_step: bool = False
    newest: int = 0
    must_be_first: bool = False
    bars_cut: bool = False

    @classmethod
    def of(cls, window: Window, before: int, after: int, bars_cut: bool = False) -> "AnchorRule":
        """For a window whose rows each read `before` rows behind them, and `after` ahead."""
        behind = window.burn_in
        ahead = window.length - 1
        final_rows = window.final_rows
        if window.boundary == "pad":  # the window, too, stops at the episode's edges
            before += behind
            after += ahead
            return cls(before=before, after=after, must_be_step=final_rows, bars_cut=bars_cut)
        is_within = window.boundary == "within" and behind + ahead > 0
        must_be_step = final_rows and not ahead
        return cls(behind, ahead, before, after, is_within, must_be_step, bars_cut=bars_cut)


class Weighting(NamedTuple):
    """An anchor weighs ``(priority + eps) ** alpha``."""

    alpha: Setting
    eps: Setting

    def admits(self, priority: float) -> bool:
        """Whether its weight is small enough."""
        base = priority + self.eps.value
        return base <= 1 or self.alpha.value * math.log(base) <= math.log(LARGEST_WEIGHT)


class Statistics(NamedTuple):
    """What some leaves are scaled by. Unless it is `fixed`, the buffer keeps it as steps come.

    Attributes:
        leaves: their indices in the record.
        numbers: for each, where its numbers lie among all `size`. Leaves that agree are pooled.
        state_names: of the arrays that `Moments` in replay/moments.py describes.
        is_range: whether the range's middle and half its width stand for the mean and the std.
        fixed: the mean of each number, and the std of each.
    """

    leaves: Sequence[int]
    numbers: Sequence[slice]
    size: int
    min_std: float
    state_names: Sequence[str]
    is_range: bool = False
    fixed: tuple[tuple[float, ...], tuple[float, ...]] | None = None


class EngineOptions(NamedTuple):
    """What a buffer's parts ask of its engine, for all kinds of batch.

    Attributes:
        final_rows: whether some `Window` may have that set.
        sync: whether a call on a device reads back what it has to check.
    """

    weighting: Weighting | None = None
    rate_limiter: RateLimiter | None = None
    final_rows: bool = False
    statistics: Statistics | None = None
    sync: bool = True


class Share(NamedTuple):
    """The share `ratio` of a batch is drawn uniformly among each env's newest `steps` rows."""

    steps: Setting
    ratio: Setting


class DrawRule(NamedTuple):
    """How anchors are drawn.

    Attributes:
        beta: the exponent of the importance weights. With it, draws go by the engine's weighting.
        shares: taken out of the batch one after another.
        first_undrawn: if new rows come first, the name of the state's array that holds each env's
            first position that was not given yet.
    """

    beta: Setting | None = None
    shares: tuple[Share, ...] = ()
    first_undrawn: str | None = None


class Relabelling(NamedTuple):
    """The share `fraction` of the anchors gets a goal, by one of `strategies`.

    Attributes:
        thresholds: the running sum of the strategies' chances.
        refuses_terminated: whether it is an error if an episode that terminated gets a goal.
    """

    fraction: Setting
    strategies: tuple[int, ...]
    thresholds: tuple[float, ...]
    refuses_terminated: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """A stored leaf, by its index in the record."""

    leaf: int


@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """A new first axis: `source` at each of `offsets`, and then `newest`, if there is one."""

    source: "Node"
    offsets: range
    newest: "Node | None" = None


@dataclasses.dataclass(frozen=True, eq=False)
class Chunked:
    """A new first axis: `source` at each of `offsets`, clamped to the episode's steps.

    Attributes:
        source: None gives, in place of values, whether each offset was clamped.
        takes_last: whether the episode's last row is a step, even if it has no next observation.
    """

    source: "Node | None"
    offsets: tuple[int, ...]
    takes_last: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """Up to `limit` steps, fewer at an episode's end.

    Attributes:
        terminated: replaces the stored flag.
        takes_last: whether the episode's last row is a step, even if it has no next observation.
    """

    limit: int
    gamma: Setting
    terminated: "Node | None"
    takes_last: bool = False

    @property
    def may_end_early(self) -> bool:
        """Whether `terminated` decides how many steps there are."""
        return self.terminated is not None and self.limit > 1


@dataclasses.dataclass(frozen=True, eq=False)
class Sum:
    """The discounted sum of `rewards` over `steps`: float64 if they are, else float32."""

    rewards: "Node"
    steps: Steps


@dataclasses.dataclass(frozen=True, eq=False)
class Discount:
    """``gamma ** steps``, or 0 after a termination and on a final row."""

    steps: Steps
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class AfterSteps:
    """`source`, `shift` rows on from the last of `steps`. On a final row, at that row."""

    source: "Node"
    steps: Steps
    shift: int


@dataclasses.dataclass(frozen=True, eq=False)
class AtGoal:
    """`source`, `shift` rows on from the step that gives the sample its goal."""

    source: "Node"
    shift: int


@dataclasses.dataclass(frozen=True, eq=False)
class Relabelled:
    """`goal` on the rows that get one, and `stored` on the rest."""

    stored: "Node"
    goal: "Node"


@dataclasses.dataclass(frozen=True, eq=False)
class Scaled:
    """``(source - mean) / std``, at most `clip` either way: float64 if `source` is, else float32.

    Attributes:
        numbers: where those of `source` lie among the numbers of `statistics`.
    """

    source: "Node"
    statistics: Statistics
    numbers: slice
    clip: float | None


@dataclasses.dataclass(frozen=True, eq=False)
class Computed:
    """What a Python function gives: ``function(reading, offsets)``, as `Reading.value` does."""

    function: Callable[[Any, Any], torch.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class Rewarded(Computed):
    """A reward that `function` works out again for new goals. The rest lets an engine do the same.

    Attributes:
        stored: the reward of a step that keeps its goal.
        achieved: the leaves of what a step achieved, when they are read `shift` rows on.
        goals: the leaves of the new goal.
        reward_fn: gives n rewards for the leaves of `achieved` and then `goals`, each ``[n, ...]``.
    """

    stored: "Node"
    achieved: tuple["Node", ...]
    shift: int
    goals: tuple["Node", ...]
    reward_fn: Callable[[list[torch.Tensor]], object]


Node: TypeAlias = (
    Column
    | Frames
    | Chunked
    | Sum
    | Discount
    | AfterSteps
    | AtGoal
    | Relabelled
    | Scaled
    | Computed
)


# Gets the `Reading` of a batch, and raises if a user's code has broken its word there.
Check: TypeAlias = Callable[[Any], None]


class Plan(NamedTuple):
    """All that an engine needs to make one kind of batch.

    Attributes:
        record: the fields of one row of the batch.
        outputs: a node for each of its leaves.
        groups: into how many equal runs the envs are split, to draw a batch from each.
        terminated: each row's flag, if a transform may change it. Episodes then end where it says.
        checks: each is called for every batch.
        needs_host: whether some node has to know the batch's rows on the host.
        sums_whole_episodes: whether some node reads from a row to its episode's end.
    """

    record: Selection
    outputs: Sequence[Node]
    window: Window = Window()
    rule: AnchorRule = AnchorRule()
    choice: DrawRule = DrawRule()
    relabelling: Relabelling | None = None
    groups: int = 1
    terminated: Node | None = None
    checks: tuple[Check, ...] = ()
    needs_host: bool = False
    sums_whole_episodes: bool = False

    @property
    def refuses_terminated(self) -> bool:
        return self.relabelling is not None and self.relabelling.refuses_terminated


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of the numbers that are worked out from values of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


def scaled_in(node: Node) -> Scaled | None:
    """The first in the tree of `node` that is not fixed. A `Computed` hides what it reads."""
    if isinstance(node, Scaled) and not node.statistics.fixed:
        return node
    parts = [part for part in vars(node).values() if isinstance(part, Node)]
    return next(filter(None, map(scaled_in, parts)), None)


def spec_of(node: Node, stored: Sequence[TensorSpec]) -> TensorSpec | None:
    """The shape and dtype of `node` at one row, given the stored leaves'. None if code decides."""

    def with_axis(source: Node, size: int) -> TensorSpec | None:
        inner = spec_of(source, stored)
        return None if inner is None else TensorSpec((size, *inner.shape), inner.dtype)

    def as_real(source: Node) -> TensorSpec | None:
        inner = spec_of(source, stored)
        return None if inner is None else TensorSpec(inner.shape, real_dtype(inner.dtype))

    match node:
        case Column():
            return stored[node.leaf]
        case Frames():
            return with_axis(node.source, len(node.offsets) + (node.newest is not None))
        case Chunked():
            if node.source is None:
                return TensorSpec((len(node.offsets),), torch.bool)
            return with_axis(node.source, len(node.offsets))
        case Sum():
            return as_real(node.rewards)
        case Scaled():
            return as_real(node.source)
        case Discount():
            return TensorSpec((), node.dtype)
        case AfterSteps() | AtGoal():
            return spec_of(node.source, stored)
        case Relabelled():
            return spec_of(node.stored, stored)
        case Computed():
            return None


def leaves_copied_by(node: Node | None) -> set[int]:
    """The stored leaves whose values `node` moves about. -1 stands for values that it works out."""
    match node:
        case None:
            return set()
        case Column():
            return {node.leaf}
        case Frames():
            return leaves_copied_by(node.source) | leaves_copied_by(node.newest)
        case Chunked() | AfterSteps() | AtGoal():
            is_plain = not (isinstance(node, AfterSteps) and node.steps.terminated)
            return leaves_copied_by(node.source) | (set() if is_plain else {-1})
        case Relabelled():
            return leaves_copied_by(node.stored) | leaves_copied_by(node.goal) | {-1}
    return {-1}
