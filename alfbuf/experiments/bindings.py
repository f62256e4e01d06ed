"""Gin's bindings as text, for a run folder and for processes that were not forked."""

import logging
import math
from typing import Any

import gin
import numpy as np

from alfbuf.errors import ConfigError
from alfbuf.experiments.config import configurable

_logger = logging.getLogger("alfbuf")

# Values by parameter, for each scope and selector. gin has no public view of these.
_Table = dict[tuple[str, str], dict[str, Any]]


def config_text() -> str:
    """As ``gin.config_str()``, which leaves out a value that holds infinity or a NumPy number."""
    return _text(gin.config._CONFIG)


def operative_config_text() -> str:
    return _text(gin.config._OPERATIVE_CONFIG)


def require_writable() -> None:
    """Raises `ConfigError` if `config_text` lacks a binding."""
    if names := _unwritable():
        raise ConfigError(
            f"config.gin cannot hold the value of {', '.join(names)}: "
            "bind a literal, a @reference or a gin.constant"
        )


def _text(table: _Table) -> str:
    spelled = {
        key: {name: _spelled(value) for name, value in values.items() if _is_writable(value)}
        for key, values in table.items()
    }
    # gin cannot write a macro that has no value.
    kept = {key: values for key, values in spelled.items() if values or key[1] != "gin.macro"}
    text: str = gin.config._config_str(kept)
    return text


def _unwritable() -> list[str]:
    return sorted(
        f"%{scope}" if selector == "gin.macro" else f"{selector.rpartition('.')[2]}.{name}"
        for (scope, selector), values in gin.config._CONFIG.items()
        for name, value in values.items()
        if not _is_writable(value)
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


@configurable
class WithBindings:
    """A factory for workers. A process that unpickles it gets the gin bindings of its maker.

    A value that a gin file could not hold, such as a lambda, is left behind with a warning.

    Args:
        name: the gin name of what to call, such as ``"make_env"`` or ``"scope/MyEnv"``.
    """

    def __init__(self, name: str) -> None:
        self._name, self._config, self._left_out = name, config_text(), _unwritable()

    def __call__(self) -> Any:
        return gin.get_configurable(self._name)()

    def __getstate__(self) -> dict[str, Any]:
        if self._left_out:
            _logger.warning("other processes do not get the value of %s", ", ".join(self._left_out))
        return {"_name": self._name, "_config": self._config}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _left_out=[])
        if config_text() != self._config:
            gin.parse_config(self._config)

    def __deepcopy__(self, memo: Any) -> "WithBindings":
        return self  # gin copies bound values, which must not bind anything again
