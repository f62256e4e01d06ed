"""Which layouts fit an env's autoreset mode. It reads gymnasium's envs without importing that."""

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
    def unwrapped(self) -> object: ...

    def step(self, action: Any, /) -> object: ...


class FlagSpec(TensorSpec):
    """The spec of an env's flag. It equals a bool's spec, and remembers the env's autoreset mode.

    `step_spec` puts it in the specs that it makes, so that a buffer can refuse a layout that does
    not fit the env. The mode is kept in a leaf so that it survives changes to the nest around it.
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
        """Returns a plain `TensorSpec` with these changes, which does not remember the mode."""
        return TensorSpec(self.shape, self.dtype).replace(*values, **changes)


def autoreset_mode_of(env: Env) -> str | None:
    """Returns the value of an env's AutoresetMode, such as "NextStep", or None if it is unknown."""
    if not _is_vector(env):
        return "NextStep" if _has_autoreset_wrapper(env) else None
    # gymnasium's own vector envs write their mode into a `metadata` dict that all envs of a class
    # share, so it holds the mode of the vector env that was made last. Their attribute is right.
    mode = getattr(env.unwrapped, "autoreset_mode", None)
    if mode is None:
        metadata = getattr(env, "metadata", None)
        if isinstance(metadata, Mapping):
            mode = metadata.get("autoreset_mode")
    mode = getattr(mode, "value", mode)  # It may be the enum's member, or that member's value.
    return mode if mode in _LAYOUTS_BY_MODE else None


def layout_for(env: Env) -> str:
    """Returns the layout in which a buffer takes an env's steps as they come."""
    mode = autoreset_mode_of(env)
    if mode:
        return _LAYOUTS_BY_MODE[mode][0]
    if not _is_vector(env):
        return "same_step"
    raise InvalidValueError(
        f"episodes: {env} does not state its autoreset_mode in its metadata. Pass 'next_step' if "
        "it resets on the step after an ending, or else 'same_step' or 'no_final'"
    )


def checked_spec(data_spec: Nest, episodes: Episodes | None) -> Nest:
    """Raises if the layout does not fit the env that `step_spec` made `data_spec` from.

    Returns the spec with a plain `TensorSpec` in place of each `FlagSpec`. A buffer's own spec
    must not remember the mode, because its rows can be copied into a buffer of any layout.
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
    plain_specs = [spec.replace() if isinstance(spec, FlagSpec) else spec for spec in record.specs]
    return record.pack(plain_specs)


def _is_vector(env: Env) -> bool:
    return hasattr(env.unwrapped, "num_envs")


def _has_autoreset_wrapper(env: Env) -> bool:
    wrapper: object = env
    while wrapper is not None:
        if any(cls.__name__ == "Autoreset" for cls in type(wrapper).__mro__):
            return True
        wrapper = vars(wrapper).get("env")
    return False
