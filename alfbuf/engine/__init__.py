"""Plans, and what runs them: C on the host, torch on a device, and NumPy without a compiler."""

import importlib.util

from alfbuf.engine.array import ArrayEngine
from alfbuf.engine.batches import Batches
from alfbuf.engine.byte_engine import ByteEngine
from alfbuf.engine.cuda.batches import CudaBatches
from alfbuf.engine.cuda.engine import CudaEngine
from alfbuf.engine.cuda.structs import SOURCE
from alfbuf.engine.device.batches import DeviceBatches
from alfbuf.engine.device.engine import DeviceEngine
from alfbuf.engine.interface import Engine
from alfbuf.engine.plan import Needs, Plan
from alfbuf.errors import UnsupportedError
from alfbuf.store.store import Store
from alfbuf.system import choice, gpu


def _choose() -> str:
    """The engine for buffers whose rows are arrays on the host."""
    is_built = importlib.util.find_spec("alfbuf.engine.native._host") is not None
    if choice.KERNELS == "c" and not is_built:
        raise UnsupportedError("ALFBUF_KERNELS is 'c', but the C core was not built at install")
    return "c" if is_built and choice.KERNELS != "plain" else "plain"


NAME = _choose()


def engine_for(store: Store, needs: Needs) -> Engine:
    if store.link:
        if isinstance(running := store.link.engine, DeviceEngine):  # as for a shallow copy
            return running
        if choice.KERNELS == "cuda" and (kernels := gpu.load(store.device, SOURCE)):
            return CudaEngine(store, needs, kernels)
        return DeviceEngine(store, needs)
    if NAME == "plain":
        engine: Engine = ArrayEngine(store, needs.weighting, needs.pace)
    else:
        from alfbuf.engine.native.host import HostEngine  # which needs the compiled module

        engine = HostEngine(store, needs.weighting, needs.pace)
    return ByteEngine(engine) if store.schema.byte_leaves else engine


def batches_for(
    engine: Engine, plan: Plan, *, is_grouped: bool, is_timed: bool, pinned: bool
) -> Batches:
    if isinstance(engine, DeviceEngine) and not plan.needs_host:
        kind = CudaBatches if isinstance(engine, CudaEngine) else DeviceBatches
        return kind(engine, plan, is_grouped=is_grouped, is_timed=is_timed)
    return Batches(engine, plan, is_grouped=is_grouped, is_timed=is_timed, pinned=pinned)
