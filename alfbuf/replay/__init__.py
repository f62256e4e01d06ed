"""The parts of a `ReplayBuffer`: its episodes, its selector, its transforms and its limiter."""

# To follow `get_batch` from replay_buffer.py to the engine, read these in order:
#
#   part.py       what all parts have in common
#   wiring.py     checks a buffer's parts, and makes its schema and its engine from them
#   pipeline.py   turns the transforms and the arguments of `get_batch` into a plan
#   sampler.py    has the engine carry out that plan, and waits or raises if it cannot
#
# The __init__.py files of selectors/ and transforms/ say how to add a built-in part.

from alfbuf.replay.episodes import Episodes
from alfbuf.replay.limiter import SamplesPerInsert
from alfbuf.replay.listing import EpisodeList
from alfbuf.replay.scaler import Scaler
from alfbuf.replay.selectors.online import Online
from alfbuf.replay.selectors.prioritized import Prioritized
from alfbuf.replay.selectors.recent import Recent
from alfbuf.replay.selectors.selector import Anchors, Selector, Slot
from alfbuf.replay.selectors.uniform import Uniform
from alfbuf.replay.transforms.chunk import Chunk
from alfbuf.replay.transforms.frame_stack import FrameStack
from alfbuf.replay.transforms.hindsight import GoalEnvReward, Hindsight
from alfbuf.replay.transforms.map import Map
from alfbuf.replay.transforms.normalize import Normalize
from alfbuf.replay.transforms.returns import EpisodeReturn, NStep
from alfbuf.replay.transforms.transform import Rows, Transform

__all__ = [
    "Anchors",
    "Chunk",
    "EpisodeList",
    "EpisodeReturn",
    "Episodes",
    "FrameStack",
    "GoalEnvReward",
    "Hindsight",
    "Map",
    "NStep",
    "Normalize",
    "Online",
    "Prioritized",
    "Recent",
    "Rows",
    "SamplesPerInsert",
    "Scaler",
    "Selector",
    "Slot",
    "Transform",
    "Uniform",
]
