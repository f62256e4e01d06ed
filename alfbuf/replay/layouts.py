"""Which layouts fit an env. It reads gymnasium's envs without importing gymnasium."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch

from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.specs import TensorSpec
from alfbuf.store.record import Record

# The values of gymnasium's AutoresetMode, each with the layouts that fit it, the usual one first.
_LAYOUTS_BY_MODE = {
    "NextStep": ("next_step",),
    "SameStep": ("same_step", "transitions", "no_final"),
    "Disabled": ("same_step", "transitions", "no_final"),
}


@runtime_checkable
class Env(Protocol):
    """A gymnasium env or vector env."""

    @property
    def unwrapped(self) -> Any: ...

    def step(self, action: Any, /) -> Any: ...


class FlagSpec(TensorSpec):
    """The spec of an env's flag. It equals a bool's, and remembers the env's autoreset mode.

    The mode is kept in a leaf, so that it outlives any change to the nest round it.
    """

    autoreset_mode: str

    def __init__(self, autoreset_mode: str) -> None:
        super().__init__((), torch.bool)
        object.__setattr__(self, "autoreset_mode", autoreset_mode)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FlagSpec) or other == TensorSpec(self.shape, self.dtype)

    def __hash__(self) -> int:
        return super().__hash__()

    def replace(self, *values: Any, **changes: Any) -> Any:
        return TensorSpec(self.shape, self.dtype).replace(*values, **changes)


def autoreset_mode_of(envs: Any) -> str | None:
    """The value of an env's AutoresetMode, if it has one that is known."""
    if not _is_vector(envs):
        return "NextStep" if _has_autoreset_wrapper(envs) else None
    # gymnasium's own vector envs write their mode into a `metadata` that all envs of a class
    # share, so that has the mode of the vector env that was made last. Their attribute is right.
    mode = getattr(envs.unwrapped, "autoreset_mode", None)
    if mode is None and isinstance(envs.metadata, Mapping):
        mode = envs.metadata.get("autoreset_mode")
    mode = getattr(mode, "value", mode)
    return mode if mode in _LAYOUTS_BY_MODE else None


def _is_vector(env: Any) -> bool:
    return hasattr(env.unwrapped, "num_envs")


def _has_autoreset_wrapper(env: Any) -> bool:
    while env is not None:
        if any(kind.__name__ == "Autoreset" for kind in type(env).__mro__):
            return True
        env = vars(env).get("env")
    return False


def layout_for(env: Env) -> str:
    """The layout that takes an env's steps as they come."""
    if mode := autoreset_mode_of(env):
        return _LAYOUTS_BY_MODE[mode][0]
    if not _is_vector(env):
        return "same_step"
    raise InvalidValueError(
        f"episodes: {env} does not state its autoreset_mode in its metadata. Pass 'next_step' if "
        "it resets on the step after an ending, or else 'same_step' or 'no_final'"
    )


def checked_spec(data_spec: Nest, episodes: Episodes | None) -> Nest:
    """Refuses a layout that does not fit the vector env that `step_spec` made the spec from.

    Gives the spec without that memory, since a buffer's rows can be copied to any layout.
    """
    record = Record(data_spec)
    modes = {spec.autoreset_mode for spec in record.specs if isinstance(spec, FlagSpec)}
    for mode in modes:
        if episodes and episodes.layout not in _LAYOUTS_BY_MODE[mode]:
            raise InvalidValueError(
                f"the spec is of an env with the autoreset mode {mode}, whose steps would "
                f"give false transitions in the layout {episodes.layout!r}. Pass "
                f"episodes={_LAYOUTS_BY_MODE[mode][0]!r}, or episodes=envs. If you rearrange the "
                "steps, or add those of other envs, use step_spec(envs, check_layout=False)"
            )
    return record.pack(
        [spec.replace() if isinstance(spec, FlagSpec) else spec for spec in record.specs]
    )
