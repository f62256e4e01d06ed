"""Uniform draws."""

import dataclasses

from alfbuf.engine.plan import DrawRule
from alfbuf.replay.selectors.selector import EngineSelector


@dataclasses.dataclass(frozen=True)
class Uniform(EngineSelector):
    """Every valid anchor is equally likely, however unevenly the envs are filled."""

    def choice(self) -> DrawRule:
        return DrawRule()
