"""What the four kinds of part have in common."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from alfbuf.engine.plan import Setting, setting_watchers
from alfbuf.errors import UnsupportedError
from alfbuf.store.record import Record
from alfbuf.store.schema import Entry
from alfbuf.system.memory import Array

State = dict[str, Array]


class Part:
    """A plain object that says how a `ReplayBuffer` behaves.

    A part never holds the buffer. It declares its state, which the buffer allocates beside the
    data, so sharing and saving need no code of its own, and one part can serve many buffers.
    """

    # The parts that a file may name. Loading builds no other class.
    BUILT_IN: ClassVar[dict[str, type["Part"]]] = {}

    # The check that each setting goes through, and those that may be assigned again.
    _CHECKS: ClassVar[dict[str, Callable[[str, Any], Any]]] = {}
    ADJUSTABLE: ClassVar[tuple[str, ...]] = ()

    # Whether `load` made it from a description, so that no caller chose its settings.
    is_rebuilt = False

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = name in getattr(self, "__dataclass_fields__", ())
        is_sealed = name in self._CHECKS or (is_built_in(type(self)) and not name.startswith("_"))
        if is_sealed and name not in self.ADJUSTABLE and (name in vars(self) or not is_setting):
            raise UnsupportedError(
                f"cannot assign {name!r}: a {type(self).__name__} allows only {[*self.ADJUSTABLE]}"
            )
        value = self.checked(name, value)
        for watcher in [*setting_watchers] if name in self.ADJUSTABLE else ():
            watcher.before_assignment(Setting(self, name))
        super().__setattr__(name, value)
        if name in self.ADJUSTABLE:
            self._announce(name)

    def checked(self, name: str, value: Any) -> Any:
        """`value` as the setting `name` keeps it. Raises if that cannot take it."""
        check = self._CHECKS.get(name)
        return check(name, value) if check else value

    def adopt(self, name: str, value: float, source: object) -> None:
        """Takes a setting's value from a buffer's storage, through the watcher `source`."""
        if getattr(self, name) != value:
            vars(self)[name] = value
            self._announce(name, source)

    def _announce(self, name: str, source: object = None) -> None:
        for watcher in [*setting_watchers]:
            if watcher is not source:
                watcher.assigned(Setting(self, name))

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if is_built_in(cls):
            Part.BUILT_IN.setdefault(cls.__name__, cls)

    def entries(self) -> dict[str, Entry]:
        """The arrays that this part needs, by name."""
        return {}

    def entries_for(self, record: Record, episodes: Any, envs: int) -> dict[str, Entry]:
        """As `entries`, for arrays whose shapes depend on the buffer."""
        return {}

    def check_state(self, state: State) -> None:
        """Raises a `FormatError` if saved values of those arrays make no sense."""


def is_built_in(kind: type) -> bool:
    # gin hands out subclasses that add nothing, under the same name and module.
    return kind.__module__.startswith("alfbuf.replay.")


def describe(value: Any) -> Any:
    """A part as JSON values. Whatever holds a user's code is given only as ``{"code": name}``."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [*map(describe, value)]
    if isinstance(value, Part) and is_built_in(type(value)):
        names = [field.name for field in dataclasses.fields(value)]  # type: ignore[arg-type]
        arguments = {name: describe(getattr(value, name)) for name in names}
        return {"part": type(value).__name__, "with": arguments}
    return {"code": getattr(value, "__name__", type(value).__name__)}


def code_in(description: Any) -> list[str]:
    """The names of the users' code that a description leaves out."""
    if isinstance(description, list):
        return [name for item in description for name in code_in(item)]
    if not isinstance(description, dict):
        return []
    if "code" in description:
        return [description["code"]]
    return code_in(list(description["with"].values()))


def rebuild(description: Any) -> Any:
    """The inverse of `describe`, where no code was left out."""
    if isinstance(description, list):
        return [*map(rebuild, description)]
    if not isinstance(description, dict):
        return description
    arguments = {name: rebuild(value) for name, value in description["with"].items()}
    part = Part.BUILT_IN[description["part"]](**arguments)
    vars(part)["is_rebuilt"] = True
    return part
