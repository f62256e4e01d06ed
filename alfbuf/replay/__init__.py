"""The parts of a `ReplayBuffer`: episodes, selectors, transforms and the limiter."""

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
