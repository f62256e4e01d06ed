"""Batches by the kernels. What they do not cover goes on to the torch engine."""

import torch

from alfbuf.caching import cached_property
from alfbuf.engine.cuda import structs
from alfbuf.engine.cuda.engine import CudaEngine
from alfbuf.engine.cuda.instructions import instructions_of
from alfbuf.engine.cuda.structs import BYTES_FOR_A_WARP, CHUNK_ROWS, MOST_TENSORS, WARPS
from alfbuf.engine.device.anchors import has_holes
from alfbuf.engine.device.batch_maker import DeviceBatchMaker, Drawn
from alfbuf.engine.device.calls import Call
from alfbuf.engine.device.windows import INFO_FIELDS, Info
from alfbuf.engine.native.words import row_bytes
from alfbuf.system.gpu import THREADS

# Each block sums its group's masses, so there are only about as many as a large GPU runs at once.
_MOST_BLOCKS = 512
_STRANDS = 32  # of a chunk

_OF_ANCHORS = (torch.int64, torch.int64, torch.float32, torch.float32)
_OF_ROWS = (torch.bool,) * 3


class _FilledInfo(Info):
    """An info whose fields the kernels have written."""

    def __init__(self, fields: list[torch.Tensor]) -> None:
        self.device = fields[0].device
        vars(self).update(zip(INFO_FIELDS, fields, strict=True))


class CudaBatchMaker(DeviceBatchMaker):
    """A batch is one launch, after a survey if rows may be invalid or have weights.

    Importance weights take one more.
    """

    engine: CudaEngine

    def rehearse(self) -> None:
        super().rehearse()
        self.engine.run(lambda _: self._kind)

    def _draw(self, call: Call, size: int) -> Drawn | None:
        # A call in a graph cannot upload the kind's tables.
        has_tables = "_kind" in vars(self) or self.engine.state.constants.may_keep()
        kind = self._kind if has_tables else None
        if kind is None:
            return super()._draw(call, size)
        engine = self.engine
        plan = self.plan
        device = engine.store.device
        groups = plan.groups
        anchors = (*self.groups, size)
        rows = anchors + self.time
        empty = torch.empty  # It is quicker with its size named.
        info = [empty(size=anchors, dtype=dtype, device=device) for dtype in _OF_ANCHORS]
        info += [empty(size=rows, dtype=dtype, device=device) for dtype in _OF_ROWS]
        leaves = [
            empty(size=rows + spec.shape, dtype=spec.dtype, device=device)
            for spec in plan.record.specs
        ]

        blocks = min(-(-size * kind.width // WARPS), max(_MOST_BLOCKS // groups, 1))
        launches = [("make_sample", groups * blocks)]
        may_have_drops = engine.may_have_drops(call)
        if kind.beta or has_holes(plan.rule, may_have_drops):
            chunks_per_env = -(-engine.store.max_length // CHUNK_ROWS)
            chunks = engine.store.envs * chunks_per_env
            launches.insert(0, ("survey", -(-chunks // WARPS)))
            masses = chunks * (1 + kind.share_count)
            probabilities_at = masses * (1 + _STRANDS)
            least_at = probabilities_at + groups * size
            scratch = empty(least_at + groups, dtype=torch.float64, device=device)
            start = scratch.data_ptr()
            sample = structs.SampleCall(
                size,
                call.is_deferred,
                may_have_drops,
                chunks_per_env,
                chunk_masses=start,
                strand_masses=start + 8 * masses,
                exact_probabilities=start + 8 * probabilities_at,
                least_probabilities=start + 8 * least_at,
            )
        else:
            sample = structs.SampleCall(size, call.is_deferred, may_have_drops)
        if kind.beta:
            launches.append(("weigh_sample", -(-groups * size // THREADS)))

        struct = (*kind, *sample, *map(torch.Tensor.data_ptr, info + leaves))
        engine.host_copy.note_draw()
        engine.gpu.launch(launches, engine.streams.current, engine.parameters, struct)
        if not (call.is_deferred or engine.surely_has_anchors(call, plan)) and engine.read_faults():
            engine.undo_draw()
            return None
        return leaves, _FilledInfo(info)

    @cached_property
    def _kind(self) -> structs.SampleKind | None:
        """None if the torch engine has to make these batches."""
        engine = self.engine
        plan = self.plan
        constants = engine.state.constants
        rule = plan.rule
        window = plan.window
        specs = plan.record.specs
        if plan.relabelling or plan.terminated or plan.checks:
            return None
        if len(specs) > MOST_TENSORS or sum(map(row_bytes, specs)) > BYTES_FOR_A_WARP:
            return None
        instructions = instructions_of(plan, engine.store, constants)
        if instructions is None:
            return None
        shares = [
            (
                constants.setting(share.steps, torch.int64).data_ptr(),
                constants.setting(share.ratio).data_ptr(),
            )
            for share in plan.choice.shares
        ]
        return structs.SampleKind(
            groups=plan.groups,
            behind=rule.behind,
            ahead=rule.ahead,
            before=rule.before,
            after=rule.after,
            is_within=rule.is_within,
            must_be_step=rule.must_be_step,
            bars_cut=rule.bars_cut,
            burn_in=window.burn_in,
            width=window.burn_in + window.length,
            pads=window.boundary == "pad",
            has_final_rows=window.final_rows,
            beta=constants.setting(plan.choice.beta).data_ptr() if plan.choice.beta else 0,
            shares=engine.table_of(shares),
            share_count=len(shares),
            instructions=engine.table_of(instructions),
            narrow_instructions=sum(not piece.is_wide for piece in instructions),
            instruction_count=len(instructions),
        )
