"""Behaviour cloning with action chunks, in epochs, judged on episodes that were held out."""

import numpy as np
import torch
from torch import nn

from alfbuf import ReplayBuffer, spec_like
from alfbuf.replay import Chunk

HORIZON = 8
EPOCHS = 12


def demonstration(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """An expert steers a point to the origin, along a spiral."""
    place = rng.uniform(-1, 1, 2)
    places = []
    moves = []
    while not places or np.hypot(*place) > 0.05:
        places.append(place)
        moves.append(place @ [[-0.5, 1], [-1, -0.5]])
        place = place + 0.2 * moves[-1]
    is_last = np.arange(len(places)) == len(places) - 1
    steps = {"observation": np.float32(places), "action": np.float32(moves)}
    return steps | {"terminated": is_last, "truncated": np.zeros_like(is_last)}


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    demonstrations = [demonstration(rng) for _ in range(100)]
    spec = spec_like({name: leaf[0] for name, leaf in demonstrations[0].items()})
    transforms = [Chunk("observation", [-1, 0]), Chunk("action", range(HORIZON))]
    buffer = ReplayBuffer(spec, 1, 10_000, episodes="no_final", transforms=transforms)
    for steps in demonstrations:
        buffer.add_episode(steps)

    episodes = buffer.list_episodes()
    is_held_out = torch.rand(len(episodes.begins)) < 0.2
    training = episodes.select(~is_held_out)
    held_out = episodes.select(is_held_out)
    layers = nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2 * HORIZON)
    policy = nn.Sequential(nn.Flatten(), *layers, nn.Unflatten(1, (HORIZON, 2)))
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)

    def errors_on(batch: dict) -> torch.Tensor:
        errors = (policy(batch["observation"]) - batch["action"]).square().mean(-1)
        return errors[~batch["is_pad"]["action"]]

    losses = []
    for epoch in range(EPOCHS):
        for batch, _ in buffer.batches(64, episodes=training):
            optimizer.zero_grad()
            errors_on(batch).mean().backward()
            optimizer.step()
        with torch.no_grad():
            errors = [errors_on(batch) for batch, _ in buffer.batches(256, episodes=held_out)]
        losses.append(torch.cat(errors).mean().item())
        print(f"epoch {epoch + 1}: the error on held-out episodes is {losses[-1]:.5f}")
    assert losses[-1] < losses[0] / 10


if __name__ == "__main__":
    main()
