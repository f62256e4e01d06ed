"""Drawing batches with the CUDA driver, and which buffers it can serve."""

import torch

from alfbuf.engine.batches import Batches
from alfbuf.engine.native.cuda.batches import GpuBatches
from alfbuf.engine.native.cuda.driver import MOST_POINTERS, CudaEngine
from alfbuf.engine.plan import Plan
from alfbuf.errors import NotEnoughDataError
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.sampler import Sampler
from alfbuf.replay.selectors.online import Online
from alfbuf.replay.selectors.selector import Selector
from alfbuf.store.tensors import move_all


class GpuSampler(Sampler):
    _engine: CudaEngine

    def batches(self, plan: Plan, is_grouped: bool, is_timed: bool) -> Batches:
        needs_host = self._pipeline.needs_host is not None
        return GpuBatches(self._engine, plan, needs_host, is_grouped=is_grouped, is_timed=is_timed)

    def sample(
        self, kind: Batches, size: int, timeout: float | None
    ) -> tuple[list[torch.Tensor], BatchInfo]:
        assert isinstance(kind, GpuBatches)
        fault, leaves, info = kind.draw(size)
        if fault:
            raise self._shortage(kind) if isinstance(fault, NotEnoughDataError) else fault
        if self._output != self._engine.store.device:
            info = move_all(info, self._output)
        return leaves, BatchInfo(*info)


def why_not_driven(pipeline: Pipeline, selector: Selector, is_limited: bool) -> str | None:
    """Why the CUDA driver cannot serve a buffer with these parts, if it cannot."""
    if is_limited:
        return "a limiter has to know on the host how many rows were added"
    if isinstance(selector, Online) or not selector.choice():
        return f"{type(selector).__name__} draws on the host"
    if 2 * len(pipeline.output.specs) > MOST_POINTERS:
        return f"a launch has room for {MOST_POINTERS // 2} fields"
    return None
