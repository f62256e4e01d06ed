"""Hindsight's rewards on the host: the C reads the arguments, and Python makes one call.

The C fills the output from the stored rewards. The goals that the user's function takes are more
outputs at the end of the plan, and what it gives then replaces the rewards of the relabelled rows.
"""

import dataclasses

import torch

from alfbuf.engine import plan
from alfbuf.engine.native._host import Driver
from alfbuf.engine.native.pieces import can_flatten
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_values
from alfbuf.store.schema import Schema
from alfbuf.store.tensors import as_array
from alfbuf.system.forks import call_without_lost_threads
from alfbuf.system.memory import Array

_MOST_STEPS = 16  # A longer sum is left to a `Reading`, which stops at the batch's longest episode.


@dataclasses.dataclass(frozen=True)
class NewRewards:
    """One output that holds a reward, or a sum of them.

    Attributes:
        output: its index among the plan's.
        spec: of one reward.
        steps: those that are summed, or None for the row's own reward.
        first_argument: the index of the first output that only the user's function gets.
    """

    node: plan.Rewarded
    output: int
    spec: TensorSpec
    steps: plan.Steps | None
    first_argument: int

    def finish(
        self, driver: Driver, leaves: list[torch.Tensor], spans: Array
    ) -> list[torch.Tensor]:
        """Puts the new rewards in `leaves`, and gives those without the arguments."""
        steps_axis = spans.ndim - 1
        arguments = [leaf.flatten(0, steps_axis) for leaf in leaves[self.first_argument :]]
        count = arguments[0].shape[0]
        result = call_without_lost_threads(self.node.reward_fn, arguments)
        rewards = as_values("the result of reward_fn", result, self.spec, (count,), None)
        gamma = self.steps.gamma.value if self.steps else 1.0
        limit = self.steps.limit if self.steps else 1
        driver.put_rewards(spans, rewards, as_array(leaves[self.output]), limit, gamma)
        return leaves[: self.first_argument]


def with_arguments(whole: plan.Plan, schema: Schema) -> tuple[plan.Plan, NewRewards | None]:
    """A plan that reads the arguments of `reward_fn`, if it has one and the C can read them."""
    stored = schema.stored.specs
    for index, output in enumerate(whole.outputs):
        node = output.rewards if isinstance(output, plan.Sum) else output
        steps = output.steps if isinstance(output, plan.Sum) else None
        limit = steps.limit if steps else 1
        if not isinstance(node, plan.Rewarded) or limit > _MOST_STEPS:
            continue
        spec = whole.record.specs[index]
        as_stored = plan.Sum(node.stored, steps) if steps else node.stored
        offsets = range(node.shift, node.shift + limit)
        arguments = [plan.Frames(each, offsets) for each in (*node.achieved, *node.goals)]
        is_real = spec.dtype in (torch.float32, torch.float64)
        is_compressed = not plan.leaves_copied_by(node.stored).isdisjoint(schema.byte_leaves)
        if not (is_real and arguments and can_flatten(as_stored, schema)) or is_compressed:
            continue
        if not all(can_flatten(each, schema, reads_padding=True) for each in arguments):
            continue
        outputs = [*whole.outputs, *arguments]
        outputs[index] = as_stored
        specs = [each for argument in arguments if (each := plan.spec_of(argument, stored))]
        record = whole.record._replace(
            paths=whole.record.paths + ["an argument of reward_fn"] * len(arguments),
            specs=whole.record.specs + specs,
        )
        rewards = NewRewards(node, index, spec, steps, first_argument=len(whole.outputs))
        return whole._replace(record=record, outputs=outputs), rewards
    return whole, None
