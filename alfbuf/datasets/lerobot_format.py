"""The names in a LeRobot dataset that its importer, its exporter and our reader for LeRobot share.

LeRobot calls a field a *feature*, and a step a *frame*. The file ``meta/info.json`` has a *listing*
of each feature: a dict with its ``dtype``, its ``shape``, and perhaps ``names`` and ``info``.
"""

from collections.abc import Mapping
from typing import Any

INFO_FILE = "meta/info.json"

# The key of the task's text in one of LeRobot's items, and so the usual name of our field for it.
TASK = "task"

# The columns that say where a frame lies and which task it has, with their dtypes.
INDEX_COLUMNS = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}

# The values of a listing's ``dtype`` whose features are pictures.
CAMERA_DTYPES = ("image", "video")

# In a listing's ``info``, `to_lerobot` marks the flag that says which episodes terminated.
IS_TERMINATION = "is_termination"

# `add_lerobot_meta` gives a buffer's own folder a ``meta`` with this ``storage_format``. That has
# the keys below, too, by which our reader finds the frames in the buffer.
STORAGE_FORMAT = "alfbuf"
FIELD_KEY = "alfbuf_field"  # in each feature's listing: the path of its field
TASK_FIELD_KEY = "alfbuf_task_field"  # in that of "task_index": the path of the tasks' texts
EDITS_KEY = "alfbuf_edits"  # in that of "index": how many edits the folder had had
ENV_ID_COLUMN = "alfbuf/env_id"  # in the table of episodes: the env that each is in
POSITION_COLUMN = "alfbuf/position"  # in the same table: the position of each one's first step


def info_of(listing: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a feature's ``info``, which older datasets call ``video_info``."""
    return {**(listing.get("video_info") or {}), **(listing.get("info") or {})}


def is_depth(listing: Mapping[str, Any]) -> bool:
    """Returns whether a camera's pictures are distances, and not colours."""
    info = info_of(listing)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))
