"""Wrappers that transform a policy's observations as the buffer transforms the agent's."""

import torch
from torch import nn

from alfbuf import nest
from alfbuf.errors import InvalidValueError
from alfbuf.experiments.agents.agent import PolicyOutput
from alfbuf.nest.structure import Nest
from alfbuf.replay import Scaler


class Scaling(nn.Module):
    """Scales each observation as `Normalize` does, and passes it to `policy`."""

    def __init__(self, policy: nn.Module, scaler: Scaler) -> None:
        super().__init__()
        self.policy = policy
        self.scaler = scaler

    def forward(
        self, observation: Nest, is_first: torch.Tensor, env_ids: torch.Tensor
    ) -> PolicyOutput:
        scaled = self.scaler({"observation": observation})["observation"]
        output: PolicyOutput = self.policy(scaled, is_first, env_ids)
        return output


class Stacking(nn.Module):
    """Stacks the last `size` frames of `field` as `FrameStack` does, and passes them to `policy`.

    It remembers the frames by their place in the batch, so each call must be for the same envs.
    """

    def __init__(self, policy: nn.Module, field: str, size: int) -> None:
        super().__init__()
        self.policy = policy
        self._field = field
        self._size = size
        self._stacks: Nest = None  # Its leaves are ``[B, size, ...]``, with the newest frame last.

    def forward(
        self, observation: Nest, is_first: torch.Tensor, env_ids: torch.Tensor
    ) -> PolicyOutput:
        def push(frames: torch.Tensor, old_stacks: torch.Tensor) -> torch.Tensor:
            stacks = self._filled_with(frames)
            if len(old_stacks) == len(frames):
                stacks[~is_first, :-1] = old_stacks[~is_first, 1:]
            elif not is_first.all():
                raise InvalidValueError(
                    f"this policy holds the frames of {len(old_stacks)} envs, and got "
                    f"{len(frames)}: pass is_first=True to begin with other envs"
                )
            return stacks

        step = {"observation": observation}
        new_frames = nest.get_field(step, self._field)
        if self._stacks is None:
            self._stacks = nest.map_structure(self._filled_with, new_frames)
        else:
            self._stacks = nest.map_structure(push, new_frames, self._stacks)
        step = nest.set_field(step, self._field, self._stacks)
        output: PolicyOutput = self.policy(step["observation"], is_first, env_ids)
        return output

    def _filled_with(self, frames: torch.Tensor) -> torch.Tensor:
        """Returns stacks ``[B, size, ...]`` that repeat `frames`, as at an episode's start."""
        return frames[:, None].repeat_interleave(self._size, 1)
