"""What was written to each fixture, told both to a buffer and to the model that knows no alfbuf.

A change here must leave the calls that made the stored fixtures as they are.
"""

from typing import NamedTuple

import numpy as np
import torch

from alfbuf import BoundedTensorSpec, DataBuffer, Queue, ReplayBuffer, RingBuffer, TensorSpec, nest
from alfbuf.replay import (
    EpisodeReturn,
    FrameStack,
    Hindsight,
    NStep,
    Prioritized,
    Recent,
    SamplesPerInsert,
)
from tests.replay import model, model_parts

LAYOUTS = ["next_step", "same_step", "transitions"]
MAX_LENGTH = 8
DRAWN = 7
RATIO = 2000
MIN_SIZE = 3
TOLERANCE = 1_000_000

# For each env: "." is a step, "T" one that terminates, "t" one that is truncated, and "|" a call
# of end_episodes. Each flagged step is followed by its final row, unless "!" follows: then, in
# "next_step", that has not come yet.
SCRIPTS = [
    "..T...t.....",  # open
    "...t..T...T!",  # ending, by termination
    ".T........t",  # closed, and its start is gone
    "....T.t...|",  # closed without a flag
    "..t!",  # ending, by truncation; not wrapped
    "",
]


def parts(layout):
    """The buffer's selector and transforms, and the model's."""
    selector = Prioritized(0.5, 0.25, 0.125)
    twin = model_parts.Prioritized(0.5, 0.25, 0.125)
    if layout == "next_step":
        transforms = [FrameStack("observation", 2), NStep(2, 0.5)]
        twins = [model_parts.FrameStack("observation", 2), model_parts.NStep(2, 0.5)]
    elif layout == "same_step":
        selector = Recent(3, 0.25, selector)
        twin = model_parts.Recent(3, 0.25, twin)
        transforms = [EpisodeReturn(0.75), NStep(1, 0.5)]
        twins = [model_parts.EpisodeReturn(0.75), model_parts.NStep(1, 0.5)]
    else:
        transforms = [Hindsight(model_parts.goal_reward, "final", 1, "keep"), NStep(2, 0.5)]
        twins = [model_parts.Hindsight(("final",), 1, False), model_parts.NStep(2, 0.5)]
    return {"selector": selector, "transforms": transforms}, (twin, twins)


def replay_arguments(layout):
    goals = {"achieved_goal": TensorSpec(()), "desired_goal": TensorSpec(())}
    spec = {
        "observation": goals,
        "action": BoundedTensorSpec((), torch.int64, 0, 999),
        "reward": TensorSpec(()),
        "terminated": TensorSpec((), torch.bool),
        "truncated": TensorSpec((), torch.bool),
    }
    if layout == "transitions":
        spec["next_observation"] = goals
    return parts(layout)[0] | {
        "data_spec": spec,
        "num_environments": len(SCRIPTS),
        "max_length": MAX_LENGTH,
        "episodes": layout,
        "limiter": SamplesPerInsert(RATIO, MIN_SIZE, TOLERANCE),
    }


def sharded_arguments(layout, folder):
    options = {"num_shards": 2, "prefetch": 0, "checkpoint_dir": folder}
    selector = parts("next_step")[0]["selector"]  # Recent cannot be sharded
    return replay_arguments(layout) | options | {"selector": selector}


