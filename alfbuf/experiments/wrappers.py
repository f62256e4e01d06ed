"""Finding the wrappers whose running statistics would make a run's scores wrong.

Each env has a wrapper of its own. Those of an evaluation start with no statistics, and so scale
by other numbers than those that the policy learned from.
"""

from gymnasium import Wrapper, wrappers

from alfbuf.experiments.environments import Env
from alfbuf.experiments.returns import TALLY, RewardTally


def why_evaluation_differs(env: Env) -> str | None:
    """The message for a wrapper that is at fault in an env from `make_env`, or None."""
    is_scored = not hasattr(env, TALLY)  # whether this layer's rewards count in the returns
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


def _keeps_statistics(wrapper: Env, kind: type, attribute: str) -> bool:
    """Copies of gymnasium's wrappers are common, and are known by the name of their statistics."""
    has_statistics = isinstance(wrapper, kind) or attribute in vars(wrapper)
    return has_statistics and bool(getattr(wrapper, "update_running_mean", True))
