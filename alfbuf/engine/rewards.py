"""The fast path for the rewards of `Hindsight` on the host.

The C fills the reward's output from the stored rewards. It also reads the arguments of the user's
`reward_fn`, as extra outputs at the end of the plan. Python then calls that function once, and its
results replace the rewards of the relabelled rows.
"""

import dataclasses
import math

import torch

from alfbuf.engine.interface import DONE, REFUSED
from alfbuf.engine.native._host import NativeEngine
from alfbuf.engine.native.instructions import can_flatten
from alfbuf.engine.plan import Column, Frames, Node, Plan, Rewarded, Steps, Sum, spec_of
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_values
from alfbuf.store.schema import Schema
from alfbuf.system.forks import call_with_one_thread_if_forked
from alfbuf.system.memory import Array

_MOST_STEPS = 16  # A longer sum is left to a `Reading`, which stops at the batch's longest episode.


@dataclasses.dataclass(frozen=True)
class NewRewards:
    """Describes the output that holds a relabelled reward, or a discounted sum of such rewards.

    Attributes:
        node: The node of the reward.
        output: The index of the output in the plan.
        leaf: The index of the stored reward in the record.
        spec: The spec of the stored reward.
        steps: The steps that are summed, or None if the output is the row's own reward.
        first_argument: The index of the first output that is only an argument of `reward_fn`.
    """

    node: Rewarded
    output: int
    leaf: int
    spec: TensorSpec
    steps: Steps | None
    first_argument: int

    def finish(
        self, native_engine: NativeEngine, leaves: list[torch.Tensor], row_infos: Array
    ) -> list[torch.Tensor]:
        """Writes the new rewards to their output. Returns the leaves without the arguments."""
        limit = self.steps.limit if self.steps else 1
        gamma = self.steps.gamma.value if self.steps else 1.0
        arguments = leaves[self.first_argument :]
        outer_axes = row_infos.ndim - 1
        if limit > 1:  # The arguments also have an axis for the steps.
            outer_axes += 1
        if outer_axes > 1:
            arguments = [leaf.flatten(0, outer_axes - 1) for leaf in arguments]
        rewards = call_with_one_thread_if_forked(self.node.reward_fn, arguments)

        output = leaves[self.output].numpy()
        if (
            native_engine.put_rewards(row_infos, rewards, self.leaf, output, limit, gamma)
            == REFUSED
        ):
            count = math.prod(row_infos.shape[:-1]) * limit
            rewards = as_values("the result of reward_fn", rewards, self.spec, (count,), None)
            status = native_engine.put_rewards(row_infos, rewards, self.leaf, output, limit, gamma)
            assert status == DONE
        return leaves[: self.first_argument]


def with_reward_arguments(plan: Plan, schema: Schema) -> tuple[Plan, NewRewards | None]:
    """Rewrites a plan so that it also reads the arguments of `reward_fn`.

    Returns:
        The new plan and the `NewRewards` that finishes its batches. If the plan has no
        `reward_fn`, or the C cannot read its arguments, they are the same plan and None.
    """
    for index in range(len(plan.outputs)):
        if rewritten := _rewrite_output(plan, index, schema):
            return rewritten
    return plan, None


def _rewrite_output(plan: Plan, index: int, schema: Schema) -> tuple[Plan, NewRewards] | None:
    """Does the work of `with_reward_arguments` for one output. Returns None if it cannot."""
    output = plan.outputs[index]
    reward = output.rewards if isinstance(output, Sum) else output
    steps = output.steps if isinstance(output, Sum) else None
    limit = steps.limit if steps else 1
    if not (isinstance(reward, Rewarded) and isinstance(reward.stored, Column)):
        return None
    stored_specs = schema.stored.specs
    reward_spec = stored_specs[reward.stored.leaf]
    from_stored_rewards: Node = Sum(reward.stored, steps) if steps else reward.stored
    is_float = reward_spec.dtype in (torch.float32, torch.float64)
    if not (is_float and limit <= _MOST_STEPS and can_flatten(from_stored_rewards, schema)):
        return None
    offsets = range(reward.shift, reward.shift + limit)
    sources = [*reward.achieved, *reward.goals]
    arguments = [Frames(source, offsets) for source in sources]
    if not all(can_flatten(argument, schema, reads_padding=True) for argument in arguments):
        return None

    outputs = [*plan.outputs, *arguments]
    outputs[index] = from_stored_rewards
    # The arguments for a single step get no axis for the steps, which saves reshaping them.
    shaped_like = arguments if limit > 1 else sources
    argument_specs = [spec_of(node, stored_specs) for node in shaped_like]
    record = plan.record._replace(
        paths=plan.record.paths + ["an argument of reward_fn"] * len(arguments),
        specs=plan.record.specs + [spec for spec in argument_specs if spec is not None],
    )
    rewards = NewRewards(
        node=reward,
        output=index,
        leaf=reward.stored.leaf,
        spec=reward_spec,
        steps=steps,
        first_argument=len(plan.outputs),
    )
    return plan._replace(record=record, outputs=outputs), rewards
