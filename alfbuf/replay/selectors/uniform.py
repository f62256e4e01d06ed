"""`Uniform`, the default selector."""

import dataclasses

from alfbuf.engine.plan import DrawRule
from alfbuf.replay.part import built_in
from alfbuf.replay.selectors.selector import EngineSelector


@built_in
@dataclasses.dataclass(frozen=True)
class Uniform(EngineSelector):
    """Draws every valid anchor with the same probability, however unevenly the envs are filled."""

    def draw_rule(self) -> DrawRule:
        return DrawRule()
