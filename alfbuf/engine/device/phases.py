"""How flags end episodes: the rule for one row, and a table that applies it to many at once."""

import enum
import itertools
from typing import Generic, NamedTuple, TypeVar

import torch

from alfbuf.engine.device.index import FINAL, NOWHERE

Number = TypeVar("Number", int, torch.Tensor)


class Phase(enum.IntEnum):
    """What an env's next row will be."""

    CLOSED = 0  # the first of a new episode
    OPEN = 1  # one more step
    ENDING = 2  # the final row of an episode that has ended
    IN_DOUBT = 3  # perhaps the final row of an episode that was cut off, so it is kept apart


# A row's *code* is the phase before it, plus these. CLOSES closes the episode whatever its flags.
TERMINATED = 4
TRUNCATED = 8
CLOSES = 16


class Layout(NamedTuple):
    """How a write's rows make up episodes.

    Attributes:
        has_final_rows: whether the observation after an ending has a row of its own.
        brings_final_rows: whether each flagged step of this write comes with that row.
        marks_final_rows: as in `Index`.
    """

    has_final_rows: bool
    brings_final_rows: bool
    marks_final_rows: bool


class Effects(NamedTuple, Generic[Number]):
    """What writing one row does.

    The first three are added to the first three `Cursors`. The others are offsets from the row's
    position: to its own marked position and that of a final row after it, to its episode's
    `EpisodeEntries`, and to the cursor `open_from`.
    """

    rows_added: Number
    episodes_closed: Number
    phase_change: Number
    marks: Number
    final_marks: Number
    last: Number
    steps_stop: Number
    closing: Number
    open_from: Number


INCREMENTS = 3  # how many of the effects are added to cursors


def effects_of(
    layout: Layout, phase: Phase, terminated: bool, truncated: bool, must_close: bool
) -> Effects[int]:
    is_flagged = terminated or truncated
    is_final_row = phase in (Phase.ENDING, Phase.IN_DOUBT)
    brings_final_row = layout.brings_final_rows and is_flagged and not is_final_row

    if phase == Phase.IN_DOUBT and is_flagged:
        after = Phase.IN_DOUBT  # If this row was a step after all, a final row follows it.
    elif is_final_row or must_close or brings_final_row:
        after = Phase.CLOSED
    elif is_flagged:
        after = Phase.ENDING if layout.has_final_rows else Phase.CLOSED
    else:
        after = Phase.OPEN
    closes = after in (Phase.CLOSED, Phase.IN_DOUBT)

    # A step needs the observation after it, unless it terminated.
    lacks_next_observation = closes and not (terminated or brings_final_row)
    is_step = not (is_final_row or (layout.marks_final_rows and lacks_next_observation))
    last = int(brings_final_row)
    return Effects(
        rows_added=1 + last,
        episodes_closed=int(closes),
        phase_change=after - phase,
        marks=0 if is_step else FINAL,
        final_marks=FINAL + 1,
        last=last,
        steps_stop=int(is_step),
        closing=last if closes else NOWHERE,
        open_from=last + 1 if closes else NOWHERE,
    )


def phase_after_gap(takes_final_rows: bool) -> int:
    """After a row that was skipped. It may have been an ending, whose final row comes next."""
    return int(Phase.IN_DOUBT if takes_final_rows else Phase.CLOSED)


def effects_table(layout: Layout) -> list[list[int]]:
    """``[len(Effects), codes]``."""
    flags = [False, True]
    by_code = [
        effects_of(layout, phase, terminated, truncated, must_close)
        for must_close, truncated, terminated, phase in itertools.product(
            flags, flags, flags, Phase
        )
    ]
    return [list(effect) for effect in zip(*by_code, strict=True)]


def look_up_effects(
    table: torch.Tensor,
    phase: torch.Tensor,
    terminated: torch.Tensor,
    truncated: torch.Tensor | None,
    must_close: bool,
) -> torch.Tensor:
    """The effects ``[len(Effects), envs, time]`` of rows whose flags are ``[envs, time]``.

    Args:
        phase: ``[envs, 1]``, before the first row.
        must_close: whether the episodes close after the last row.
    """
    codes = torch.add(phase, terminated, alpha=TERMINATED)
    if truncated is not None:
        codes.add_(truncated, alpha=TRUNCATED)
    if must_close:
        codes[:, -1] += CLOSES
    if codes.shape[1] > 1:
        flags = codes - phase
        codes[:, 1:] = flags[:, 1:] + _phases_after(table, phase, flags[:, :-1])
    return table[:, codes]


def _phases_after(table: torch.Tensor, first: torch.Tensor, flags: torch.Tensor) -> torch.Tensor:
    """The phase after each row, from the phase `first`, in a logarithmic number of operations.

    Each row maps the phase before it to the one after. Each turn of the loop joins a row's map
    with that of as many rows before it as it covers already.
    """
    phases = torch.arange(len(Phase), device=flags.device)
    maps: torch.Tensor = phases + Effects(*table).phase_change[flags[..., None] + phases]
    covered = 1
    while covered < flags.shape[1]:
        maps[:, covered:] = maps[:, covered:].gather(2, maps[:, :-covered])
        covered *= 2
    return maps.gather(2, first[..., None].expand(*flags.shape, 1))[..., 0]
