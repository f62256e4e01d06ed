"""Hindsight's rewards on the host: the C reads the arguments, and Python makes one call.

The C fills the output from the stored rewards. The goals that the user's function takes are more
outputs at the end of the plan, and what it gives then replaces the rewards of the relabelled rows.
"""

import dataclasses
import math

import torch

from alfbuf.engine import plan
from alfbuf.engine.interface import DONE, REFUSED
from alfbuf.engine.native._host import Driver
from alfbuf.engine.native.instructions import can_flatten
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_values
from alfbuf.store.schema import Schema
from alfbuf.system.forks import call_without_lost_threads
from alfbuf.system.memory import Array

_MOST_STEPS = 16  # A longer sum is left to a `Reading`, which stops at the batch's longest episode.


@dataclasses.dataclass(frozen=True)
class NewRewards:
    """One output that holds a reward, or a sum of them.

    Attributes:
        output: its index among the plan's.
        leaf: the index of the stored reward.
        spec: of that leaf.
        steps: those that are summed, or None for the row's own reward.
        first_argument: the index of the first output that only the user's function gets.
    """

    node: plan.Rewarded
    output: int
    leaf: int
    spec: TensorSpec
    steps: plan.Steps | None
    first_argument: int

    def finish(
        self, driver: Driver, leaves: list[torch.Tensor], row_infos: Array
    ) -> list[torch.Tensor]:
        """Puts the new rewards in `leaves`, and gives those without the arguments."""
        limit = self.steps.limit if self.steps else 1
        gamma = self.steps.gamma.value if self.steps else 1.0
        arguments = leaves[self.first_argument :]
        if last_outer_axis := row_infos.ndim - 2 + (limit > 1):
            arguments = [leaf.flatten(0, last_outer_axis) for leaf in arguments]
        rewards = call_without_lost_threads(self.node.reward_fn, arguments)
        output = leaves[self.output].numpy()
        if driver.put_rewards(row_infos, rewards, self.leaf, output, limit, gamma) == REFUSED:
            count = math.prod(row_infos.shape[:-1]) * limit
            rewards = as_values("the result of reward_fn", rewards, self.spec, (count,), None)
            status = driver.put_rewards(row_infos, rewards, self.leaf, output, limit, gamma)
            assert status == DONE
        return leaves[: self.first_argument]


def with_arguments(whole: plan.Plan, schema: Schema) -> tuple[plan.Plan, NewRewards | None]:
    """A plan that reads the arguments of `reward_fn`, if it has one and the C can read them."""
    stored = schema.stored.specs
    for index, output in enumerate(whole.outputs):
        node = output.rewards if isinstance(output, plan.Sum) else output
        steps = output.steps if isinstance(output, plan.Sum) else None
        limit = steps.limit if steps else 1
        if not (isinstance(node, plan.Rewarded) and isinstance(node.stored, plan.Column)):
            continue
        spec = stored[node.stored.leaf]
        as_stored = plan.Sum(node.stored, steps) if steps else node.stored
        is_real = spec.dtype in (torch.float32, torch.float64)
        if not (is_real and limit <= _MOST_STEPS and can_flatten(as_stored, schema)):
            continue
        offsets = range(node.shift, node.shift + limit)
        sources = [*node.achieved, *node.goals]
        arguments = [plan.Frames(source, offsets) for source in sources]
        if not all(can_flatten(each, schema, reads_padding=True) for each in arguments):
            continue

        outputs = [*whole.outputs, *arguments]
        outputs[index] = as_stored
        # One step needs no axis, which saves reshaping it.
        specs = [plan.spec_of(each, stored) for each in (arguments if limit > 1 else sources)]
        record = whole.record._replace(
            paths=whole.record.paths + ["an argument of reward_fn"] * len(arguments),
            specs=whole.record.specs + [each for each in specs if each is not None],
        )
        rewards = NewRewards(node, index, node.stored.leaf, spec, steps, len(whole.outputs))
        return whole._replace(record=record, outputs=outputs), rewards
    return whole, None
