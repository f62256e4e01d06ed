"""Plans, and what runs them: C on the host, and plain torch on a device."""

from alfbuf.engine.batch_maker import BatchMaker
from alfbuf.engine.cuda.batch_maker import CudaBatchMaker
from alfbuf.engine.cuda.engine import CudaEngine
from alfbuf.engine.cuda.structs import SOURCE
from alfbuf.engine.device.batch_maker import DeviceBatchMaker
from alfbuf.engine.device.engine import DeviceEngine
from alfbuf.engine.interface import Engine
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.native.read_only import ReadOnlyEngine
from alfbuf.engine.native.video import VideoEngine
from alfbuf.engine.plan import EngineOptions, Plan
from alfbuf.store.read_only import ReadOnlyStore
from alfbuf.store.store import Store
from alfbuf.system import choice, gpu

# Which engine serves private buffers on the host.
NAME = "plain" if choice.KERNELS == "plain" else "c"


def engine_for(store: Store, needs: EngineOptions) -> Engine:
    if store.link:
        if isinstance(running := store.link.engine, DeviceEngine):  # as for a shallow copy
            return running
        if choice.KERNELS == "cuda" and (kernels := gpu.load(store.device, SOURCE)):
            return CudaEngine(store, needs, kernels)
        return DeviceEngine(store, needs)
    if isinstance(store, ReadOnlyStore):
        return ReadOnlyEngine(store, needs.weighting)
    kind = VideoEngine if store.schema.longest_block else HostEngine
    return kind(store, needs.weighting, needs.rate_limiter)


def batch_maker_for(
    engine: Engine, plan: Plan, *, is_grouped: bool, is_timed: bool, pinned: bool
) -> BatchMaker:
    if isinstance(engine, DeviceEngine) and not plan.needs_host:
        kind = CudaBatchMaker if isinstance(engine, CudaEngine) else DeviceBatchMaker
        return kind(engine, plan, is_grouped=is_grouped, is_timed=is_timed, pinned=False)
    return BatchMaker(engine, plan, is_grouped=is_grouped, is_timed=is_timed, pinned=pinned)
