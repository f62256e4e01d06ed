"""The engines, which carry out a buffer's writes and samples.

Start with plan.py, which says how a kind of batch is described, and interface.py, which lists the
calls of an engine. Three packages implement those calls:

- device/ is in plain torch, for rows on a GPU. It states the rules most simply.
- cuda/ replaces the device engine's most frequent calls with CUDA kernels.
- native/ is in C, for rows on the host.

on_device.py chooses between the first two. It is imported only when a buffer needs it, which keeps
``import alfbuf`` quick.

The other modules here are the Python that the engines share. The main one is batch_maker.py, which
turns a plan into batches.
"""

from alfbuf.engine.batch_maker import BatchMaker
from alfbuf.engine.interface import Engine
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.native.read_only import ReadOnlyEngine
from alfbuf.engine.native.video import VideoEngine
from alfbuf.engine.plan import EngineOptions, Plan
from alfbuf.store.read_only import ReadOnlyStore
from alfbuf.store.store import Store
from alfbuf.system import choice

# The engine that serves private buffers on the host: the device engine ("plain"), or the C.
NAME = "plain" if choice.KERNELS == "plain" else "c"


def engine_for(store: Store, options: EngineOptions) -> Engine:
    """Returns the engine that suits the place and the kind of the store's rows."""
    if store.device_link:
        from alfbuf.engine import on_device

        return on_device.engine_for(store, options)
    if isinstance(store, ReadOnlyStore):
        return ReadOnlyEngine(store, options.weighting)
    if store.schema.longest_block:
        return VideoEngine(store, options.weighting, options.rate_limiter)
    return HostEngine(store, options.weighting, options.rate_limiter)


def batch_maker_for(
    engine: Engine, plan: Plan, *, is_grouped: bool, has_time_axis: bool, pinned: bool
) -> BatchMaker:
    """Returns the fastest `BatchMaker` that can run `plan`. That class describes the arguments."""
    if engine.store.device_link and not plan.needs_host:
        from alfbuf.engine import on_device

        return on_device.batch_maker_for(
            engine, plan, is_grouped=is_grouped, has_time_axis=has_time_axis
        )
    return BatchMaker(
        engine, plan, is_grouped=is_grouped, has_time_axis=has_time_axis, pinned=pinned
    )
