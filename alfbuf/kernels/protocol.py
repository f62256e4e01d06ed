"""The constants and memory layouts that the C core and its plain twin agree on."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

# A monitor's memory: a header with these byte offsets, its int64 words, then their journal.
VERSION_AT, SLEEPERS_AT, PENDING_AT, SEAL_AT, HEADER_BYTES = 64, 68, 72, 80, 128

# A ring's words are [CURSORS, envs]. Positions START up to END are stored. The newest row is in
# episode number EPISODE, which began at position OPENED and is in PHASE.
START, END, EPISODE, OPENED, PHASE, CURSORS = range(6)

# Phases. ENDING waits for a final row. With the bit RESTART, the next row begins a new episode
# although this one has not closed yet.
CLOSED, OPEN, ENDING, RESTART = 0, 1, 2, 4

# A row's tag is ``(episode & EPISODE_MASK) << 1 | terminated``.
EPISODE_MASK = 2**30 - 1

# The bits of a write's mode: inputs have a time axis; nothing may be overwritten.
TIMED, KEEP = 1, 2

# What a write returns. DECLINED asks for the inputs to be checked and converted first.
WRITTEN, DECLINED, FULL = range(3)

# What is known of a row's episode: its first position; the position after its last stored row,
# and after its last step, which is one less if it has a final row; whether that step terminated;
# and whether no more rows will come.
BEGIN, STOP, STEPS_STOP, IS_TERMINATED, IS_CLOSED, BOUNDS = range(6)

# A place is a row, and the offsets from it of the first and last stored rows of its episode.
ROW, FIRST, LAST, PLACE = range(4)

# A census is [CENSUS, envs]: the interval of positions that was last surveyed, and how many of
# them are valid anchors.
SEEN_LOW, SEEN_HIGH, VALID_COUNT, CENSUS = range(4)

FANOUT = 8


class Column(NamedTuple):
    """One field's storage.

    Attributes:
        rows: ``[envs * max_length, *shape]``; an array on the host, else a tensor.
        kind: NumPy's letter for the arrays that can be copied in as they are; 'x' if none can.
        fill: one row, written where an append gives no input for this column.
    """

    rows: Any
    kind: str
    fill: Array | None


class Tagging(NamedTuple):
    """How an append keeps track of episodes.

    Attributes:
        tags: int32, one for each row.
        starts: int64 ``[envs * max_length]``: where each episode began, at its number's slot.
        terminated: the index of that flag's column, or -1.
        truncated: likewise.
        final_rows: whether a flagged row is followed by one more row of its episode.
        unchecked_flags: whether a flag may be set in a record that is offered.
    """

    tags: Array
    starts: Array
    terminated: int
    truncated: int
    final_rows: bool
    unchecked_flags: bool


def monitor_bytes(words: int) -> int:
    return HEADER_BYTES + 3 * 8 * words


def monitor_words(memory: Array) -> Array:
    """The words that a monitor over `memory` guards."""
    words = memory[HEADER_BYTES:].view(np.int64)
    return words[: len(words) // 3]


def tree_levels(max_length: int) -> list[int]:
    """Where each level of a sum tree starts, leaves first, and then the tree's size.

    Every level is padded with zeros to a multiple of FANOUT. The last one holds the root.
    """
    offsets, width = [0], max_length
    while width > 1:
        width = -(-width // FANOUT)
        offsets.append(offsets[-1] + width * FANOUT)
    return [*offsets, offsets[-1] + FANOUT]
