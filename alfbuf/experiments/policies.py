"""Showing a policy what the buffer's transforms show the agent."""

from typing import Any

import torch
from torch import nn

from alfbuf import nest
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay import Scaler


class Scaling(nn.Module):
    """Shows a policy what `Normalize` shows the agent."""

    def __init__(self, policy: nn.Module, scaler: Scaler) -> None:
        super().__init__()
        self.policy = policy
        self.scaler = scaler

    def forward(self, observation: Nest, is_first: torch.Tensor, env_ids: torch.Tensor) -> Any:
        scaled = self.scaler({"observation": observation})["observation"]
        return self.policy(scaled, is_first, env_ids)


class Stacking(nn.Module):
    """Shows a policy what `FrameStack` shows the agent. Each call must be for the same envs."""

    def __init__(self, policy: nn.Module, field: str, size: int) -> None:
        super().__init__()
        self.policy = policy
        self._field = field
        self._size = size
        self._stacks: Nest = None

    def forward(self, observation: Nest, is_first: torch.Tensor, env_ids: torch.Tensor) -> Any:
        def push(frames: torch.Tensor, stacks: torch.Tensor | None = None) -> torch.Tensor:
            repeated = frames[:, None].repeat_interleave(self._size, 1)
            if stacks is not None and len(stacks) != len(frames):
                if not is_first.all():
                    raise InvalidValueError(
                        f"this policy holds the frames of {len(stacks)} envs, and got "
                        f"{len(frames)}: pass is_first=True to begin with other envs"
                    )
            elif stacks is not None:
                repeated[~is_first, :-1] = stacks[~is_first, 1:]
            return repeated

        step = {"observation": observation}
        earlier = () if self._stacks is None else (self._stacks,)
        self._stacks = nest.map_structure(push, nest.get_field(step, self._field), *earlier)
        step = nest.set_field(step, self._field, self._stacks)
        return self.policy(step["observation"], is_first, env_ids)
