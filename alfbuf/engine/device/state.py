"""Everything that the engine keeps on the device, apart from the values of the rows."""

import torch

from alfbuf.engine.device.calls import Fault
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import Index
from alfbuf.engine.device.moments import Moments
from alfbuf.engine.device.priorities import Priorities
from alfbuf.engine.device.randomness import Generator
from alfbuf.engine.device.writing import Writer
from alfbuf.engine.plan import EngineOptions
from alfbuf.store.store import Store
from alfbuf.system.streams import Streams


class DeviceState:
    """Holds the engine's tensors. Each keeps its address until the buffer moves to another device.

    Attributes:
        is_fault_free: One bool for each `Fault`, which stays true until a deferred call has it.
        priorities: It is None if the buffer has no priorities.
        moments: It is None if the buffer keeps no running statistics.
    """

    def __init__(self, store: Store, streams: Streams, options: EngineOptions) -> None:
        self.constants = Constants(store.device, streams)
        self.index = Index(store, options.final_rows)
        self.generator = Generator(self.constants)
        self.is_fault_free = torch.ones(len(Fault), dtype=torch.bool, device=store.device)
        self.priorities = None
        if "priorities" in store.state:
            self.priorities = Priorities(self.index, self.constants, options.weighting)
        self.moments = None
        if options.statistics:
            self.moments = Moments(options.statistics, store.device, self.constants.real)
        self.writer = Writer(store, self.index, self.constants, self.priorities, self.moments)

    @property
    def nbytes(self) -> int:
        """The bytes of those tensors whose size depends on the number of rows."""
        tables = [self.index.row_table, self.index.episode_table, self.index.cut_stops]
        if self.priorities:
            tables += [self.priorities.table, self.priorities.last_writers]
        return sum(table.nbytes for table in tables)
