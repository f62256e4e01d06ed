"""Carrying gin's bindings into processes that were not forked."""

from typing import Any

import gin

from alfbuf.experiments.config import configurable


@configurable
class WithBindings:
    """A factory for workers. A process that unpickles it gets the gin bindings of its maker.

    Args:
        name: the gin name of what to call, such as ``"make_env"`` or ``"scope/MyEnv"``.
    """

    def __init__(self, name: str) -> None:
        self._name, self._config = name, gin.config_str()

    def __call__(self) -> Any:
        return gin.get_configurable(self._name)()

    def __setstate__(self, state: dict[str, str]) -> None:
        self.__dict__.update(state)
        if gin.config_str() != self._config:
            gin.parse_config(self._config)

    def __deepcopy__(self, memo: Any) -> "WithBindings":
        return self  # gin copies bound values, which must not bind anything again
