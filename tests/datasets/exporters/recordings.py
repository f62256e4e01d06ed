"""A buffer as a robot would record it. The row at position p has the number p."""

import numpy as np

from alfbuf import CompressedSpec, ReplayBuffer, TensorSpec, TextSpec
from tests.video.pictures import SHAPE, pictures, video

LENGTHS = [6, 3, 9]
STARTS = [0, 6, 9, 18]
TASKS = ["stack the cups", 'öffne die "Tür"\n']
FLAG = TensorSpec((), "bool")
PIXELS = TensorSpec(SHAPE, "uint8")
SPEC = {
    "observation": {
        "images": {"top": video(), "wrist": CompressedSpec(PIXELS, "jpeg"), "plain": PIXELS},
        "state": TensorSpec((2,)),
    },
    "action": TensorSpec((2, 3), "float64"),
    "gripper": TensorSpec((1,), "int16"),
    "note": TextSpec(),
    "task": TextSpec(),
    "reward": TensorSpec(()),
    "terminated": FLAG,
    "truncated": FLAG,
}


def step(number):
    return {
        "observation": {
            "images": {
                "top": pictures(number),
                "wrist": pictures(100 + number),
                "plain": pictures(200 + number),
            },
            "state": [number, -number],
        },
        "action": np.arange(6).reshape(2, 3) + number,
        "gripper": [number % 2],
        "note": f"step {number}",
        "task": TASKS[number >= 7],
        "reward": number / 2,
        "terminated": number == 8,
        "truncated": number == 5,
    }


def recording(max_length=None, **options):
    """The first episode is truncated, the second terminates, and the third is open."""
    buffer = ReplayBuffer(SPEC, 1, max_length, episodes="no_final", **options)
    buffer.metadata.update(fps=30, robot_type="arm", names={"observation.state": ["x", "y"]})
    for number in range(STARTS[-1]):
        buffer.add(step(number))
    return buffer
