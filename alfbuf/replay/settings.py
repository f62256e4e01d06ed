"""Shares and saves the settings that a user assigns, as in ``buffer.selector.beta = 1``.

Each process has its own copy of a buffer's parts. So an assignment is also written to the array
"settings" of the buffer's state, and every process compares that array before it uses a setting.
"""

import math
from collections.abc import Sequence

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
from alfbuf.specs import TensorSpec
from alfbuf.store.schema import Entry
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

NOT_ASSIGNED = -1  # No setting can be negative.
SETTINGS_ENTRY = Entry(TensorSpec((16,), "float64"), initial=NOT_ASSIGNED)

# Where each setting lies in the array "settings". Stored buffers depend on these indices.
_ALPHA = 0
_BETA = 1
_EPS = 2
_N_STEP_GAMMA = 3
_EPISODE_RETURN_GAMMA = 4
_HINDSIGHT_FRACTION = 5
_FIRST_RECENT = 6  # Up to four `Recent`s follow, outermost first, each with `steps` and `ratio`.

# The settings that all who have a folder open must agree on, in the order of `runtime.agreed`.
_AGREED_SETTINGS = ("alpha", "eps", "ratio", "min_size", "tolerance")


def settings_of(selector: Selector | None, transforms: Sequence[Transform]) -> dict[int, Setting]:
    """Returns the adjustable settings of some parts, by their indices in the array "settings"."""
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
        if isinstance(transform, NStep):
            found[_N_STEP_GAMMA] = Setting(transform, "gamma")
        if isinstance(transform, EpisodeReturn):
            found[_EPISODE_RETURN_GAMMA] = Setting(transform, "gamma")
        if isinstance(transform, Hindsight):
            found[_HINDSIGHT_FRACTION] = Setting(transform, "fraction")
    return found


def setting_values_in(
    selector: Selector | None, transforms: Sequence[Transform] | None
) -> dict[int, float]:
    """Returns the present values of the adjustable settings in a caller's arguments, by index.

    The arguments have not been checked yet, so whatever is not a part is ignored.
    """
    transforms = from_config(transforms)
    if not isinstance(transforms, list | tuple):
        transforms = []
    settings = settings_of(from_config(selector), [from_config(each) for each in transforms])
    return {index: setting.value for index, setting in settings.items()}


