"""All that the engine keeps on the device, beside the rows."""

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
    """These are ordinary tensors. Each keeps its address for as long as the buffer does not move.

    Attributes:
        all_clear: for each `Fault`, whether no deferred call has had it.
    """

    def __init__(self, store: Store, streams: Streams, needs: EngineOptions) -> None:
        self.constants = Constants(store.device, streams)
        self.index = Index(store, needs.final_rows)
        self.generator = Generator(self.constants)
        self.all_clear = torch.ones(len(Fault), dtype=torch.bool, device=store.device)
        self.priorities = None
        if "priorities" in store.state:
            self.priorities = Priorities(self.index, self.constants, needs.weighting)
        self.moments = None
        if needs.statistics:
            self.moments = Moments(needs.statistics, store.device, self.constants.real)
        self.writer = Writer(store, self.index, self.constants, self.priorities, self.moments)

    @property
    def nbytes(self) -> int:
        """Of the tensors that grow with the buffer."""
        tables = [self.index.row_table, self.index.episode_table, self.index.cut_stops]
        if self.priorities:
            tables += [self.priorities.table, self.priorities.last_writers]
        return sum(table.nbytes for table in tables)
