"""Drawing for the selector `Online`, whose new rows come first, in a buffer on a device."""

import numpy as np

from alfbuf.engine import interface
from alfbuf.engine.interface import Engine, PreparedPlan, set_importance_weights
from alfbuf.system.memory import Array


def sample_online(
    engine: Engine, prepared: PreparedPlan, anchor_infos: Array, row_infos: Array, mode: int
) -> int:
    """Does `Engine.sample` for a plan with `first_undrawn`. The caller must hold the store's lock.

    The C finds the windows that were never drawn, in the host's copy of the index. For that,
    ``prepared.code`` is the plan as the C has prepared it. The device draws the other anchors.
    """
    draw_rule = prepared.plan.draw_rule
    assert draw_rule.first_undrawn
    assert isinstance(prepared.code, PreparedPlan)
    first_undrawn = engine.store.state[draw_rule.first_undrawn]
    saved = first_undrawn.copy()
    status = interface.REFUSED
    try:
        # No anchor has the position -1, so REDRAW draws one wherever `take_new` leaves that.
        anchor_infos[..., interface.ENV] = 0
        anchor_infos[..., interface.POSITION] = -1
        engine.native_engine.take_new(prepared.code, anchor_infos)
        is_new = anchor_infos[..., interface.POSITION] >= 0
        status = engine.read(prepared, anchor_infos, row_infos, [], mode | interface.REDRAW)
    finally:
        if status != interface.DONE:
            first_undrawn[...] = saved
    if status == interface.DONE:
        floats = anchor_infos.view(np.float64)
        floats[is_new, interface.PROBABILITY] = 1
        if draw_rule.beta:
            set_importance_weights(anchor_infos, draw_rule.beta.value)
        floats[is_new, interface.WEIGHT] = 1
    return status
