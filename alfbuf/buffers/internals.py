"""The interface between a buffer and alfbuf's other packages."""

import dataclasses

from alfbuf.engine.interface import Engine
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


@dataclasses.dataclass(frozen=True, slots=True)
class Internals:
    """All that alfbuf's other packages may use of a buffer, besides its public methods.

    It is `buffer.internals`, and is no part of the public API. A buffer gets a new one whenever it
    moves to another device, is shared, or gets other fields, so look it up for each call.

    Attributes:
        store: the buffer's arrays and their lock. Hold the lock while you use the arrays.
        engine: what writes rows to that store, and draws and reads them. It locks by itself.
    """

    store: Store
    engine: Engine

    def check_state(self, state: dict[str, Array]) -> None:
        """Raises a `FormatError` if saved state, which is about to be loaded, makes no sense.

        The state that every buffer has is checked by its format, so this is only for the parts'.
        """
