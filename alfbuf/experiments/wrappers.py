"""Finding the wrappers whose running statistics would make a run's scores wrong.

Each env has its own instance of a wrapper. The instances in an evaluation start with no statistics,
and so scale by other numbers than the ones that the policy learned from.
"""

from gymnasium import Wrapper, wrappers

from alfbuf.experiments.environments import Env
from alfbuf.experiments.returns import TALLY_ATTRIBUTE, RewardTally


def why_evaluation_differs(env: Env) -> str | None:
    """Returns a message about the first such wrapper in an env from `make_env`, or else None."""
    # Going inwards, rewards count in the scores once the layer with the tally is reached.
    is_scored = not hasattr(env, TALLY_ATTRIBUTE)
    while isinstance(env, Wrapper):
        name = type(env).__name__
        is_scored = is_scored or isinstance(env.step, RewardTally)
        if _keeps_statistics(env, wrappers.NormalizeObservation, "obs_rms"):
            return (
                f"{name} keeps running statistics in each env, so evaluation would see other "
                "numbers than training. With OffPolicy, put @Normalize() in its transforms "
                "instead. With PPO, set PPO.scale_observations = True"
            )
        if is_scored and _keeps_statistics(env, wrappers.NormalizeReward, "return_rms"):
            return (
                f"{name} keeps running statistics in each env, so within make_env.env it would "
                "scale every score differently. Put it in make_env.wrappers, where it changes only "
                "what the agent learns from"
            )
        env = env.env
    return None


def _keeps_statistics(wrapper: Env, wrapper_class: type, attribute: str) -> bool:
    """Returns whether `wrapper` updates running statistics as `wrapper_class` does.

    People often copy gymnasium's wrappers, so a copy is recognised by its statistics' `attribute`.
    """
    has_statistics = isinstance(wrapper, wrapper_class) or attribute in vars(wrapper)
    return has_statistics and bool(getattr(wrapper, "update_running_mean", True))