class SharedSettings:
    """Keeps one process's parts in step with the values that any process has assigned.

    It watches the assignments in this process, and writes them to the store. `refresh` goes the
    other way. A setting that was never assigned keeps the value that its constructor got, which is
    in no state_dict.
    """

    def __init__(self, store: Store, selector: Selector, transforms: Sequence[Transform]) -> None:
        self._store = store
        self._values = store.state["settings"]
        # `refresh` runs for every batch, and raw bytes are the quickest to compare.
        self._stored_bytes = self._values.view(np.uint8).data
        self._seen_bytes = bytearray()  # what the array held when the parts last agreed with it
        self._settings = settings_of(selector, transforms)
        self._index_of = {_key_of(setting): index for index, setting in self._settings.items()}
        self._assigned_indices: set[int] = set()
        self.refresh()
        setting_watchers.add(self)

    def before_assignment(self, setting: Setting) -> None:
        """Does nothing. Every watcher gets this chance to refuse an assignment to any part."""

    def assigned(self, setting: Setting) -> None:
        """Stores a setting's new value, if it belongs to this buffer. Every part calls this."""
        index = self._index_of.get(_key_of(setting))
        if index is not None:
            self._values[index] = setting.value
            self._assigned_indices.add(index)
            np.frombuffer(self._seen_bytes)[index] = setting.value

    def refresh(self) -> None:
        """Gives the parts the values that another process has assigned, or a load has brought."""
        if self._seen_bytes == self._stored_bytes:
            return
        snapshot = bytes(self._stored_bytes)
        values = np.frombuffer(snapshot)
        self.check(values)
        seen_bytes = bytearray(snapshot)
        for index, setting in self._settings.items():
            if values[index] != NOT_ASSIGNED:
                self._assigned_indices.add(index)
                self._adopt(setting, values[index])
            elif index in self._assigned_indices:
                # A checkpoint from before the assignment was loaded. The assigned value stays.
                self._values[index] = setting.value
                np.frombuffer(seen_bytes)[index] = setting.value
        self._seen_bytes = seen_bytes

    def check(self, values: Array) -> None:
        """Raises a `FormatError` unless each of these stored values could have been assigned."""
        for index, setting in self._settings.items():
            if values[index] == NOT_ASSIGNED:
                continue
            try:
                setting.owner.checked(setting.name, _in_own_type(setting, values[index]))
            except AlfbufError as error:
                raise FormatError(f"a stored setting makes no sense: {error}") from None

    def stored(self) -> tuple[float, ...]:
        """Returns the assigned value of each setting, or `NOT_ASSIGNED`, by its index."""
        return tuple(self._values.tolist())

    def restore(self, stored: Sequence[float]) -> None:
        """Takes up the values that `stored` returned, for this buffer or for another."""
        values = np.reshape(stored, self._values.shape)
        self.check(values)
        self._values[:] = values
        self.refresh()

    def override(self, values: dict[int, float]) -> None:
        """Replaces the assigned settings that a load brought by those from `setting_values_in`.

        So the parts that a caller passes to `load` win over the settings that were saved.
        """
        self.refresh()
        for index, value in values.items():
            if self._values[index] != NOT_ASSIGNED:
                setting = self._settings[index]
                setattr(setting.owner, setting.name, _in_own_type(setting, value))

    def agree_with_others(self, limiter: SamplesPerInsert | None) -> None:
        """Raises if another process has the buffer's folder open with other weights or limits.

        All who have a folder open share one sum tree and one count of draws, so they need the same
        `alpha`, `eps` and limiter. A part that `load` rebuilt takes the values in use instead.
        """
        # An assigned `alpha` or `eps` is the same for all already.
        settings = [
            self._settings[index]
            for index in (_ALPHA, _EPS)
            if index in self._settings and self._values[index] == NOT_ASSIGNED
        ]
        if limiter:
            settings += [Setting(limiter, name) for name in ("ratio", "min_size", "tolerance")]
        for setting in settings:
            agreed = self._agreed_value(setting)
            if setting.owner.is_rebuilt:
                self._adopt(setting, agreed)
            elif setting.value != agreed:
                raise StateError(
                    f"the folder is in use with {setting.name}={agreed:g}, so it cannot be "
                    f"opened with {setting.name}={setting.value:g}: pass the same, or open it "
                    "with alfbuf.load(folder), which takes the value in use"
                )

    def _agreed_value(self, setting: Setting) -> float:
        """Returns the value with which the folder is in use. The first process to ask sets it."""
        is_agreed, agreed_values = self._store.runtime.agreed
        index = _AGREED_SETTINGS.index(setting.name)
        if not is_agreed[index]:  # Checking first spares a later process the wait for the lock.
            with self._store.lock:
                if not is_agreed[index]:
                    agreed_values[index] = setting.value
                    is_agreed[index] = True
        return float(agreed_values[index])

    def _adopt(self, setting: Setting, value: float) -> None:
        setting.owner.adopt(setting.name, _in_own_type(setting, value), source=self)


def _key_of(setting: Setting) -> tuple[int, str]:
    """Identifies a setting. Two parts can be equal, so the key has the identity of its part."""
    return id(setting.owner), setting.name


def _in_own_type(setting: Setting, value: float) -> float:
    """Returns a stored value as an int if the setting is a count. All are stored as floats."""
    is_count = isinstance(getattr(setting.owner, setting.name), int)
    is_whole_number = math.isfinite(value) and value == int(value)
    return int(value) if is_count and is_whole_number else float(value)
