"""Online on a device: the C finds the new windows in the host's copy of the index."""

import numpy as np

from alfbuf.engine import interface as words
from alfbuf.engine.interface import Engine, PreparedPlan, set_importance_weights
from alfbuf.system.memory import Array


def sample_online(
    engine: Engine, prepared: PreparedPlan, anchor_infos: Array, row_infos: Array, mode: int
) -> int:
    """Under the lock: as `Engine.sample`. The program's code is its twin for the C."""
    choice = prepared.plan.choice
    assert choice.first_undrawn
    first_undrawn = engine.store.state[choice.first_undrawn]
    before = first_undrawn.copy()
    status = words.REFUSED
    try:
        anchor_infos[..., words.ENV] = 0
        anchor_infos[..., words.POSITION] = -1  # which is no anchor, so the base selector draws one
        engine.driver.take_new(prepared.code, anchor_infos)
        is_new = anchor_infos[..., words.POSITION] >= 0
        status = engine.read(prepared, anchor_infos, row_infos, [], mode | words.REDRAW)
    finally:
        if status != words.DONE:
            first_undrawn[...] = before
    if status == words.DONE:
        reals = anchor_infos.view(np.float64)
        reals[is_new, words.PROBABILITY] = 1
        if choice.beta:
            set_importance_weights(anchor_infos, choice.beta.value)
        reals[is_new, words.WEIGHT] = 1
    return status
