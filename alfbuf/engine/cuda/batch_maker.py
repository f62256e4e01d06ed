"""Making batches with the kernels. A plan that they cannot run goes to the device engine."""

import math

import torch

from alfbuf.caching import cached_property
from alfbuf.engine.cuda import structs
from alfbuf.engine.cuda.engine import CudaEngine
from alfbuf.engine.cuda.instructions import instructions_of
from alfbuf.engine.cuda.structs import CHUNK_ROWS, LANES, MOST_BYTES_FOR_A_WARP, MOST_TENSORS, WARPS
from alfbuf.engine.device.anchors import has_holes
from alfbuf.engine.device.batch_maker import DeviceBatch, DeviceBatchMaker
from alfbuf.engine.device.calls import Call
from alfbuf.engine.device.windows import INFO_FIELDS, DeviceBatchInfo
from alfbuf.specs import bytes_of
from alfbuf.system.gpu import THREADS

# Each block sums its group's masses, so there are only about as many as a large GPU runs at once.
_MOST_BLOCKS = 512

# The dtypes of INFO_FIELDS. The first four have a value for each anchor, and the rest for each row.
_ANCHOR_FIELD_DTYPES = (torch.int64, torch.int64, torch.float32, torch.float32)
_ROW_FIELD_DTYPES = (torch.bool, torch.bool, torch.bool)
_DOUBLE_BYTES = torch.float64.itemsize


class _FilledInfo(DeviceBatchInfo):
    """An info whose fields the kernels have written, so that it has nothing left to compute."""

    def __init__(self, fields: list[torch.Tensor]) -> None:
        self.device = fields[0].device
        vars(self).update(zip(INFO_FIELDS, fields, strict=True))


class CudaBatchMaker(DeviceBatchMaker):
    """Makes a batch in one to three launches.

    1. `sum_chunks` sums the weights of the valid anchors, if they differ or intervals have holes.
    2. `make_sample` draws the anchors, and reads their rows.
    3. `weigh_sample` computes the importance weights, if there are priorities.
    """

    engine: CudaEngine

    def warm_up(self) -> None:
        super().warm_up()
        self.engine.run(lambda _: self._sample_plan)

    def _draw(self, call: Call, size: int) -> DeviceBatch | None:
        engine = self.engine
        # The first use of `_sample_plan` uploads tables, which a call in a graph cannot do.
        has_tables = "_sample_plan" in vars(self) or engine.state.constants.may_cache()
        sample_plan = self._sample_plan if has_tables else None
        if sample_plan is None:
            return super()._draw(call, size)
        plan = self.plan
        info_fields, leaves = self._new_outputs(size)

        launches = []
        sample_call = structs.SampleCall(size, call.is_deferred, engine.may_have_drops(call))
        if sample_plan.beta or has_holes(plan.rule, sample_call.may_have_drops):
            # The tensor has to stay alive until the kernels are launched.
            sample_call, _scratch = self._with_scratch(sample_call)
            chunks = engine.store.envs * sample_call.chunks_per_env
            launches.append(("sum_chunks", math.ceil(chunks / WARPS)))
        blocks_for_all_rows = math.ceil(size * sample_plan.width / WARPS)
        blocks_per_group = min(blocks_for_all_rows, max(_MOST_BLOCKS // plan.groups, 1))
        launches.append(("make_sample", plan.groups * blocks_per_group))
        if sample_plan.beta:
            launches.append(("weigh_sample", math.ceil(plan.groups * size / THREADS)))

        words = (*sample_plan, *sample_call, *map(torch.Tensor.data_ptr, info_fields + leaves))
        engine.host_copy.note_draw()
        engine.gpu.launch(launches, engine.streams.current, engine.parameters, words)
        must_check = not (call.is_deferred or engine.surely_has_anchors(call, plan))
        if must_check and engine.read_faults():
            engine.undo_draw()
            return None
        return leaves, _FilledInfo(info_fields)

    def _new_outputs(self, size: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Allocates the fields of a batch's info, and its leaves."""
        device = self.engine.store.device
        anchors = (*self.groups, size)
        rows = anchors + self.time
        empty = torch.empty  # It parses its arguments faster if `size` is a keyword.
        info = [empty(size=anchors, dtype=dtype, device=device) for dtype in _ANCHOR_FIELD_DTYPES]
        info += [empty(size=rows, dtype=dtype, device=device) for dtype in _ROW_FIELD_DTYPES]
        leaves = [
            empty(size=rows + spec.shape, dtype=spec.dtype, device=device)
            for spec in self.plan.record.specs
        ]
        return info, leaves

    def _with_scratch(self, call: structs.SampleCall) -> tuple[structs.SampleCall, torch.Tensor]:
        """Returns `call` with its four scratch arrays, and the one tensor that they all lie in."""
        store = self.engine.store
        groups = self.plan.groups
        chunks_per_env = math.ceil(store.max_length / CHUNK_ROWS)
        pools = 1 + len(self.plan.draw_rule.shares)
        chunk_count = pools * store.envs * chunks_per_env
        lanes_at = chunk_count
        exact_at = lanes_at + chunk_count * LANES
        least_at = exact_at + groups * call.size
        scratch = torch.empty(least_at + groups, dtype=torch.float64, device=store.device)
        start = scratch.data_ptr()
        with_scratch = structs.SampleCall(
            size=call.size,
            is_deferred=call.is_deferred,
            may_have_drops=call.may_have_drops,
            chunks_per_env=chunks_per_env,
            chunk_masses=start,
            lane_masses=start + _DOUBLE_BYTES * lanes_at,
            exact_probabilities=start + _DOUBLE_BYTES * exact_at,
            least_probabilities=start + _DOUBLE_BYTES * least_at,
        )
        return with_scratch, scratch

    @cached_property
    def _sample_plan(self) -> structs.SamplePlan | None:
        """The plan as the kernels take it, or None if they cannot run it."""
        engine = self.engine
        plan = self.plan
        constants = engine.state.constants
        rule = plan.rule
        window = plan.window
        specs = plan.record.specs
        if plan.relabelling or plan.terminated or plan.checks:
            return None
        if len(specs) > MOST_TENSORS or sum(map(bytes_of, specs)) > MOST_BYTES_FOR_A_WARP:
            return None
        instructions = instructions_of(plan, engine.store, constants)
        if instructions is None:
            return None
        shares = [
            structs.Share(
                steps=constants.setting(share.steps, torch.int64).data_ptr(),
                ratio=constants.setting(share.ratio).data_ptr(),
            )
            for share in plan.draw_rule.shares
        ]
        return structs.SamplePlan(
            groups=plan.groups,
            window_behind=rule.window_behind,
            window_ahead=rule.window_ahead,
            reach_behind=rule.reach_behind,
            reach_ahead=rule.reach_ahead,
            is_within=rule.is_within,
            must_be_step=rule.must_be_step,
            bars_cut=rule.bars_cut,
            burn_in=window.burn_in,
            width=window.width,
            pads=window.boundary == "pad",
            has_final_rows=window.final_rows,
            beta=constants.setting(plan.draw_rule.beta).data_ptr() if plan.draw_rule.beta else 0,
            shares=engine.upload_structs(shares),
            share_count=len(shares),
            instructions=engine.upload_structs(instructions),
            narrow_instructions=sum(not instruction.is_wide for instruction in instructions),
            instruction_count=len(instructions),
        )
