"""Every use that alfbuf makes of gin's private names.

gin has no public way to list its bindings or its configurables, or to put its state back. setup.py
pins gin-config to the release that has these names, so check each of them before moving that pin.
"""

# ruff: noqa: SLF001

import contextlib
import copy
import traceback
from collections.abc import Callable, Iterator
from typing import TypeAlias

import gin

# For each ``(scope, selector)``, the values by parameter. A selector is a configurable's gin name.
BindingTable: TypeAlias = dict[tuple[str, str], dict[str, object]]

# gin stores ``NAME = 3`` as the parameter "value" of this selector, in the scope "NAME".
MACRO_SELECTOR = "gin.macro"


def bound_values() -> BindingTable:
    """Returns gin's own table of bindings. Changing it changes what is bound."""
    table: BindingTable = gin.config._CONFIG
    return table


def operative_values() -> BindingTable:
    """Returns the values, defaults included, of the configurables that have been called."""
    table: BindingTable = gin.config._OPERATIVE_CONFIG
    return table


def format_config(table: BindingTable) -> str:
    """Returns the text of a config file with gin's imports and the bindings in `table`."""
    text: str = gin.config._config_str(table)
    return text


def can_be_written(value: object) -> bool:
    """Returns whether gin would read ``repr(value)`` back as an equal value."""
    return bool(gin.config._is_literally_representable(value))


def full_names_matching(selector: str) -> list[str]:
    """Returns the full names of the configurables that `selector`, such as "DQN", could mean."""
    return list(gin.config._REGISTRY.matching_selectors(selector))


def short_names() -> list[str]:
    """Returns the shortest unambiguous name of each configurable."""
    registry = gin.config._REGISTRY
    return [registry.minimal_selector(name) for name, _ in registry.items()]


def registered_as(full_name: str) -> Callable[..., object]:
    """Returns the class or function that was registered under `full_name`, as it was given."""
    target: Callable[..., object] = gin.config._REGISTRY[full_name].wrapped
    return target


def was_raised_by_gin(error: BaseException) -> bool:
    """Returns whether `error` came from gin's call of a configurable, and not from inside one."""
    innermost_frame = traceback.extract_tb(error.__traceback__)[-1]
    return bool(innermost_frame.filename == gin.config.__file__)


@contextlib.contextmanager
def temporary_config() -> Iterator[None]:
    """Clears gin's config for the block, and afterwards restores what gin held before."""
    config = gin.config
    tables = [config._CONFIG, config._OPERATIVE_CONFIG, config._SINGLETONS, config._IMPORTS]
    copies = [copy.copy(table) for table in tables]
    with gin.unlock_config():
        try:
            gin.clear_config()
            yield
        finally:
            for table, original in zip(tables, copies, strict=True):
                table.clear()
                table.update(original)
