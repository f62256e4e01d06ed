"""The host engine over rows that are read in place, which others may change at any time."""

from collections.abc import Callable
from typing import Any

from alfbuf.engine.interface import REFUSED
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.plan import Weighting
from alfbuf.store.read_only import ReadOnlyStore


def _checked(call: Callable[..., int]) -> Callable[..., int]:
    """A call of the C that raises if the rows have changed, whatever came of reading them."""

    def checked(engine: "ReadOnlyEngine", *arguments: Any) -> int:
        engine.require_unchanged()
        try:
            return call(engine, *arguments)
        finally:
            engine.require_unchanged()

    return checked


class ReadOnlyEngine(HostEngine):
    sample = _checked(HostEngine.sample)
    read = _checked(HostEngine.read)
    copy_rows = _checked(HostEngine.copy_rows)
    copy_values = _checked(HostEngine.copy_values)
    find_statistics = _checked(HostEngine.find_statistics)

    def __init__(self, store: ReadOnlyStore, weighting: Weighting | None) -> None:
        super().__init__(store, weighting, None)
        self.require_unchanged = store.rows.require_unchanged

    def append(self, *arguments: Any) -> int:
        self.store.runtime.refuse_if_read_only()
        return REFUSED
