"""Making a class or function configurable, and checking the values that are bound to one."""

import inspect
import typing
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import TypeVar

import gin
from torch import nn

from alfbuf.errors import ConfigError
from alfbuf.experiments import gin_internals
from alfbuf.experiments.messages import suggest
from alfbuf.replay import Episodes, Hindsight, Map, SamplesPerInsert, Selector, Transform

T = TypeVar("T")

# The annotations that a bound value is checked against, each with its words for a message.
_CHECKED_TYPES: dict[object, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    NoneType: "None",
    Sequence: "a list",
    Callable: "a @reference",
}

# These call what they are given on data, so they need an instance of a class, and not the class.
_TAKE_FUNCTIONS = (Hindsight, Map)

# A parameter that is annotated with one of these takes an instance, and never the class.
_PART_CLASSES = (Episodes, SamplesPerInsert, Selector, Transform)

# All that `configurable` has decorated. These build their modules themselves, so they need a
# module's class, and not an instance of it.
_TAKE_FACTORIES: list[object] = []


def configurable(target: T) -> T:
    """Applies ``gin.configurable`` under the name ``alfbuf.<name>``, and keeps the static type."""
    _TAKE_FACTORIES.append(target)
    wrapped: T = gin.configurable(module="alfbuf")(target)
    return wrapped


def require_positive(owner: str, **values: int) -> None:
    """Raises `ConfigError` for a value below 1, which it names as ``<owner>.<keyword>``."""
    for name, value in values.items():
        if value < 1:
            raise ConfigError(f"{owner}.{name} must be at least 1, got {value}")


def find_configurable(selector: str) -> Callable[..., object]:
    """Returns the class or function with that gin name.

    Raises:
        ConfigError: if no configurable has the name, or several have.
    """
    matches = gin_internals.full_names_matching(selector)
    if len(matches) > 1:
        raise ConfigError(f"{selector!r} could be any of {sorted(matches)}")
    if not matches:
        hint = suggest(selector, gin_internals.short_names())
        raise ConfigError(f"nothing named {selector!r} is configurable{hint}")
    return gin_internals.registered_as(matches[0])


def checked_value(selector: str, parameter: str, value: object) -> object:
    """Returns the value to bind to ``selector.parameter``, after checking it by the annotation.

    A whole float, such as 1e6, becomes an int where the parameter takes one. A value is refused
    only if every type in the annotation is one of `_CHECKED_TYPES`.

    Raises:
        ConfigError: if there is no such parameter, or it cannot take the value.
    """
    parameters = inspect.signature(find_configurable(selector)).parameters
    if parameter not in parameters:
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return value
        hint = suggest(parameter, parameters)
        raise ConfigError(f"{selector} has no parameter {parameter!r}{hint}")

    types = _members_of_union(parameters[parameter].annotation)
    origins = [typing.get_origin(each) or each for each in types]  # Sequence for Sequence[int]
    _require_parts_have_brackets(f"{selector}.{parameter}", types, value)
    if isinstance(value, gin.config.ConfigurableReference):
        takes_only_callables = set(origins) - {NoneType, typing.Literal} == {Callable}
        if takes_only_callables:
            _check_brackets(selector, parameter, value)
        return value
    if type(value) in types:
        return value
    if type(value) is int and float in types:
        return value
    if isinstance(value, list | tuple) and Sequence in origins:
        return value
    if type(value) is float and int in types and value.is_integer():
        return int(value)
    if all(origin in _CHECKED_TYPES for origin in origins):
        wanted = " or ".join(_CHECKED_TYPES[origin] for origin in origins)
        raise ConfigError(f"{selector}.{parameter} takes {wanted}, got {value!r}")
    return value


def _members_of_union(annotation: object) -> tuple[object, ...]:
    """Returns the types that a union allows. Any other annotation is its own only member."""
    if typing.get_origin(annotation) in (UnionType, typing.Union):
        return typing.get_args(annotation)
    return (annotation,)


def _require_parts_have_brackets(binding: str, types: tuple[object, ...], value: object) -> None:
    """Refuses ``@Prioritized`` for ``@Prioritized()``, and so for any part, also inside a list.

    `types` are the types that the annotation of the parameter `binding` allows.
    """
    if isinstance(value, list | tuple):
        for each in types:
            if typing.get_origin(each) is Sequence:
                for item in value:
                    _require_parts_have_brackets(binding, typing.get_args(each), item)
        return
    if not isinstance(value, gin.config.ConfigurableReference) or value.evaluate:
        return
    takes_part = any(each in _PART_CLASSES for each in types)
    takes_factory = any((typing.get_origin(each) or each) in (Callable, type) for each in types)
    if takes_part and not takes_factory:
        raise ConfigError(f"{binding} takes @{value.scoped_selector}(), with the brackets")


def _check_brackets(
    selector: str, parameter: str, reference: gin.config.ConfigurableReference
) -> None:
    """Refuses ``@Class()`` where a parameter needs ``@Class``, and the other way round.

    The parameter takes a callable. That may be a class, which its owner will instantiate, or an
    instance that has a ``__call__``.
    """
    referenced = reference.configurable.wrapped
    if not inspect.isclass(referenced):
        return
    owner = find_configurable(selector)
    has_brackets = reference.evaluate
    instance_is_callable = any("__call__" in vars(base) for base in referenced.__mro__)
    owner_builds_it = issubclass(referenced, nn.Module) and owner in _TAKE_FACTORIES

    takes = f"{selector}.{parameter} takes @{reference.scoped_selector}"
    if has_brackets and (owner_builds_it or not instance_is_callable):
        raise ConfigError(f"{takes} without ()")
    if not has_brackets and instance_is_callable and owner in _TAKE_FUNCTIONS:
        raise ConfigError(f"{takes}(), with the brackets")
