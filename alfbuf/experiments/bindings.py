"""Writing gin's current bindings as text, for a run folder and for workers that are not forked."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import gin
import numpy as np

from alfbuf.experiments import gin_internals
from alfbuf.experiments.config import binding_name, without_scope
from alfbuf.experiments.configurables import configurable
from alfbuf.experiments.gin_internals import MACRO_SELECTOR, BindingTable


def config_text() -> str:
    """Returns the current bindings as the text of a config.

    Unlike ``gin.config_str()``, it keeps a value that holds infinity or a NumPy number.
    """
    return _as_text(gin_internals.bound_values())


def operative_config_text() -> str:
    """Returns the values that calls have used so far, defaults included, as `config_text` does."""
    return _as_text(gin_internals.operative_values())


def unwritable_bindings() -> list[str]:
    """Returns the names of the bindings that `config_text` must leave out, such as a lambda."""
    return sorted(each.name for each in _current_bindings() if not _is_writable(each.value))


def bindings_that_gin_omits() -> list[str]:
    """Returns the names of the bindings that ``gin.config_str()`` leaves out.

    Release 0.1 wrote config.gin with that function, so its run folders lack these bindings.
    """
    return sorted(
        each.name for each in _current_bindings() if not gin_internals.can_be_written(each.value)
    )


def owner_was_called(name: str) -> bool:
    """Returns whether the configurable of the binding `name`, such as "MLP.hidden", was called."""
    owner = without_scope(name).partition(".")[0]
    return any(
        selector.rpartition(".")[2] == owner for _, selector in gin_internals.operative_values()
    )


def unbind_codec() -> bool:
    """Unbinds ``OffPolicy.codec`` and its ``max_bytes``. Returns False if no codec was bound."""
    for (_, selector), values in gin_internals.bound_values().items():
        if selector.rpartition(".")[2] == "OffPolicy" and "codec" in values:
            del values["codec"]
            values.pop("max_bytes", None)
            return True
    return False


@configurable
class WithBindings:
    """A factory for workers, which brings gin's bindings to the process that unpickles it.

    It records the bindings when it is made. A value that a gin file could not hold, such as a
    lambda, is pickled beside the text of the others.

    Args:
        name: the gin name of what to call, such as ``"make_env"`` or ``"scope/MyEnv"``.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._config = config_text()
        self._from_python = {
            (each.scope, each.selector, each.parameter): each.value
            for each in _current_bindings()
            if not _is_writable(each.value)
        }

    def __call__(self) -> Any:
        """Calls the configurable with its bound arguments, and returns the result."""
        return gin.get_configurable(self._name)()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_from_python": _map_leaves(_reference_to_text, self._from_python)}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        if config_text() != self._config:
            gin.parse_config(self._config)
        table = gin_internals.bound_values()
        for key, sent_value in self._from_python.items():
            scope, selector, parameter = key
            value = _map_leaves(_text_to_reference, sent_value)
            self._from_python[key] = value
            # `gin.bind_parameter` would refuse a configurable that this process has not imported.
            table.setdefault((scope, selector), {})[parameter] = value

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # gin copies the values that it binds, and a real copy would bind everything again.
        return self


class _Binding(NamedTuple):
    scope: str
    selector: str
    parameter: str
    value: object

    @property
    def name(self) -> str:
        if self.selector == MACRO_SELECTOR:
            return self.scope
        return binding_name(self.scope, self.selector, self.parameter)


def _current_bindings() -> Iterator[_Binding]:
    for (scope, selector), values in gin_internals.bound_values().items():
        for parameter, value in values.items():
            yield _Binding(scope, selector, parameter, value)


def _as_text(table: BindingTable) -> str:
    writable: BindingTable = {}
    for (scope, selector), values in table.items():
        literals = {
            parameter: _as_literal(value)
            for parameter, value in values.items()
            if _is_writable(value)
        }
        if literals or selector != MACRO_SELECTOR:  # gin cannot write a macro that has no value.
            writable[scope, selector] = literals
    return gin_internals.format_config(writable)


def _is_writable(value: object) -> bool:
    return gin_internals.can_be_written(_as_literal(value))


class _Infinity(float):
    """Infinity with a ``repr`` that gin can read back. The usual "inf" is no Python literal."""

    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


def _as_literal(value: object) -> object:
    """Returns an equal value in which infinities and NumPy's scalars are written as literals."""
    if type(value) is dict:
        return {_as_literal(key): _as_literal(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(_as_literal(item) for item in value)
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if isinstance(value, float) and math.isinf(value):
        return _Infinity(value)
    return value


class _ReferenceText(str):
    """A ``@reference`` or ``%macro`` on its way to another process, whose gin looks it up."""


def _reference_to_text(leaf: object) -> object:
    if isinstance(leaf, gin.config.ConfigurableReference):
        return _ReferenceText(repr(leaf))
    return leaf


def _text_to_reference(leaf: object) -> object:
    if isinstance(leaf, _ReferenceText):
        return gin.config.parse_value(leaf)
    return leaf


def _map_leaves(function: Callable[[object], object], value: object) -> object:
    """Applies `function` to each item inside plain dicts, lists and tuples, at any depth."""
    if type(value) is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(_map_leaves(function, item) for item in value)
    return function(value)
