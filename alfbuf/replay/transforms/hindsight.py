"""Hindsight experience replay: goals that were reached, in place of those that were set."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn, TypeAlias

import numpy as np

from alfbuf import nest
from alfbuf.engine import plan
from alfbuf.errors import FieldError, InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.goals import Goals
from alfbuf.replay.transforms.returns import EpisodeReturn
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Source,
    Stage,
    Transform,
    check_next_observation,
    next_paths,
    refuse_order,
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_fraction, as_number
from alfbuf.store.record import Record

GoalFunction: TypeAlias = Callable[[Any, Any], Any]
Strategy: TypeAlias = str | Callable[[Any, Any, np.random.Generator], Any]

_STRATEGIES = {"future": plan.FUTURE, "final": plan.FINAL, "episode": plan.ANY_STEP}


@dataclasses.dataclass
class Hindsight(PlannedTransform):
    """Gives a share of the anchors a new goal, in every row of their episode that is read.

    An episode that terminated and was closed without its final observation keeps its goals.

    Args:
        reward_fn: ``reward_fn(achieved, desired)`` gives rewards ``[n]`` for goals ``[n, ...]``.
            `achieved` is from the next observation.
        strategy: the goal achieved by a step at or after the anchor (``"future"``), by the last
            step (``"final"``) or by any step (``"episode"``); a function
            ``sampler(achieved, desired, rng)`` that gives new goals from the anchors' own; or a
            dict from those to weights. With `extra_goals`, a sampler gives a dict by path.
        fraction: the share of anchors to relabel.
        terminated_fn: like `reward_fn`, for the flag, if reaching the goal ends an episode. A
            stored termination that it does not give for the stored goal is kept. ``"keep"`` says
            that endings have nothing to do with goals. With None, giving a new goal to an episode
            that terminated raises.
        achieved_goal: the path of a field in the observation.
        desired_goal: the path of a field with the same spec.
        extra_goals: more fields to relabel from the same step: achieved paths by desired path.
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
    takes_cut_episodes = True  # a goal that was reached before a cut was reached all the same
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
        self._fields = {self.desired_goal: self.achieved_goal, **(self.extra_goals or {})}
        mix = self.strategy.items() if isinstance(self.strategy, Mapping) else [(self.strategy, 1)]
        for strategy, _ in mix:
            if not (callable(strategy) or strategy in [*_STRATEGIES]):
                raise InvalidValueError(
                    f"a strategy is one of {(*_STRATEGIES,)} or a function, got {strategy!r}"
                )
        used = [(strategy, weight) for strategy, weight in mix if as_number("a weight", weight)]
        if not used:
            raise InvalidValueError("strategy needs a weight that is more than 0")
        self._strategies = [strategy for strategy, _ in used]
        self._thresholds = np.cumsum([weight for _, weight in used], dtype=float)
        self._thresholds /= self._thresholds[-1]

    @property
    def keeps_flags(self) -> bool:  # type: ignore[override]
        return not callable(self.terminated_fn)

    @property
    def needs_host(self) -> bool:
        takes_arrays = isinstance(self.reward_fn, GoalEnvReward)
        return super().needs_host or takes_arrays or any(map(callable, self._strategies))

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        if all(map(callable, self._strategies)):
            return 0, int(not episodes.stores_next)
        return math.inf if "episode" in self._strategies else 0, math.inf

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        if not isinstance(episodes.field(record, "reward").spec, TensorSpec):
            raise InvalidValueError(f"field {episodes.reward!r} must be one tensor")
        twins = next_paths(record, episodes)
        for desired, achieved in self._fields.items():
            record.require_alike(desired, achieved)
            if desired == achieved:
                raise InvalidValueError(f"{desired!r} cannot be both desired and achieved")
            if not twins.keys() >= {*record.paths_in(achieved)}:
                raise InvalidValueError(
                    f"the achieved goal {achieved!r} must be in the observation, "
                    f"{episodes.observation!r}, since its next value is needed"
                )
            check_next_observation(record, episodes, achieved)
            check_next_observation(record, episodes, desired)
            is_stored = any(twins.get(path) in record.indices for path in record.paths_in(desired))
            if is_stored and not episodes.stores_next:
                twin = episodes.next_path(desired)
                raise InvalidValueError(
                    f"the stored {twin!r} would keep the old goal: pass episodes='transitions', "
                    "or leave the next observation to NStep"
                )
        return spec

    def check_order(self, before: Sequence[Transform], episodes: Episodes) -> None:
        super().check_order(before, episodes)
        for earlier in before:
            if isinstance(earlier, Hindsight):
                raise InvalidValueError("list Hindsight once: its strategy can be a weighted mix")
            if isinstance(earlier, EpisodeReturn):
                raise refuse_order(earlier, self, "or the return would be that of the old goal")

    def fields_used(self, episodes: Episodes) -> list[str]:
        """The fields that its functions get, or that it replaces."""
        fields = [*self._fields, *self._fields.values(), episodes.reward]
        return fields if self._info is None else [*fields, self._info]

    @property
    def _info(self) -> str | None:
        """The field that `reward_fn` takes beside the goals, if it is stored."""
        return self.reward_fn.info if isinstance(self.reward_fn, GoalEnvReward) else None

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        if isinstance(later, EpisodeReturn) and episodes.layout == "no_final":
            raise InvalidValueError(
                "in 'no_final', Hindsight cannot work out an episode's last reward for "
                "EpisodeReturn, since the observation after it is lost"
            )

    def relabelling(self) -> plan.Relabelling:
        codes = [plan.BY_USER if callable(each) else _STRATEGIES[each] for each in self._strategies]
        return plan.Relabelling(
            plan.Setting(self, "fraction"),
            (*codes,),
            (*self._thresholds,),
            refuses_terminated=self.terminated_fn is None,
        )

    def lower(self, source: Source, stage: Stage) -> Source:
        samplers = {at: each for at, each in enumerate(self._strategies) if callable(each)}
        return Goals(self, self._fields, self._info, samplers, source, stage).node


