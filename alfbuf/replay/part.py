"""The base class of a buffer's parts, the register of the built-in ones, and their JSON form."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

from alfbuf.engine.plan import Setting, setting_watchers
from alfbuf.errors import UnsupportedError
from alfbuf.store.record import Record
from alfbuf.store.schema import Entry
from alfbuf.system.memory import Array
from alfbuf.typing import Json

if TYPE_CHECKING:
    from alfbuf.replay.episodes import Episodes

# The arrays that a buffer keeps for its parts, by name.
State: TypeAlias = dict[str, Array]

# ``check(name, value)`` returns the value to keep for a setting, or raises an error that names it.
SettingCheck: TypeAlias = Callable[[str, object], object]

_PartClass = TypeVar("_PartClass", bound=type["Part"])

# The classes that a file may name, by their names. Loading builds no other class.
_BUILT_IN_PARTS: dict[str, type["Part"]] = {}


class Part:
    """A plain object that says how a `ReplayBuffer` behaves.

    A part never holds the buffer. It declares the arrays that it needs, and the buffer allocates
    them beside the data. So sharing and saving need no code in the part, and one part can serve
    many buffers.

    A built-in part is a dataclass, and its fields are its *settings*. Once it is made, assigning to
    anything but an adjustable setting raises, so that no assignment is silently without effect.

    Attributes:
        _CHECKS: the check of each setting that has one. It runs at every assignment, including the
            constructor's.
        ADJUSTABLE: the names of the settings that may be assigned after the part was made.
        is_rebuilt: whether `load` made the part from a description, so that no caller chose its
            settings.
    """

    _CHECKS: ClassVar[Mapping[str, SettingCheck]] = {}
    ADJUSTABLE: ClassVar[tuple[str, ...]] = ()

    is_rebuilt = False

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.ADJUSTABLE:
            self._refuse_if_fixed(name)
            super().__setattr__(name, self.checked(name, value))
            return
        value = self.checked(name, value)
        for watcher in list(setting_watchers):
            watcher.before_assignment(Setting(self, name))
        super().__setattr__(name, value)
        self._tell_watchers(name)

    def checked(self, name: str, value: object) -> object:
        """Returns `value` in the form that the setting `name` keeps, or raises if it is invalid."""
        check = self._CHECKS.get(name)
        return check(name, value) if check else value

    def adopt(self, name: str, value: float, source: object) -> None:
        """Sets the setting `name` to a `value` that a buffer has stored, without checking it.

        `source` is the watcher that found the value. All other watchers are told of the change.
        """
        if getattr(self, name) != value:
            vars(self)[name] = value
            self._tell_watchers(name, skipped=source)

    def entries(self) -> dict[str, Entry]:
        """Declares, by name, the arrays that this part needs in any buffer."""
        return {}

    def entries_for(
        self, record: Record, episodes: "Episodes | None", envs: int
    ) -> dict[str, Entry]:
        """Declares more arrays, whose specs depend on the buffer's fields or its number of envs."""
        return {}

    def check_state(self, state: State) -> None:
        """Raises a `FormatError` if the saved values of this part's arrays make no sense."""

    def _refuse_if_fixed(self, name: str) -> None:
        """Raises unless the attribute `name`, which is not adjustable, may be assigned now."""
        is_field = name in getattr(self, "__dataclass_fields__", ())
        is_set_by_constructor = is_field and name not in vars(self)
        if is_set_by_constructor:
            return
        # A user's subclass may have attributes of its own, and any part may have private ones.
        is_public = not name.startswith("_")
        if name in self._CHECKS or (is_public and is_built_in(type(self))):
            raise UnsupportedError(
                f"cannot assign {name!r}: a {type(self).__name__} allows only {[*self.ADJUSTABLE]}"
            )

    def _tell_watchers(self, name: str, skipped: object = None) -> None:
        for watcher in list(setting_watchers):
            if watcher is not skipped:
                watcher.assigned(Setting(self, name))


def built_in(cls: _PartClass) -> _PartClass:
    """Registers a dataclass as one of alfbuf's own parts. Use it as a class decorator.

    A file stores such a part as its class's name and its fields, and `load` builds it again from
    those. So the name and the fields of a registered class belong to the stored formats.
    """
    _BUILT_IN_PARTS[cls.__name__] = cls
    return cls


def is_built_in(cls: type) -> bool:
    """Returns whether `cls` is a registered part, or the subclass that gin generates for one.

    A user's subclass is not built in, whatever its name or module, because it may hold code.
    """
    if _BUILT_IN_PARTS.get(cls.__name__) is cls:
        return True
    # gin copies the base's `__name__` into its subclass's namespace. A class statement does not.
    base = cls.__bases__[0]
    is_generated_by_gin = vars(cls).get("__name__") == base.__name__
    return is_generated_by_gin and is_built_in(base)


def describe(value: object) -> Json:
    """Returns the JSON form of a part, of a list of parts, or of one of their settings.

    A built-in part becomes ``{"part": class_name, "with": settings}``. Any other object may hold a
    user's code, which is never stored, so it becomes ``{"code": its_name}``.
    """
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, Part) and is_built_in(type(value)):
        assert dataclasses.is_dataclass(value)
        names = [field.name for field in dataclasses.fields(value)]
        settings = {name: describe(getattr(value, name)) for name in names}
        return {"part": type(value).__name__, "with": settings}
    return {"code": getattr(value, "__name__", type(value).__name__)}


def user_code_in(description: object) -> list[str]:
    """Returns the names of the user's functions and classes that `describe` could not store."""
    if isinstance(description, list):
        return [name for item in description for name in user_code_in(item)]
    if not isinstance(description, dict):
        return []
    if "code" in description:
        return [description["code"]]
    return user_code_in(list(description["with"].values()))


def rebuild(description: object) -> Any:
    """Builds the value that `describe` was given. The description must name no user's code.

    Raises:
        KeyError: if the description names a class that is not a built-in part.
    """
    if isinstance(description, list):
        return [rebuild(item) for item in description]
    if not isinstance(description, dict):
        return description
    settings = {name: rebuild(value) for name, value in description["with"].items()}
    part = _BUILT_IN_PARTS[description["part"]](**settings)
    vars(part)["is_rebuilt"] = True
    return part
