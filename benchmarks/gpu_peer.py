"""A buffer as trainers for GPU simulators write it: torch indexing, with a cursor on the GPU."""

from typing import Any

import torch

from benchmarks.records import ALPHA, BETA, GAMMA


class ByHand:
    """A tensor ``[envs, length, ...]`` for each field. It starts out full, and checks nothing."""

    def __init__(self, steps: dict[str, torch.Tensor]) -> None:
        self.fields = {name: leaf.clone() for name, leaf in steps.items()}
        self.envs, self.length = steps["reward"].shape
        self.device = steps["reward"].device
        self.slot = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.weights = torch.ones(self.envs, self.length, device=self.device)

    def add(self, step: dict[str, torch.Tensor], is_prioritized: bool = False) -> None:
        for name, field in self.fields.items():
            field.index_copy_(1, self.slot, step[name][:, None])
        if is_prioritized:
            self.weights.index_fill_(1, self.slot, 1)
        self.slot.add_(1).remainder_(self.length)

    def sample(self, size: int, steps: int = 1) -> dict[str, Any]:
        envs = torch.randint(self.envs, (size,), device=self.device)
        ages = torch.randint(self.length - steps + 1, (size,), device=self.device)
        return self.read(envs, (self.slot + ages) % self.length, steps)

    def read(self, envs: torch.Tensor, slots: torch.Tensor, steps: int) -> dict[str, Any]:
        if steps == 1:
            return {name: field[envs, slots] for name, field in self.fields.items()}
        ahead = torch.arange(steps, device=self.device)
        rows = envs[:, None], (slots[:, None] + ahead) % self.length
        terminated = self.fields["terminated"][rows]
        ends = (terminated | self.fields["truncated"][rows]).long()
        is_taken = ends.cumsum(1) == ends
        count = is_taken.sum(1)
        batch = {name: self.fields[name][envs, slots] for name in ("observation", "action")}
        return batch | {
            "reward": (self.fields["reward"][rows] * is_taken * GAMMA**ahead).sum(1),
            "discount": GAMMA**count * ~(terminated & is_taken).any(1),
            "next_observation": self.fields["next_observation"][
                envs, (slots + count - 1) % self.length
            ],
        }

    def sample_by_priority(self, size: int, steps: int) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """A batch, its rows and their importance weights."""
        weights = self.weights.view(-1)
        sums = weights.cumsum(0)
        targets = torch.rand(size, device=self.device) * sums[-1]
        rows = torch.searchsorted(sums, targets).clamp_(max=len(sums) - 1)
        importance = (weights[rows].min() / weights[rows]) ** BETA
        return self.read(rows // self.length, rows % self.length, steps), rows, importance

    def update(self, rows: torch.Tensor, errors: torch.Tensor) -> None:
        self.weights.view(-1)[rows] = (errors + 1e-6) ** ALPHA
