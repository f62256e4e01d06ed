"""How flags end episodes.

`effects_of` states the rule for one row, in plain Python. Its inputs can take only a few values, so
all its results fit in a small table, and an add looks up the effects of all its rows at once.
"""

import enum
import itertools
from typing import Generic, NamedTuple, TypeVar

import torch

from alfbuf.engine.device.index import FINAL, NOWHERE

Number = TypeVar("Number", int, torch.Tensor)


class Phase(enum.IntEnum):
    """Says what an env's next row will be."""

    CLOSED = 0  # It will be the first row of a new episode.
    OPEN = 1  # It will be one more step of the open episode.
    ENDING = 2  # It will be the final row of an episode that has ended.
    # It may be the final row of an episode that was cut off, or it may be a step. To be safe, it
    # becomes an episode of its own that has no steps.
    MAYBE_FINAL = 3


# A row's *code* is its index in the table of effects: the phase before the row, plus these bits.
TERMINATED = 4
TRUNCATED = 8
CLOSES = 16  # The episode closes after this row, whatever its flags.


class FinalRowRules(NamedTuple):
    """Says where the final rows of a write come from.

    Attributes:
        has_final_rows: Whether the observation after an ending has a row of its own.
        brings_final_rows: Whether each flagged step of this write comes with that row.
        marks_final_rows: Whether a closed episode's last row is a final row, unless it terminated.
    """

    has_final_rows: bool
    brings_final_rows: bool
    marks_final_rows: bool


class Effects(NamedTuple, Generic[Number]):
    """What writing one row does to the index.

    The first three fields are added to the first three `Cursors`. The others are added to the row's
    position, to give the new value of an entry.

    Attributes:
        rows_added: It is added to the cursor `next`. It is 2 if the row brings a final row.
        episodes_closed: It is added to the cursor `episode`.
        phase_change: It is added to the cursor `phase`.
        marked_position: It gives the row's own marked position.
        final_marked_position: It gives that of the final row that the row brings, if it brings one.
        last: It gives the episode's `last`. It is 1 if the row brings a final row, and else 0.
        steps_stop: It gives the episode's `steps_stop`.
        closing: It gives the episode's `closing`.
        open_from: It gives the cursor `open_from`, or a negative number if that does not move.
    """

    rows_added: Number
    episodes_closed: Number
    phase_change: Number
    marked_position: Number
    final_marked_position: Number
    last: Number
    steps_stop: Number
    closing: Number
    open_from: Number


INCREMENTS = 3  # The number of effects that are added to cursors.


def effects_of(
    rules: FinalRowRules, phase: Phase, terminated: bool, truncated: bool, must_close: bool
) -> Effects[int]:
    """Returns the effects of a row with these flags, in an env that is in `phase`."""
    is_flagged = terminated or truncated
    is_final_row = phase in (Phase.ENDING, Phase.MAYBE_FINAL)
    brings_final_row = rules.brings_final_rows and is_flagged and not is_final_row

    if phase == Phase.MAYBE_FINAL and is_flagged:
        next_phase = Phase.MAYBE_FINAL  # If this row was a step after all, a final row follows it.
    elif is_final_row or must_close or brings_final_row:
        next_phase = Phase.CLOSED
    elif is_flagged:
        next_phase = Phase.ENDING if rules.has_final_rows else Phase.CLOSED
    else:
        next_phase = Phase.OPEN
    closes = next_phase in (Phase.CLOSED, Phase.MAYBE_FINAL)

    # A step needs the observation after it, unless it terminated.
    lacks_next_observation = closes and not (terminated or brings_final_row)
    is_step = not (is_final_row or (rules.marks_final_rows and lacks_next_observation))
    last = 1 if brings_final_row else 0
    return Effects(
        rows_added=last + 1,
        episodes_closed=1 if closes else 0,
        phase_change=next_phase - phase,
        marked_position=0 if is_step else FINAL,
        final_marked_position=FINAL + 1,
        last=last,
        steps_stop=1 if is_step else 0,
        closing=last if closes else NOWHERE,
        open_from=last + 1 if closes else NOWHERE,
    )


def phase_after_gap(takes_final_rows: bool) -> int:
    """Returns the phase after a refused write, whose row may have ended an episode.

    `takes_final_rows` says whether the caller adds each final row as a row of its own.
    """
    return int(Phase.MAYBE_FINAL if takes_final_rows else Phase.CLOSED)


def effects_by_code(rules: FinalRowRules) -> list[Effects[int]]:
    """Returns the effects of a row for each code, in order."""
    both = (False, True)
    return [
        effects_of(rules, phase, terminated, truncated, must_close)
        for must_close, truncated, terminated, phase in itertools.product(both, both, both, Phase)
    ]


def look_up_effects(
    table: torch.Tensor,
    phase: torch.Tensor,
    terminated: torch.Tensor,
    truncated: torch.Tensor | None,
    must_close: bool,
) -> torch.Tensor:
    """Returns the effects of a write's rows, ``[len(Effects), envs, time]``.

    Args:
        table: The transpose of `effects_by_code`, ``[len(Effects), codes]``.
        phase: Each env's phase before its first row, ``[envs, 1]``.
        terminated: The rows' flag, ``[envs, time]``.
        truncated: Their other flag, or None if the buffer has none.
        must_close: Whether the episodes close after the last row.
    """
    codes = torch.add(phase, terminated, alpha=TERMINATED)
    if truncated is not None:
        codes.add_(truncated, alpha=TRUNCATED)
    if must_close:
        codes[:, -1] += CLOSES
    if codes.shape[1] > 1:  # The phase before each later row depends on the rows before it.
        flag_bits = codes - phase
        codes[:, 1:] = flag_bits[:, 1:] + _phases_after(table, phase, flag_bits[:, :-1])
    return table[:, codes]


def _phases_after(
    table: torch.Tensor, first_phase: torch.Tensor, flag_bits: torch.Tensor
) -> torch.Tensor:
    """Returns the phase after each row, ``[envs, time]``, given their codes without the phase.

    This is a parallel prefix scan, so it takes O(log(time)) operations. Each row starts with a map
    from the phase before it to the phase after it. Each turn of the loop composes that map with
    the one of an earlier row, which doubles the number of rows that it covers.
    """
    phases = torch.arange(len(Phase), device=flag_bits.device)
    maps: torch.Tensor = phases + Effects(*table).phase_change[flag_bits[..., None] + phases]
    covered = 1
    while covered < flag_bits.shape[1]:
        maps[:, covered:] = maps[:, covered:].gather(2, maps[:, :-covered])
        covered *= 2
    return maps.gather(2, first_phase[..., None].expand(*flag_bits.shape, 1))[..., 0]
