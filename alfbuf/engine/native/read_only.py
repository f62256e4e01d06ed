"""The host engine over rows that are read in place, which others may change at any time."""

from collections.abc import Callable
from typing import Any, TypeVar

from alfbuf.engine.interface import REFUSED
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.plan import Weighting
from alfbuf.store.read_only import ReadOnlyStore

T = TypeVar("T")


class ReadOnlyEngine(HostEngine):
    """Each call that touches rows raises if they have changed, whatever came of reading them."""

    def __init__(self, store: ReadOnlyStore, weighting: Weighting | None) -> None:
        super().__init__(store, weighting, None)
        self._require_unchanged = store.rows.require_unchanged

    def append(self, *arguments: Any) -> int:
        self.store.live.refuse_if_read_only()
        return REFUSED

    def sample(self, *arguments: Any) -> int:
        return self._checked(super().sample, arguments)

    def read(self, *arguments: Any) -> int:
        return self._checked(super().read, arguments)

    def copy_rows(self, *arguments: Any) -> int:
        return self._checked(super().copy_rows, arguments)

    def copy_values(self, *arguments: Any) -> int:
        return self._checked(super().copy_values, arguments)

    def find_statistics(self, *arguments: Any) -> int:
        return self._checked(super().find_statistics, arguments)

    def _checked(self, call: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._require_unchanged()
        try:
            return call(*arguments)
        finally:
            self._require_unchanged()
