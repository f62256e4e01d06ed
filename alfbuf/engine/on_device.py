"""Chooses between the plain device engine and the one with CUDA kernels."""

from alfbuf.engine.batch_maker import BatchMaker
from alfbuf.engine.cuda.batch_maker import CudaBatchMaker
from alfbuf.engine.cuda.engine import CudaEngine
from alfbuf.engine.cuda.structs import SOURCE
from alfbuf.engine.device.batch_maker import DeviceBatchMaker
from alfbuf.engine.device.engine import DeviceEngine
from alfbuf.engine.interface import Engine
from alfbuf.engine.plan import EngineOptions, Plan
from alfbuf.store.store import Store
from alfbuf.system import choice, gpu


def engine_for(store: Store, options: EngineOptions) -> Engine:
    """Returns the engine for a store whose index is on a device."""
    assert store.device_link
    existing = store.device_link.engine
    if isinstance(existing, DeviceEngine):  # A shallow copy of a buffer shares its engine.
        return existing
    kernels = gpu.load(store.device, SOURCE) if choice.KERNELS == "cuda" else None
    if kernels:
        return CudaEngine(store, options, kernels)
    return DeviceEngine(store, options)


def batch_maker_for(
    engine: Engine, plan: Plan, *, is_grouped: bool, has_time_axis: bool
) -> BatchMaker:
    """Returns a batch maker that works on the device alone, for a plan that needs no host."""
    maker_class = CudaBatchMaker if isinstance(engine, CudaEngine) else DeviceBatchMaker
    return maker_class(
        engine, plan, is_grouped=is_grouped, has_time_axis=has_time_axis, pinned=False
    )