class Story:
    """Makes each call on the model, and on `buffer` if there is one."""

    def __init__(self, layout, buffer=None):
        self.layout = layout
        self.buffer = buffer
        self.drawn = 0
        self.model = model.Model(len(SCRIPTS), MAX_LENGTH, layout, *parts(layout)[1])

    def tell(self):
        for env, script in enumerate(SCRIPTS):
            self.play(env, script)
        for env, position, priority in [(0, 7, 40), (0, 7, 0), (2, 9, 12.5)]:
            self.model.set_priority(env, position, priority)  # so the largest is no row's
            self.call("update_priority", [env], [position], [priority])
        self.call("get_batch", DRAWN)
        self.drawn = DRAWN
        return self

    def play(self, env, script, has_priorities=True):
        for mark, following in zip(script, f"{script[1:]} ", strict=False):
            if mark == "|":
                self.model.end_episode(env, cut=False)  # That release did not record a cut.
                self.call("end_episodes", [env])
            elif mark != "!":
                self.add(env, mark, has_priorities)
                if mark != "." and following != "!" and self.layout == "next_step":
                    self.add(env, ".", has_priorities)

    def add(self, env, mark, has_priority):
        if self.layout == "next_step" and env in self.model.was_loaded and self.awaits_final(env):
            self.call("end_episodes", [env])  # or the buffer would take this step for that row
        number = 100 * env + len(self.model.history[env])
        step = {
            "observation": {"achieved_goal": number, "desired_goal": 1000 + env},
            "action": number + 1,
            "reward": number + 0.5,
            "terminated": mark == "T",
            "truncated": mark == "t",
        }
        following = step["observation"] | {"achieved_goal": number + 0.25}
        priority = 1 + number % 5 if has_priority else None
        options = {"priorities": [priority]} if priority else {}
        if self.layout == "transitions":
            step["next_observation"] = following
        self.model.append(env, flat(step), priority)
        if self.layout == "same_step" and mark != ".":
            final = dict.fromkeys(flat(step), model_parts.ANY) | flat({"observation": following})
            self.model.append(env, final, priority)
            options["final_observation"] = nest.map_structure(lambda x: np.array([x]), following)
        self.call("add_batch", nest.map_structure(lambda x: np.array([x]), step), [env], **options)

    def awaits_final(self, env):
        rows = self.model.history[env]
        return bool(rows) and not rows[-1].is_final and model.is_flagged(rows[-1].fields)

    def call(self, method, *arguments, **options):
        if self.buffer is not None:
            getattr(self.buffer, method)(*arguments, **options)


def flat(record):
    return dict(nest.flatten_with_path(record))


class Pose(NamedTuple):
    place: object
    angle: object


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32),
    *(torch.int64, torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]

# Every dtype and container, and keys that the formats must escape.
ITEM_SPEC = {
    "dtypes": [TensorSpec((2,), dtype) for dtype in DTYPES],
    "a|b%": (TensorSpec((0,)), BoundedTensorSpec((1, 2), torch.float32, -np.inf, 99)),
    "pose": Pose(TensorSpec((3,)), {7: TensorSpec(())}),
}

PLAIN = {
    "RingBuffer": lambda **options: RingBuffer(ITEM_SPEC, 2, 4, name="named", **options),
    "DataBuffer": lambda **options: DataBuffer(ITEM_SPEC, 4, **options),
    "Queue": lambda **options: Queue(ITEM_SPEC, 4, **options),
    "ReplayBuffer": lambda **options: ReplayBuffer(ITEM_SPEC, 2, 4, **options),
}


def items(env, positions):
    """The items that an env has at `positions`, as ``[1, len(positions), ...]``."""

    def leaf(spec):
        numbers = 40 * env + 3 * torch.tensor(positions)[:, None] + torch.arange(spec.numel)
        numbers = numbers % 2 if spec.dtype is torch.bool else numbers
        numbers = numbers * (1 - 2j) if spec.dtype.is_complex else numbers
        return numbers.to(spec.dtype).reshape(1, len(positions), *spec.shape)

    return nest.map_structure(leaf, ITEM_SPEC)


def fill_plain(buffer):
    """Leaves positions 3 to 5 in env 0, and 0 in any other."""
    buffer.extend(items(0, range(4)), [0])
    buffer.dequeue([0], 3)
    buffer.extend(items(0, range(4, 6)), [0])
    if buffer.num_environments > 1:
        buffer.extend(items(1, [0]), [1])
