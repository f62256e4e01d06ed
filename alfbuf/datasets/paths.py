"""Dicts whose keys are the dotted paths of fields, and dicts that are nested."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from alfbuf.errors import FieldError
from alfbuf.nest.structure import Nest
from alfbuf.store.record import is_within

Value = TypeVar("Value")


def nest_by_dots(by_path: Mapping[Any, Nest]) -> dict[Any, Nest]:
    """Turns dotted keys into dicts inside dicts: ``{"a.b": x}`` becomes ``{"a": {"b": x}}``.

    Beside a key "a", the key "a.b" stays as it is. So does a key that is no string.
    """
    result = {}
    groups: dict[str, dict[str, Nest]] = {}
    for key, value in by_path.items():
        if isinstance(key, str):
            head, _, rest = key.partition(".")
            if head and rest and head not in by_path:
                groups.setdefault(head, {})[rest] = value
                continue
        result[key] = value
    for head, group in groups.items():
        result[head] = nest_by_dots(group)
    return result


def lookup(value: object, *keys: str) -> Any:
    """Returns ``value[keys[0]][keys[1]]...`` of nested dicts, or None if there is no such item."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def as_path_list(exclude: Sequence[str]) -> list[str]:
    """Returns a caller's ``exclude=`` as a list. A single string is one path."""
    return [exclude] if isinstance(exclude, str) else list(exclude)


def drop_excluded(
    by_path: Mapping[str, Value], exclude: Sequence[str], left_out: dict[str, str] | None = None
) -> dict[str, Value]:
    """Returns the items of `by_path` that do not lie in an excluded field.

    To exclude a field of the observation also drops that field of the next observation.

    Args:
        by_path: any values, by the paths of their leaves.
        exclude: the paths of the fields to drop.
        left_out: gets a note of each of those fields, for the report of an import.

    Raises:
        FieldError: if a path in `exclude` names no field.
    """
    dropped = set()
    for field in as_path_list(exclude):
        if not field or not any(is_within(path, field) for path in by_path):
            raise FieldError(f"exclude: there is no field {field!r}; there are {sorted(by_path)}")
        dropped |= _leaves_in(field, by_path)
        if is_within(field, "observation"):
            dropped |= _leaves_in(f"next_{field}", by_path)
        if left_out is not None:
            left_out[field] = "excluded"
    return {path: value for path, value in by_path.items() if path not in dropped}


def _leaves_in(field: str, by_path: Mapping[str, object]) -> set[str]:
    """Returns the paths of a field's leaves. The leaf "a" does not include a leaf "a.b"."""
    if field in by_path:
        return {field}
    return {path for path in by_path if is_within(path, field)}