class GoalEnvReward:
    """A `reward_fn` for `Hindsight` that calls a gymnasium goal env's ``compute_reward``.

    That gets batches of goals as NumPy arrays, and an array of infos, with a dict for each step.

    Args:
        info: the path of the dict in which each row holds the info that came with its reward. If
            ``compute_reward`` asks for a key that is not stored there, that raises. None says that
            the rewards need no info, and gives empty dicts.
    """

    info: str | None = None  # which a pickle of format version 2 does not hold

    def __init__(self, env: Any, info: str | None = "info") -> None:
        if not (info is None or (isinstance(info, str) and info)):
            raise FieldError(f"info: expected a path such as 'info', or None, got {info!r:.80}")
        self.info = info
        try:
            self._compute_reward = env.get_wrapper_attr("compute_reward")
        except AttributeError:
            raise InvalidValueError(
                f"expected a single gymnasium env with compute_reward, got {env!r}"
            ) from None

    def __call__(
        self, achieved: Nest, desired: Nest, infos: Sequence[Mapping[str, Any]] | None = None
    ) -> Any:
        goals = nest.map_structure(lambda leaf: leaf.numpy(force=True), (achieved, desired))
        if infos is None:
            infos = [{}] * nest.get_nest_batch_size(achieved)
        kind = dict if self.info is None else _StoredInfo
        return self._compute_reward(*goals, np.array([kind(info) for info in infos]))


class _StoredInfo(dict[str, Any]):
    """An info that raises for a key that it lacks, since the env may have given one that counts."""

    def __missing__(self, key: object) -> NoReturn:
        raise InvalidValueError(
            f"the env's compute_reward asks for {key!r} in a step's info, of which the buffer "
            f"holds {[*self]}. Store it in each row, under the path that GoalEnvReward(env, "
            "info=) names, by default 'info'. Or pass info=None if the rewards need none"
        )

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self.__missing__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]

    def __bool__(self) -> bool:
        return True  # so that ``if info`` goes on to ask for its key

    def copy(self) -> "_StoredInfo":
        return _StoredInfo(self)
