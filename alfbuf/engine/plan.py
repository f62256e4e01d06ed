"""Plans, which describe a kind of batch as plain data, so that any engine can make it.

A `Plan` answers three questions:

1. Which rows are valid anchors? `Window` and `AnchorRule` say that.
2. How are the anchors drawn? `DrawRule` says that.
3. What is read at them? Each output of the batch has a small tree of *nodes*.

A node has a value at each row of an episode. The simplest, `Column`, is a stored leaf. The others
compute their values from those of their child nodes at nearby rows. An *offset* counts rows from
the row that is being read, and one that would leave the episode is clamped to the episode's edge.

For example, if the observation is leaf 0 and the reward is leaf 1:

    Frames(Column(0), range(-3, 1))  # The last four observations, stacked.
    Sum(Column(1), Steps(3, gamma, None))  # The three-step return.
    AfterSteps(Column(0), Steps(3, gamma, None), shift=1)  # The observation after those steps.

device/reading.py computes each kind of node in a few lines of torch.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch

from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.specs import TensorSpec
from alfbuf.store.selection import Selection

if TYPE_CHECKING:
    from alfbuf.engine.reading import Reading

# The C in native/ relies on these limits and strategies. Do not change them on one side alone.
UNBOUNDED = 2**40  # A number of rows that stands for "up to the episode's edge".
MOST_SHARES = 4  # The greatest length of `DrawRule.shares`.
LARGEST_WEIGHT = 1e280  # The greatest weight of an anchor, which keeps any sum of weights finite.
# The least sum of weights that can be drawn from. Tiny weights are rounded up to 2**-960, and that
# error must be negligible beside the sum.
SMALLEST_MASS = 2.0**-880

# The strategies by which a sample gets a new goal.
FUTURE = 0  # The goal is what the anchor's step, or a later one of its episode, achieved.
FINAL = 1  # The goal is what the episode's last step achieved.
ANY_STEP = 2  # The goal is what any stored step of the episode achieved.
BY_USER = 3  # A user's function gives the goal, so no step does.

# In the result of `leaves_copied_by`, this stands for values that are not plain copies.
NOT_A_COPY = -1


class SettingOwner(Protocol):
    """A part that has settings, such as a selector or a transform. `Part` describes the members."""

    is_rebuilt: bool

    def checked(self, name: str, value: object) -> object: ...

    def adopt(self, name: str, value: float, source: object) -> None: ...


class Setting(NamedTuple):
    """Refers to a number that the user may assign at any time, such as a selector's `beta`.

    A plan holds the reference and not the number, so that the engine can look it up at each call.

    Attributes:
        owner: The part that has the number.
        name: The name of its attribute.
    """

    owner: SettingOwner
    name: str

    @property
    def value(self) -> float:
        return float(getattr(self.owner, self.name))


class SettingWatcher(Protocol):
    """Keeps copies of settings, and so has to hear of each assignment.

    A device engine is one. It keeps settings on the GPU, because a replayed CUDA graph runs no
    Python that could look them up.
    """

    def before_assignment(self, setting: Setting) -> None:
        """Raises if `setting` must not be assigned now."""

    def assigned(self, setting: Setting) -> None:
        """Updates any copy of `setting`, which has just been assigned."""


# Every part tells all of these watchers of each assignment.
setting_watchers: weakref.WeakSet[SettingWatcher] = weakref.WeakSet()


class Window(NamedTuple):
    """The rows that make up one sample.

    Attributes:
        length: The number of rows from the anchor on, with the anchor.
        burn_in: The number of rows before the anchor.
        boundary: What the window does at an episode's edge: "cross", "within" or "pad".
        final_rows: Whether the last row of a closed episode counts as a final row, unless it
            terminated. It is set if the layout stores final rows, and also if the batch needs
            each step's next observation and no row holds the last one.
    """

    length: int = 1
    burn_in: int = 0
    boundary: str = "cross"
    final_rows: bool = False

    @property
    def width(self) -> int:
        """The number of all its rows."""
        return self.burn_in + self.length


class AnchorRule(NamedTuple):
    """Says which rows are valid anchors. The C mirrors the order of the fields.

    A sample reads these rows:

        reach_behind | window_behind | anchor | window_ahead | reach_ahead

    The window's rows must always be stored. The reaches are read by transforms, which stop at an
    episode's edge and so may need fewer rows.

    Attributes:
        window_behind: The rows before the anchor that must be stored, in whichever episode.
        window_ahead: The rows after the anchor that must be stored, in whichever episode.
        reach_behind: The further rows that must be stored before the window, unless the first row
            of its episode is stored.
        reach_ahead: The further rows that must be stored after the window, unless its episode has
            closed.
        is_within: Whether the whole window must lie in one episode.
        must_be_step: Whether the anchor must not be a final row.
        newest: If it is not 0, only that many of each env's newest rows can be anchors.
        must_be_first: Whether the anchor must be the first row of an episode. No plan sets this.
        bars_cut: Whether no row of the window may lie in a cut episode. `reach_ahead` is then
            UNBOUNDED.
    """

    window_behind: int = 0
    window_ahead: int = 0
    reach_behind: int = 0
    reach_ahead: int = 0
    is_within: bool = False
    must_be_step: bool = False
    newest: int = 0
    must_be_first: bool = False
    bars_cut: bool = False

    @classmethod
    def of(
        cls, window: Window, reach_behind: int, reach_ahead: int, bars_cut: bool = False
    ) -> "AnchorRule":
        """Returns the rule for a window whose rows each read so many rows back and ahead."""
        window_behind = window.burn_in
        window_ahead = window.length - 1
        if window.boundary == "pad":  # A padded window stops at the episode's edges too.
            return cls(
                reach_behind=reach_behind + window_behind,
                reach_ahead=reach_ahead + window_ahead,
                must_be_step=window.final_rows,
                bars_cut=bars_cut,
            )
        return cls(
            window_behind=window_behind,
            window_ahead=window_ahead,
            reach_behind=reach_behind,
            reach_ahead=reach_ahead,
            is_within=window.boundary == "within" and window_behind + window_ahead > 0,
            must_be_step=window.final_rows and not window_ahead,
            bars_cut=bars_cut,
        )


class Weighting(NamedTuple):
    """Says that an anchor is drawn in proportion to its weight, ``(priority + eps) ** alpha``."""

    alpha: Setting
    eps: Setting

    def admits(self, priority: float) -> bool:
        """Says whether the weight of `priority` is at most LARGEST_WEIGHT."""
        base = priority + self.eps.value
        return base <= 1 or self.alpha.value * math.log(base) <= math.log(LARGEST_WEIGHT)


class Statistics(NamedTuple):
    """Describes the means and standard deviations by which some leaves are scaled.

    The numbers of all those leaves are laid end to end in one vector, and each has its own mean
    and std. Unless they are `fixed`, the buffer keeps them up to date as steps are added.

    Attributes:
        leaves: The indices of the leaves in the record.
        numbers: For each leaf, its slice of the vector. Leaves with the same slice are pooled.
        size: The length of the vector.
        min_std: The lower bound of a running std.
        state_names: The names of the store's arrays that hold the running statistics. `Moments` in
            replay/moments.py describes them.
        is_range: Whether to use the middle and half the width of the range as the mean and the std.
        fixed: The vector of means and the vector of stds, or None for running statistics.
    """

    leaves: Sequence[int]
    numbers: Sequence[slice]
    size: int
    min_std: float
    state_names: Sequence[str]
    is_range: bool = False
    fixed: tuple[tuple[float, ...], tuple[float, ...]] | None = None


class EngineOptions(NamedTuple):
    """What a buffer's parts ask of its engine, whatever the kind of batch.

    Attributes:
        weighting: How priorities become weights, or None without priorities.
        rate_limiter: The rate limiter, or None.
        final_rows: Whether any plan may set `Window.final_rows`.
        statistics: The running statistics to keep, or None.
        sync: Whether a call on a device waits for the results of its checks, and so can raise.
    """

    weighting: Weighting | None = None
    rate_limiter: RateLimiter | None = None
    final_rows: bool = False
    statistics: Statistics | None = None
    sync: bool = True


class Share(NamedTuple):
    """A part of a batch that is drawn uniformly among recent rows, as `Recent` asks.

    Attributes:
        steps: How many of each env's newest rows count as recent.
        ratio: The fraction of the batch that this share takes, of what earlier shares left.
    """

    steps: Setting
    ratio: Setting


class DrawRule(NamedTuple):
    """Says how anchors are drawn. By default, every valid anchor is equally likely.

    Attributes:
        beta: The exponent of the importance weights. If it is set, anchors are drawn by the
            engine's `Weighting`.
        shares: The parts of the batch that come from recent rows. They are taken in this order.
        first_undrawn: If it is set, rows that were never drawn come first, as `Online` asks. It
            names the store's array that holds each env's first such position.
    """

    beta: Setting | None = None
    shares: tuple[Share, ...] = ()
    first_undrawn: str | None = None


class Relabelling(NamedTuple):
    """Says which samples get a new goal, and from where, as `Hindsight` asks.

    Attributes:
        fraction: The probability that a sample gets a new goal.
        strategies: The strategies to choose from, such as FUTURE.
        thresholds: The cumulative sum of the strategies' probabilities.
        refuses_terminated: Whether it is an error if an episode that terminated gets a new goal.
    """

    fraction: Setting
    strategies: tuple[int, ...]
    thresholds: tuple[float, ...]
    refuses_terminated: bool


# Nodes compare and hash by identity, so that an engine can cache the value of each.


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """The stored values of one leaf. `leaf` is its index in the record."""

    leaf: int


@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """Stacks the values of `source` at each of `offsets` along a new first axis.

    If there is a node `newest`, its value at the row itself is added as the last frame.
    """

    source: "Node"
    offsets: range
    newest: "Node | None" = None


@dataclasses.dataclass(frozen=True, eq=False)
class Chunked:
    """Stacks the values of `source` at each of `offsets` along a new first axis.

    Unlike `Frames`, it clamps the offsets to the episode's steps, so it reads no final row.

    Attributes:
        source: The node to read. With None, the value is instead whether each offset was clamped.
        offsets: The offsets, in any order.
        takes_last: Whether the episode's last row counts as a step even with no next observation.
    """

    source: "Node | None"
    offsets: tuple[int, ...]
    takes_last: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """The steps from a row on, which `Sum`, `Discount` and `AfterSteps` share. It is not a node.

    The steps are counted only from the batch's own rows. So those three nodes cannot be read at an
    offset, and a transform that uses one must refuse any later transform that reads other rows.

    Attributes:
        limit: The greatest number of steps, or UNBOUNDED. There are fewer near an episode's end.
        gamma: The discount factor.
        terminated: A node that replaces the stored flag, or None. The steps end where it is true.
        takes_last: Whether the episode's last row counts as a step even with no next observation.
    """

    limit: int
    gamma: Setting
    terminated: "Node | None"
    takes_last: bool = False

    @property
    def may_end_early(self) -> bool:
        """Whether the node `terminated` can change the number of steps."""
        return self.terminated is not None and self.limit > 1


@dataclasses.dataclass(frozen=True, eq=False)
class Sum:
    """The discounted sum of `rewards` over `steps`, in the dtype that `real_dtype` gives."""

    rewards: "Node"
    steps: Steps


@dataclasses.dataclass(frozen=True, eq=False)
class Discount:
    """``gamma ** n`` for the n `steps`. It is 0 if the last one terminated, and on a final row."""

    steps: Steps
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class AfterSteps:
    """The value of `source` at the last of `steps`, or at the row after that if `shift` is 1.

    A final row has no steps, and gives the value at that row itself.
    """

    source: "Node"
    steps: Steps
    shift: int


@dataclasses.dataclass(frozen=True, eq=False)
class AtGoal:
    """The value of `source`, `shift` rows after the step that gives the sample its new goal."""

    source: "Node"
    shift: int


@dataclasses.dataclass(frozen=True, eq=False)
class Relabelled:
    """The value of `goal` on the rows that get a new goal, and that of `stored` on the others."""

    stored: "Node"
    goal: "Node"


@dataclasses.dataclass(frozen=True, eq=False)
class Scaled:
    """``(source - mean) / std``, in the dtype that `real_dtype` gives.

    Attributes:
        source: The node to scale.
        statistics: The means and the stds.
        numbers: The slice of their vectors that belongs to `source`.
        clip: The result is clamped between ``-clip`` and `clip`, unless this is None.
    """

    source: "Node"
    statistics: Statistics
    numbers: slice
    clip: float | None


@dataclasses.dataclass(frozen=True, eq=False)
class Computed:
    """The result of a Python function. Users' code enters a plan through this node.

    Attributes:
        function: It is called as ``function(reading, rows)``, and returns a new tensor
            ``[N, k, *shape]`` with a value for each of those rows. It gets the values of other
            nodes at the same rows from ``reading.value(node, rows)``, which works on both engines.
            On the host, `rows` is an array of offsets, and on a device it is a `SourceRows`. A
            function that does anything else with `rows` therefore needs `Plan.needs_host`.
    """

    function: Callable[[Any, Any], torch.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class Rewarded(Computed):
    """A reward that `function` computes again for the rows that get a new goal.

    The further fields spell out what `function` does, so that the C can do most of it faster.

    Attributes:
        stored: The reward of a step that keeps its goal.
        achieved: The leaves of the goal that a step achieved.
        shift: The offset from a step at which to read `achieved`.
        goals: The leaves of the new goal.
        reward_fn: Takes the leaves of `achieved` and then those of `goals`, each ``[n, ...]``, and
            returns n rewards.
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

