"""What `Hindsight` needs: which rows get a new goal, and where that ends their episodes early."""

import torch

from alfbuf.engine import plan
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.reading import Goals, Reading
from alfbuf.engine.plan import Relabelling, Window

# A sample takes this many random numbers: for whether it gets a goal, the strategy, and the step.
NUMBERS_PER_GOAL = 3


def choose_goals(
    reading: Reading,
    constants: Constants,
    relabelling: Relabelling,
    window: Window,
    fractions: torch.Tensor,
) -> tuple[Goals, torch.Tensor | None]:
    """Chooses a new goal for some of a batch's samples.

    A sample's goal holds for all the rows of its window that are in the anchor's episode.

    Args:
        reading: The batch.
        constants: The buffer's constants.
        relabelling: How to choose.
        window: The batch's window.
        fractions: Random numbers between 0 and 1, ``[NUMBERS_PER_GOAL, anchors, 1]``.

    Returns:
        The goals, and the index of each anchor's strategy, ``[anchors, 1]``. The latter is None if
        there is only one strategy.
    """
    width = window.width
    episode = reading.episode
    for_relabelling, for_strategy, for_step = fractions

    def at_anchors(values: torch.Tensor) -> torch.Tensor:
        return values.view(-1, width)[:, window.burn_in, None]

    position = at_anchors(reading.here.positions)
    steps_stop = at_anchors(episode.steps_stop)
    is_step = position < steps_stop
    is_chosen = (for_relabelling < constants.setting(relabelling.fraction)) & is_step
    if window.final_rows:  # If an episode's last row is a step, no row holds what that achieved.
        is_chosen &= at_anchors(episode.closing) != steps_stop - 1

    def earliest_goal_step(strategy: int) -> torch.Tensor:
        if strategy == plan.FINAL:
            return steps_stop - 1
        if strategy == plan.ANY_STEP:
            return at_anchors(reading.first_stored)
        return position

    earliest_by_strategy = [earliest_goal_step(strategy) for strategy in relabelling.strategies]
    earliest = earliest_by_strategy[0]
    strategy_indices = None
    if len(earliest_by_strategy) > 1:
        thresholds = constants.uploaded(relabelling.thresholds[:-1], constants.real)
        strategy_indices = torch.bucketize(for_strategy, thresholds, right=True)
        earliest = torch.cat(earliest_by_strategy, 1).gather(1, strategy_indices)
    goal_step = earliest + (for_step * (steps_stop - earliest)).long()
    if width == 1:
        return Goals(is_chosen, goal_step), strategy_indices

    # `begin` alone could confuse an episode that begins at 0 with the empty episode of padding.
    is_in_episode = episode.begin.view(-1, width) == at_anchors(episode.begin)
    is_in_episode &= episode.steps_stop.view(-1, width) == steps_stop
    is_relabelled = (is_chosen & is_in_episode).view(-1, 1)
    return Goals(is_relabelled, goal_step.expand(-1, width).reshape(-1, 1)), strategy_indices


def has_terminated(reading: Reading) -> torch.Tensor:
    """Says whether the last step of each row's episode is stored and terminated, ``[N, 1]``."""
    last_step = reading.episode.steps_stop - 1
    return reading.stored_terminated(reading.at(last_step)) & (last_step >= reading.first_stored)


def early_ends(
    reading: Reading, constants: Constants, terminated: plan.Node, window: Window
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Finds the steps at which the node `terminated` ends an episode before its last step.

    Returns:
        Those steps, and the later rows of their episodes in the same window, as bool ``[N, 1]``.
        The latter is None for windows of one row.
    """
    steps_left = reading.steps[:, None]
    has_ended = (reading.episode.closing >= 0) | reading.stored_terminated(reading.here)
    was_last_step = has_ended & (steps_left == 1)
    ends_early = reading.kept(terminated) & (steps_left > 0) & ~was_last_step
    width = window.width
    if width == 1:
        return ends_early, None

    ends_by_window = ends_early.view(-1, width).long()
    ends_before = ends_by_window.cumsum(1) - ends_by_window
    rows_into_episode = (reading.here.positions - reading.episode.begin).view(-1, width)
    episode_starts = (constants.arange(width) - rows_into_episode).clamp_(min=0)
    is_after_end = ends_before > ends_before.gather(1, episode_starts)
    return ends_early, is_after_end.view(-1, 1)
