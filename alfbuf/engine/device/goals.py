"""What `Hindsight` needs: which rows get a new goal, and where that ends their episodes early."""

import torch

from alfbuf.engine import plan
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.reading import Goals, Reading
from alfbuf.engine.plan import Relabelling, Window

NUMBERS_PER_GOAL = 3


def choose_goals(
    reading: Reading,
    constants: Constants,
    rule: Relabelling,
    window: Window,
    fractions: torch.Tensor,
) -> tuple[Goals, torch.Tensor | None]:
    """Gives the goals, and for a mix of strategies the index ``[anchors, 1]`` of each anchor's.

    Args:
        fractions: ``[NUMBERS_PER_GOAL, anchors, 1]``, random and between 0 and 1.
    """
    width = window.burn_in + window.length
    for_choice, for_strategy, for_step = fractions

    def of_anchors(values: torch.Tensor) -> torch.Tensor:
        return values.view(-1, width)[:, window.burn_in, None]

    position = of_anchors(reading.here.positions)
    steps_stop = of_anchors(reading.episode.steps_stop)
    is_chosen = (for_choice < constants.setting(rule.fraction)) & (position < steps_stop)
    if window.final_rows:  # An episode that closed on a step lacks the goal that this achieved.
        is_chosen &= of_anchors(reading.episode.closing) != steps_stop - 1

    def earliest_for(strategy: int) -> torch.Tensor:
        if strategy == plan.FINAL:
            return steps_stop - 1
        return of_anchors(reading.first_stored) if strategy == plan.ANY_STEP else position

    which = None
    earliest = earliest_for(rule.strategies[0])
    if len(rule.strategies) > 1:
        thresholds = constants.uploaded(rule.thresholds[:-1], constants.real)
        which = torch.bucketize(for_strategy, thresholds, right=True)
        earliest = torch.cat([*map(earliest_for, rule.strategies)], 1).gather(1, which)
    goal = earliest + (for_step * (steps_stop - earliest)).long()
    if width == 1:
        return Goals(is_chosen, goal), which

    # Padding has an episode that begins at 0 too, but that one has no steps.
    is_in_episode = reading.episode.begin.view(-1, width) == of_anchors(reading.episode.begin)
    is_in_episode &= reading.episode.steps_stop.view(-1, width) == steps_stop
    is_relabelled = (is_chosen & is_in_episode).view(-1, 1)
    return Goals(is_relabelled, goal.expand(-1, width).reshape(-1, 1)), which


def has_terminated(reading: Reading) -> torch.Tensor:
    """``[N, 1]``: whether the last step of each row's episode is stored, and terminated."""
    last_step = reading.episode.steps_stop - 1
    return reading.stored_flag(reading.at(last_step)) & (last_step >= reading.first_stored)


def early_ends(
    reading: Reading, constants: Constants, terminated: plan.Node, window: Window
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The steps on which the flag `terminated` ends an episode before its last one, ``[N, 1]``.

    For windows, it also gives the later rows of those episodes.
    """
    steps = reading.steps[:, None]
    was_ending = (reading.episode.closing >= 0) | reading.stored_flag(reading.here)
    ends = reading.kept(terminated) & (steps > 0) & ~(was_ending & (steps == 1))
    width = window.burn_in + window.length
    if width == 1:
        return ends, None
    by_window = ends.view(-1, width).long()
    ends_before = by_window.cumsum(1) - by_window
    into_episode = (reading.here.positions - reading.episode.begin).view(-1, width)
    episode_starts = (constants.counting(width) - into_episode).clamp_(min=0)
    return ends, (ends_before > ends_before.gather(1, episode_starts)).view(-1, 1)
