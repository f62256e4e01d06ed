"""The parts' numbers that a buffer shares between processes, and saves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.engine.plan import Setting, setting_watchers
from alfbuf.errors import AlfbufError, FormatError, StateError
from alfbuf.nest.records import from_config
from alfbuf.replay.limiter import SamplesPerInsert
from alfbuf.replay.selectors.prioritized import Prioritized
from alfbuf.replay.selectors.recent import Recent
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.selectors.wrapper import Wrapper
from alfbuf.replay.transforms.hindsight import Hindsight
from alfbuf.replay.transforms.returns import EpisodeReturn, NStep
from alfbuf.replay.transforms.transform import Transform
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

NOT_ASSIGNED = -1

# Where each setting lies in the array "settings". Stored buffers depend on these indices.
_ALPHA = 0
_BETA = 1
_EPS = 2
_OF_TRANSFORMS = {NStep: (3, "gamma"), EpisodeReturn: (4, "gamma"), Hindsight: (5, "fraction")}
_FIRST_RECENT = 6  # `steps` and `ratio` of each, from the outermost in


def settings_of(selector: Selector | None, transforms: Sequence[Transform]) -> dict[int, Setting]:
    """The settings that can be assigned, by their indices."""
    found = {}
    index = _FIRST_RECENT
    while isinstance(selector, Wrapper):
        if isinstance(selector, Recent):
            found[index] = Setting(selector, "steps")
            found[index + 1] = Setting(selector, "ratio")
            index += 2
        selector = selector.base
    if isinstance(selector, Prioritized):
        found[_ALPHA] = Setting(selector, "alpha")
        found[_BETA] = Setting(selector, "beta")
        found[_EPS] = Setting(selector, "eps")
    for transform in transforms:
        for kind, (index, name) in _OF_TRANSFORMS.items():
            if isinstance(transform, kind):
                found[index] = Setting(transform, name)
    return found


def values_of(selector: Any, transforms: Any) -> dict[int, float]:
    """The values of `settings_of` now, for a caller's arguments that are still to be checked."""
    transforms = from_config(transforms)
    listed = map(from_config, transforms) if isinstance(transforms, list | tuple) else ()
    settings = settings_of(from_config(selector), [*listed])
    return {index: setting.value for index, setting in settings.items()}


class SharedSettings:
    """Keeps one process's parts in step with the values that anybody has assigned.

    A setting that was never assigned keeps its constructor's value, which is in no state_dict.
    """

    def __init__(self, store: Store, selector: Selector, transforms: Sequence[Transform]) -> None:
        self._store = store
        self._values = store.state["settings"]
        self._bytes = self._values.view(np.uint8).data  # which is the quickest to compare
        self._settings = settings_of(selector, transforms)
        self._indices = {(id(it.owner), it.name): at for at, it in self._settings.items()}
        self._assigned: set[int] = set()
        self._seen = bytearray()  # the values that the parts have, or nothing at first
        self.refresh()
        setting_watchers.add(self)

    def before_assignment(self, setting: Setting) -> None:
        """Any assignment is welcome."""

    def assigned(self, setting: Setting) -> None:
        """Called after each assignment to any part."""
        index = self._indices.get((id(setting.owner), setting.name))
        if index is not None:
            self._values[index] = setting.value
            self._assigned.add(index)
            np.frombuffer(self._seen)[index] = setting.value

    def refresh(self) -> None:
        """Takes up what another process has assigned, or a load has brought."""
        if self._seen == self._bytes:
            return
        now = bytes(self._bytes)
        values = np.frombuffer(now)
        self.check(values)
        seen = bytearray(now)
        for index, setting in self._settings.items():
            if values[index] != NOT_ASSIGNED:
                self._assigned.add(index)
                setting.owner.adopt(setting.name, _typed(setting, values[index]), source=self)
            elif index in self._assigned:  # a checkpoint from before the assignment leaves it
                self._values[index] = setting.value
                np.frombuffer(seen)[index] = setting.value
        self._seen = seen

    def check(self, values: Array) -> None:
        """Raises a `FormatError` unless each of these stored values could have been assigned."""
        for index, setting in self._settings.items():
            try:
                if values[index] != NOT_ASSIGNED:
                    setting.owner.checked(setting.name, _typed(setting, values[index]))
            except AlfbufError as error:
                raise FormatError(f"a stored setting makes no sense: {error}") from None

    def stored(self) -> tuple[float, ...]:
        """Each setting's assigned value, or `NOT_ASSIGNED`, by its index."""
        return tuple(self._values.tolist())

    def restore(self, stored: Sequence[float]) -> None:
        """Takes up what `stored` gave, for this buffer or another."""
        values = np.reshape(stored, self._values.shape)
        self.check(values)
        self._values[:] = values
        self.refresh()

    def overrule(self, values: dict[int, float]) -> None:
        """Puts a caller's values, by their indices, in the place of those that were stored."""
        self.refresh()
        for index, value in values.items():
            if self._values[index] != NOT_ASSIGNED:
                setting = self._settings[index]
                setattr(setting.owner, setting.name, _typed(setting, value))

    def agree_with_others(self, limiter: SamplesPerInsert | None) -> None:
        """For one who opens a folder: raises if its other users weigh or limit differently.

        They share one sum tree and one count. A part that `load` rebuilt takes their values.
        """
        wanted = {
            at: self._settings[index]
            for at, index in enumerate([_ALPHA, _EPS])
            if index in self._settings and self._values[index] == NOT_ASSIGNED
        }
        if limiter:
            names = ("ratio", "min_size", "tolerance")
            wanted |= {at: Setting(limiter, name) for at, name in enumerate(names, start=2)}
        is_known, known = self._store.runtime.agreed
        for at, setting in wanted.items():
            if not is_known[at]:  # so a newcomer never waits for the lock
                with self._store.lock:
                    known[at] = known[at] if is_known[at] else setting.value
                    is_known[at] = True
            if setting.owner.is_rebuilt:
                setting.owner.adopt(setting.name, _typed(setting, known[at]), source=self)
            elif setting.value != known[at]:
                raise StateError(
                    f"the folder is in use with {setting.name}={known[at]:g}, so it cannot be "
                    f"opened with {setting.name}={setting.value:g}: pass the same, or open it "
                    "with alfbuf.load(folder), which takes the value in use"
                )


def _typed(setting: Setting, value: float) -> float:
    """A count is stored as a float, as the other settings are."""
    is_count = isinstance(getattr(setting.owner, setting.name), int) and math.isfinite(value)
    return int(value) if is_count and value == int(value) else float(value)
