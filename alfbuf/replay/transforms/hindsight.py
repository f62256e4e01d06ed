"""`Hindsight`, which replaces the goals that were set by goals that were reached."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn, Protocol, TypeAlias

import numpy as np

from alfbuf import nest
from alfbuf.engine import plan
from alfbuf.errors import FieldError, InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.part import built_in
from alfbuf.replay.transforms.goals import GoalNodes, GoalSampler
from alfbuf.replay.transforms.next_observation import (
    is_in_observation,
    needs_transitions_error,
    require_matching_next,
    stored_next_paths,
)
from alfbuf.replay.transforms.returns import EpisodeReturn
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Source,
    Stage,
    Transform,
    wrong_order_error,
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_fraction, as_number
from alfbuf.store.record import Record
from alfbuf.typing import Numbers

# ``function(achieved, desired)`` returns a reward or a flag for each of a batch of goals.
GoalFunction: TypeAlias = Callable[[Nest, Nest], Numbers]
Strategy: TypeAlias = str | GoalSampler

# The engine's number for each strategy that has a name.
_STRATEGY_CODES = {"future": plan.FUTURE, "final": plan.FINAL, "episode": plan.ANY_STEP}


@built_in
@dataclasses.dataclass
class Hindsight(PlannedTransform):
    """Hindsight experience replay: gives a share of the anchors a new goal, and new rewards.

    The new goal holds in every row of the anchor's episode that its sample reads. An episode that
    terminated and was closed without its final observation keeps its goals.

    Args:
        reward_fn: ``reward_fn(achieved, desired)`` returns rewards ``[n]`` for goals ``[n, ...]``.
            `achieved` comes from each step's next observation.
        strategy: where a new goal comes from. It is what was achieved by a step at or after the
            anchor (``"future"``), by the episode's last step (``"final"``), or by any of its steps
            (``"episode"``). Or it is what a function ``sampler(achieved, desired, rng)`` returns
            for the anchors' own goals. A dict from such strategies to weights mixes them. With
            `extra_goals`, a sampler returns a dict with the new values for each desired path.
        fraction: the share of the anchors to relabel, from 0 to 1. You can assign it later.
        terminated_fn: a function with the arguments of `reward_fn` that returns whether the goal is
            reached, if that ends an episode. A stored termination that it does not give for the
            stored goal is kept. ``"keep"`` says that endings have nothing to do with goals. With
            None, giving a new goal to an episode that terminated raises.
        achieved_goal: the path of the achieved goal, which must be in the observation.
        desired_goal: the path of the desired goal, which must have the same spec.
        extra_goals: more fields to relabel from the same step, as a dict from each desired path to
            its achieved path.

    Raises:
        InvalidValueError: if an argument has none of these forms, or no weight is more than 0. A
            buffer also refuses goals that do not meet these conditions.
    """

    reward_fn: GoalFunction
    strategy: Strategy | Mapping[Strategy, float] = "future"
    fraction: float = 0.8
    terminated_fn: GoalFunction | Literal["keep"] | None = None
    _: dataclasses.KW_ONLY
    achieved_goal: str = "observation.achieved_goal"
    desired_goal: str = "observation.desired_goal"
    extra_goals: Mapping[str, str] | None = None

    reads_next = True
    takes_cut_episodes = True  # A goal that was reached before a cut was reached all the same.
    _CHECKS: ClassVar = {"fraction": as_fraction}
    ADJUSTABLE = ("fraction",)

    def __post_init__(self) -> None:
        if not callable(self.reward_fn):
            raise InvalidValueError(f"reward_fn must be callable, got {self.reward_fn!r}")
        if not (callable(self.terminated_fn) or self.terminated_fn in [None, "keep"]):
            raise InvalidValueError(
                f"terminated_fn must be callable, 'keep' or None, got {self.terminated_fn!r}"
            )
        if not isinstance(self.extra_goals, Mapping | None):
            raise InvalidValueError(f"extra_goals must be a dict, got {self.extra_goals!r}")
        # The achieved path for each desired one. The goal itself comes first.
        self._fields = {self.desired_goal: self.achieved_goal, **(self.extra_goals or {})}
        # The strategies that have a weight, and the running sum of their probabilities.
        self._strategies, weights = _strategies_and_weights(self.strategy)
        self._thresholds = np.cumsum(weights, dtype=float)
        self._thresholds /= self._thresholds[-1]

    @property
    def keeps_flags(self) -> bool:  # type: ignore[override]
        return not callable(self.terminated_fn)

    @property
    def needs_host(self) -> bool:
        takes_numpy = isinstance(self.reward_fn, GoalEnvReward)
        has_sampler = any(callable(strategy) for strategy in self._strategies)
        return super().needs_host or takes_numpy or has_sampler

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        if all(callable(strategy) for strategy in self._strategies):
            # A sampler needs only the anchor's own next observation.
            ahead = 0 if episodes.stores_next else 1
            return 0, ahead
        behind = math.inf if "episode" in self._strategies else 0
        return behind, math.inf

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        if not isinstance(episodes.field(record, "reward").spec, TensorSpec):
            raise InvalidValueError(f"field {episodes.reward!r} must be one tensor")
        for desired, achieved in self._fields.items():
            _check_goal(record, episodes, desired, achieved)
        return spec

    def to_nodes(self, source: Source, stage: Stage) -> Source:
        samplers = {index: each for index, each in enumerate(self._strategies) if callable(each)}
        return GoalNodes(self, self._fields, self._info, samplers, source, stage).node

    def relabelling(self) -> plan.Relabelling:
        codes = [
            plan.BY_USER if callable(strategy) else _STRATEGY_CODES[strategy]
            for strategy in self._strategies
        ]
        return plan.Relabelling(
            plan.Setting(self, "fraction"),
            tuple(codes),
            tuple(self._thresholds),
            refuses_terminated=self.terminated_fn is None,
        )

    def check_order(self, before: Sequence[Transform], episodes: Episodes) -> None:
        super().check_order(before, episodes)
        for earlier in before:
            if isinstance(earlier, Hindsight):
                raise InvalidValueError("list Hindsight once: its strategy can be a weighted mix")
            if isinstance(earlier, EpisodeReturn):
                raise wrong_order_error(
                    earlier, self, "or the return would be that of the old goal"
                )

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        if isinstance(later, EpisodeReturn) and episodes.layout == "no_final":
            raise InvalidValueError(
                "in 'no_final', Hindsight cannot work out an episode's last reward for "
                "EpisodeReturn, since the observation after it is lost"
            )

    def fields_used(self, episodes: Episodes) -> list[str]:
        """Returns the paths of the fields that it replaces, or that your functions are given.

        Args:
            episodes: the buffer's `Episodes`, which names the reward.
        """
        fields = [*self._fields.keys(), *self._fields.values(), episodes.reward]
        if self._info is not None:
            fields.append(self._info)
        return fields

    @property
    def _info(self) -> str | None:
        """The path of the infos that `reward_fn` takes beside the goals, if it takes any."""
        return self.reward_fn.info if isinstance(self.reward_fn, GoalEnvReward) else None


def _strategies_and_weights(
    given: Strategy | Mapping[Strategy, float],
) -> tuple[list[Strategy], list[float]]:
    """Checks the argument `strategy`, and returns those that have a weight, and their weights."""
    mix = list(given.items()) if isinstance(given, Mapping) else [(given, 1.0)]
    names = tuple(_STRATEGY_CODES)
    for strategy, _ in mix:
        if not (callable(strategy) or strategy in names):
            raise InvalidValueError(f"a strategy is one of {names} or a function, got {strategy!r}")
    strategies = []
    weights = []
    for strategy, weight in mix:
        if as_number("a weight", weight) > 0:
            strategies.append(strategy)
            weights.append(weight)
    if not strategies:
        raise InvalidValueError("strategy needs a weight that is more than 0")
    return strategies, weights


def _check_goal(record: Record, episodes: Episodes, desired: str, achieved: str) -> None:
    """Raises unless the field `desired` can be relabelled with next values of `achieved`."""
    record.require_alike(desired, achieved)
    if desired == achieved:
        raise InvalidValueError(f"{desired!r} cannot be both desired and achieved")
    if not is_in_observation(record, episodes, achieved):
        raise InvalidValueError(
            f"the achieved goal {achieved!r} must be in the observation, "
            f"{episodes.observation!r}, since its next value is needed"
        )
    require_matching_next(record, episodes, achieved)
    require_matching_next(record, episodes, desired)
    if not episodes.stores_next and stored_next_paths(record, episodes, record.paths_in(desired)):
        raise needs_transitions_error(
            f"the stored {episodes.next_path(desired)!r} would keep the old goal"
        )


class _GoalEnv(Protocol):
    """A single gymnasium env that has the method ``compute_reward``, perhaps inside wrappers."""

    def get_wrapper_attr(self, name: str) -> Any: ...


class GoalEnvReward:
    """A `reward_fn` for `Hindsight` that calls a gymnasium goal env's ``compute_reward``.

    That method gets batches of goals as NumPy arrays, and an array with an info dict for each step.

    Args:
        env: a single gymnasium env that has ``compute_reward``. It may be wrapped.
        info: the path of the dict in which each row holds the info that came with its reward. If
            ``compute_reward`` asks for a key that is not stored there, that raises. None says that
            the rewards need no info, and gives empty dicts.

    Raises:
        InvalidValueError: if `env` is not such an env.
        FieldError: if `info` is neither a path nor None.
    """

    info: str | None = None  # This default serves pickles of format version 2, which lack it.

    def __init__(self, env: _GoalEnv, info: str | None = "info") -> None:
        is_path = isinstance(info, str) and info != ""
        if not (is_path or info is None):
            raise FieldError(f"info: expected a path such as 'info', or None, got {info!r:.80}")
        self.info = info
        try:
            self._compute_reward: Callable[..., Numbers] = env.get_wrapper_attr("compute_reward")
        except AttributeError:
            raise InvalidValueError(
                f"expected a single gymnasium env with compute_reward, got {env!r}"
            ) from None

    def __call__(
        self, achieved: Nest, desired: Nest, infos: Sequence[Mapping[str, object]] | None = None
    ) -> Numbers:
        """Returns the env's rewards ``[n]`` for n steps.

        Args:
            achieved: the goals that the steps achieved, as tensors ``[n, ...]``.
            desired: the goals that they were to reach, as tensors ``[n, ...]``.
            infos: the info of each step. None stands for empty ones. If the env asks for a key
                that an info lacks, that raises, unless this was made with ``info=None``.
        """
        goals = nest.map_structure(lambda leaf: leaf.numpy(force=True), (achieved, desired))
        if infos is None:
            infos = [{}] * nest.get_nest_batch_size(achieved)
        info_class = dict if self.info is None else _StrictInfo
        return self._compute_reward(*goals, np.array([info_class(info) for info in infos]))


class _StrictInfo(dict[str, object]):
    """An info dict that raises for a missing key, even in `get` and `in`.

    The env may have given that key although it was not stored. A default in its place would
    silently give a wrong reward.
    """

    def __missing__(self, key: object) -> NoReturn:
        raise InvalidValueError(
            f"the env's compute_reward asks for {key!r} in a step's info, of which the buffer "
            f"holds {[*self]}. Store it in each row, under the path that GoalEnvReward(env, "
            "info=) names, by default 'info'. Or pass info=None if the rewards need none"
        )

    def __contains__(self, key: object) -> bool:
        if not super().__contains__(key):
            self.__missing__(key)
        return True

    def get(self, key: str, default: object = None) -> object:
        return self[key]

    def __bool__(self) -> bool:
        return True  # Even if it is empty, ``if info`` must go on to ask for its key.

    def copy(self) -> "_StrictInfo":
        return _StrictInfo(self)
