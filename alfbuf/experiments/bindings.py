"""Gin's bindings as text, for a run folder and for processes that were not forked."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import gin
import numpy as np

from alfbuf.experiments.config import binding_name, configurable

# Values by parameter, for each scope and selector. gin has no public view of these.
_Table = dict[tuple[str, str], dict[str, Any]]


def config_text() -> str:
    """As ``gin.config_str()``, which leaves out a value that holds infinity or a NumPy number."""
    return _text(gin.config._CONFIG)


def operative_config_text() -> str:
    return _text(gin.config._OPERATIVE_CONFIG)


def unwritable() -> list[str]:
    """The bindings that `config_text` lacks."""
    return _names_without(_is_writable)


def unwritable_by_gin() -> list[str]:
    """The bindings that ``gin.config_str()`` lacks, and so a run folder of release 0.1."""
    return _names_without(gin.config._is_literally_representable)


def was_called(binding: str) -> bool:
    """Whether the owner of a binding, named as in `unwritable`, has been called."""
    owner = binding.rpartition("/")[2].partition(".")[0]
    return any(name.rpartition(".")[2] == owner for _, name in gin.config._OPERATIVE_CONFIG)


@contextlib.contextmanager
def keeping_bindings() -> Iterator[None]:
    """The block may load another config. Afterwards, gin holds what it held before."""
    config = gin.config
    tables = (config._CONFIG, config._OPERATIVE_CONFIG, config._SINGLETONS, config._IMPORTS)  # noqa: SLF001
    copies = [copy.copy(table) for table in tables]
    with gin.unlock_config():
        try:
            gin.clear_config()
            yield
        finally:
            for table, kept in zip(tables, copies, strict=True):
                table.clear()
                table.update(kept)


def _text(table: _Table) -> str:
    spelled = {
        key: {name: _spelled(value) for name, value in values.items() if _is_writable(value)}
        for key, values in table.items()
    }
    # gin cannot write a macro that has no value.
    kept = {key: values for key, values in spelled.items() if values or key[1] != "gin.macro"}
    text: str = gin.config._config_str(kept)
    return text


def _names_without(is_kept: Callable[[Any], bool]) -> list[str]:
    return sorted(
        scope if selector == "gin.macro" else binding_name(scope, selector, parameter)
        for (scope, selector), values in gin.config._CONFIG.items()
        for parameter, value in values.items()
        if not is_kept(value)
    )


def _is_writable(value: Any) -> bool:
    return bool(gin.config._is_literally_representable(_spelled(value)))


class _Infinity(float):
    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


def _spelled(value: Any) -> Any:
    """An equal value, whose ``repr`` gin can read back if there is such a one."""
    if type(value) is dict:
        return {_spelled(key): _spelled(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_spelled, value))
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    return _Infinity(value) if isinstance(value, float) and math.isinf(value) else value


class _ReferenceText(str):
    """A ``@reference`` or ``%macro`` on its way to another process, whose gin looks it up."""


def _unlinked(leaf: object) -> object:
    return (
        _ReferenceText(repr(leaf)) if isinstance(leaf, gin.config.ConfigurableReference) else leaf
    )


def _linked(leaf: object) -> object:
    return gin.config.parse_value(leaf) if isinstance(leaf, _ReferenceText) else leaf


def _map_leaves(function: Callable[[object], object], value: Any) -> Any:
    if type(value) is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(function, item) for item in value)
    return function(value)


@configurable
class WithBindings:
    """A factory for workers. A process that unpickles it gets the gin bindings of its maker.

    A value that a gin file could not hold, such as a lambda, is pickled beside the others.

    Args:
        name: the gin name of what to call, such as ``"make_env"`` or ``"scope/MyEnv"``.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._config = config_text()
        self._from_python = {
            (scope, selector, parameter): value
            for (scope, selector), values in gin.config._CONFIG.items()
            for parameter, value in values.items()
            if not _is_writable(value)
        }

    def __call__(self) -> Any:
        return gin.get_configurable(self._name)()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_from_python": _map_leaves(_unlinked, self._from_python)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if config_text() != self._config:
            gin.parse_config(self._config)
        self._from_python = _map_leaves(_linked, self._from_python)
        for (scope, selector, parameter), value in self._from_python.items():
            # Not `bind_parameter`, which refuses an owner that this process has not imported.
            gin.config._CONFIG.setdefault((scope, selector), {})[parameter] = value

    def __deepcopy__(self, memo: Any) -> "WithBindings":
        return self  # gin copies bound values, which must not bind anything again


def unbind(configurable: str, needed: str, *others: str) -> bool:
    """Removes some bindings of a configurable, if the first is there. Returns whether it was."""
    for (_, selector), bound in gin.config._CONFIG.items():
        if selector.rpartition(".")[2] == configurable and needed in bound:
            for name in (needed, *others):
                bound.pop(name, None)
            return True
    return False
