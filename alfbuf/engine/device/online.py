"""Online on a device: the C finds the new windows in the host's copy of the index."""

import numpy as np

from alfbuf.engine import interface as words
from alfbuf.engine.interface import Engine, Program, set_importance_weights
from alfbuf.system.memory import Array


def sample_online(engine: Engine, program: Program, picks: Array, spans: Array, mode: int) -> int:
    """Under the lock: as `Engine.sample`. The program's code is its twin for the C."""
    choice = program.plan.choice
    assert choice.first_undrawn
    first_undrawn = engine.store.state[choice.first_undrawn]
    before = first_undrawn.copy()
    status = words.REFUSED
    try:
        picks[..., words.ENV] = 0
        picks[..., words.POSITION] = -1  # which is no anchor, so the base selector draws one
        engine.driver.take_new(program.code, picks)
        is_new = picks[..., words.POSITION] >= 0
        status = engine.read(program, picks, spans, [], mode | words.REDRAW)
    finally:
        if status != words.DONE:
            first_undrawn[...] = before
    if status == words.DONE:
        reals = picks.view(np.float64)
        reals[is_new, words.CHANCE] = 1
        if choice.beta:
            set_importance_weights(picks, choice.beta.value)
        reals[is_new, words.WEIGHT] = 1
    return status
