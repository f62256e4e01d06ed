"""The host engine for rows that are read in place, and that others may change at any time."""

from collections.abc import Callable

from alfbuf.engine.interface import REFUSED
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.plan import Weighting
from alfbuf.store.read_only import ReadOnlyStore


def _guarded(call: Callable[..., int]) -> Callable[..., int]:
    """Wraps a method of the C, so that it raises if the rows have changed before it or during it.

    That error replaces any other, since a change can make the call fail in any way.
    """

    def guarded_call(engine: "ReadOnlyEngine", *arguments: object) -> int:
        engine.require_unchanged()
        try:
            return call(engine, *arguments)
        finally:
            engine.require_unchanged()

    return guarded_call


class ReadOnlyEngine(HostEngine):
    """Refuses writes, and checks around each read that the stored rows have not changed."""

    sample = _guarded(HostEngine.sample)
    read = _guarded(HostEngine.read)
    copy_rows = _guarded(HostEngine.copy_rows)
    copy_values = _guarded(HostEngine.copy_values)
    find_statistics = _guarded(HostEngine.find_statistics)

    def __init__(self, store: ReadOnlyStore, weighting: Weighting | None) -> None:
        super().__init__(store, weighting, None)
        self.require_unchanged = store.rows.require_unchanged

    def append(self, *arguments: object) -> int:
        self.store.runtime.refuse_if_read_only()
        return REFUSED
