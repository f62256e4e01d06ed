"""Finding the shape of an env's reward, which in multi-objective RL is a vector."""

import inspect
import math
import sys

import gymnasium
import gymnasium.wrappers.vector
from gymnasium.vector import VectorRewardWrapper, VectorWrapper

from alfbuf.errors import UnsupportedError

_MO_GYMNASIUM_WRAPPER_MODULES = ("mo_gymnasium.wrappers", "mo_gymnasium.wrappers.vector")


def reward_shape(env: object) -> tuple[int, ...]:
    """Returns the shape of one env's ``reward_space``, or ``()`` if the reward is one number.

    A wrapper may turn the vector into a number and leave the space beneath it as it is. So the
    search passes only through wrappers that are known to keep a reward's shape.
    """
    space = _own_reward_space(env)
    while space is None and hasattr(env, "env") and _keeps_reward_shape(env):
        env = env.env
        space = _own_reward_space(env)
    if space is None or not space.shape or math.prod(space.shape) <= 1:
        return ()
    return space.shape


def require_scalar_reward(shape: tuple[int, ...], caller: str) -> None:
    """Raises unless the reward's `shape` is ``()``. The message begins with `caller`."""
    if shape:
        raise UnsupportedError(
            f"{caller} needs one number as a reward, and the env's reward_space has shape {shape}. "
            "Wrap the env to give one, or step it in a SharedVectorEnv"
        )


def _own_reward_space(env: object) -> gymnasium.Space[object] | None:
    """Returns the reward space that `env` itself has, and not one of an env inside it."""
    for name in ("single_reward_space", "reward_space"):
        if name not in dir(env):  # `hasattr` would not do, since some wrappers forward attributes.
            continue
        space = getattr(env, name)
        if isinstance(space, gymnasium.Space):
            return space
    return None


def _keeps_reward_shape(wrapper: object) -> bool:
    """Whether `wrapper` is known to give rewards of the shape that it gets."""
    # A subclass does not count here, since it may do anything to the reward.
    if type(wrapper) in _multi_objective_wrappers():
        return True
    if isinstance(wrapper, gymnasium.RewardWrapper | VectorRewardWrapper):
        return False
    # Any other wrapper can change the reward only in `step`, and gymnasium's own keep its shape.
    step = getattr(wrapper, "step", None)
    return inspect.ismethod(step) and step.__func__ in _gymnasium_step_functions()


def _multi_objective_wrappers() -> list[object]:
    """Returns MO-Gymnasium's wrappers for vector rewards, if that library has been imported.

    Their names begin with "MO". Its other wrapper, ``LinearReward``, gives one number.
    """
    wrappers = []
    for module_name in _MO_GYMNASIUM_WRAPPER_MODULES:
        module = sys.modules.get(module_name)
        if module is not None:
            wrappers += [value for name, value in vars(module).items() if name.startswith("MO")]
    return wrappers


def _gymnasium_step_functions() -> list[object]:
    """Returns the `step` of each of gymnasium's own wrapper classes that has been imported."""
    modules = [gymnasium.core, gymnasium.vector]
    for package in (gymnasium.wrappers, gymnasium.wrappers.vector):
        # The submodules are searched, since the packages do not list the wrappers that they import
        # on first use, such as ``NumpyToTorch``.
        modules += [value for value in vars(package).values() if inspect.ismodule(value)]
    values = [value for module in modules for value in vars(module).values()]
    return [value.step for value in values if _is_wrapper_class(value)]


def _is_wrapper_class(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, gymnasium.Wrapper | VectorWrapper)