# A function that looks at a batch, and raises if a user's transform did not do what it declared.
Check: TypeAlias = Callable[["Reading"], None]


class Plan(NamedTuple):
    """Everything that an engine needs to make one kind of batch.

    Attributes:
        record: The fields of one row of the batch.
        outputs: One node for each leaf of `record`.
        window: The rows of each sample.
        rule: Which rows are valid anchors.
        draw_rule: How the anchors are drawn.
        relabelling: Which samples get a new goal, or None.
        groups: The number of equal sets of consecutive envs. A batch is drawn from each.
        terminated: The node that gives each row's flag `terminated`, if a transform may change it.
            The batch's episodes then end where this node is true.
        checks: Functions that are called for every batch.
        needs_host: Whether some node has to know the batch's rows on the host.
        sums_whole_episodes: Whether some node reads from a row to the end of its episode.
    """

    record: Selection
    outputs: Sequence[Node]
    window: Window = Window()
    rule: AnchorRule = AnchorRule()
    draw_rule: DrawRule = DrawRule()
    relabelling: Relabelling | None = None
    groups: int = 1
    terminated: Node | None = None
    checks: tuple[Check, ...] = ()
    needs_host: bool = False
    sums_whole_episodes: bool = False

    @property
    def refuses_terminated(self) -> bool:
        """Whether it is an error if an episode that terminated gets a new goal."""
        return self.relabelling is not None and self.relabelling.refuses_terminated


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of sums and scaled values: float64 for float64, and otherwise float32."""
    return dtype if dtype is torch.float64 else torch.float32


def find_running_scaled(node: Node) -> Scaled | None:
    """Returns the first `Scaled` in the tree of `node` that uses running statistics, or None.

    It cannot see the nodes that the function of a `Computed` reads.
    """
    if isinstance(node, Scaled) and not node.statistics.fixed:
        return node
    children = [child for child in vars(node).values() if isinstance(child, Node)]
    for child in children:
        if scaled := find_running_scaled(child):
            return scaled
    return None


def spec_of(node: Node, stored: Sequence[TensorSpec]) -> TensorSpec | None:
    """Returns the shape and dtype of `node` at one row, or None if a `Computed` decides them.

    Args:
        node: The node.
        stored: The spec of each stored leaf.
    """

    def with_first_axis(source: Node, size: int) -> TensorSpec | None:
        inner = spec_of(source, stored)
        return None if inner is None else TensorSpec((size, *inner.shape), inner.dtype)

    def with_real_dtype(source: Node) -> TensorSpec | None:
        inner = spec_of(source, stored)
        return None if inner is None else TensorSpec(inner.shape, real_dtype(inner.dtype))

    match node:
        case Column():
            return stored[node.leaf]
        case Frames(newest=None):
            return with_first_axis(node.source, len(node.offsets))
        case Frames():
            return with_first_axis(node.source, len(node.offsets) + 1)
        case Chunked():
            if node.source is None:
                return TensorSpec((len(node.offsets),), torch.bool)
            return with_first_axis(node.source, len(node.offsets))
        case Sum():
            return with_real_dtype(node.rewards)
        case Scaled():
            return with_real_dtype(node.source)
        case Discount():
            return TensorSpec((), node.dtype)
        case AfterSteps() | AtGoal():
            return spec_of(node.source, stored)
        case Relabelled():
            return spec_of(node.stored, stored)
        case Computed():
            return None


def leaves_copied_by(node: Node | None) -> set[int]:
    """Returns the indices of the stored leaves whose values `node` copies to its output.

    The set also holds NOT_A_COPY if the node does more than copy: if it computes values, or
    chooses them by a flag or by relabelling.
    """
    match node:
        case None:
            return set()
        case Column():
            return {node.leaf}
        case Frames():
            return leaves_copied_by(node.source) | leaves_copied_by(node.newest)
        case AfterSteps() if node.steps.terminated:
            return leaves_copied_by(node.source) | {NOT_A_COPY}
        case Chunked() | AfterSteps() | AtGoal():
            return leaves_copied_by(node.source)
        case Relabelled():
            return leaves_copied_by(node.stored) | leaves_copied_by(node.goal) | {NOT_A_COPY}
    return {NOT_A_COPY}
