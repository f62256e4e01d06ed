"""Hindsight relabelling, in one process, of episodes that other processes write.

Two players flip bits at random and seldom reach their goal. The learner reads their episodes as if
the states that they did reach had been the goals, and so learns to reach any.
"""

import multiprocessing

import numpy as np
import torch
from torch import nn

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import Hindsight, NStep

BITS = 8
PLAYERS = 2


def reached(achieved: torch.Tensor, desired: torch.Tensor) -> torch.Tensor:
    return (achieved == desired).all(-1)


def play(buffer: ReplayBuffer, env_id: int) -> None:
    rng = np.random.default_rng(env_id)
    for _ in range(300):
        bits, goal = rng.choice([-1, 1], (2, BITS))
        for t in range(BITS):
            action = rng.integers(BITS)
            before = bits.copy()
            bits[action] *= -1
            success = (bits == goal).all()
            step = {
                "observation": {"achieved_goal": before, "desired_goal": goal},
                "action": action,
            }
            step |= {"reward": success, "terminated": success, "truncated": t == BITS - 1}
            after = {"achieved_goal": bits, "desired_goal": goal}  # read only at an ending
            buffer.add(step, env_id, final_observation=after)
            if success:
                break


def main() -> None:
    torch.manual_seed(0)
    state = TensorSpec((BITS,))
    flag = TensorSpec((), torch.bool)
    spec = {
        "observation": {"achieved_goal": state, "desired_goal": state},
        "action": TensorSpec((), torch.int64),
        "reward": TensorSpec(()),
        "terminated": flag,
        "truncated": flag,
    }
    buffer = ReplayBuffer(
        spec,
        num_environments=PLAYERS,  # a ring each, so that their episodes never interleave
        max_length=3000,
        episodes="same_step",
        # Success ends an episode, so a new goal needs a new flag as well as a new reward.
        transforms=[Hindsight(reached, "future", terminated_fn=reached), NStep(1, gamma=0.8)],
        allow_multiprocess=True,
    )
    players = [multiprocessing.Process(target=play, args=(buffer, i)) for i in range(PLAYERS)]
    for player in players:
        player.start()

    network = nn.Sequential(nn.Linear(2 * BITS, 128), nn.ReLU(), nn.Linear(128, BITS))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)

    def q(observation: dict[str, torch.Tensor]) -> torch.Tensor:
        return network(torch.cat([observation["achieved_goal"], observation["desired_goal"]], -1))

    for _ in range(400):
        batch, _ = buffer.get_batch(256, timeout=60)  # waits for the first closed episode
        with torch.no_grad():
            best = q(batch["next_observation"]).amax(-1).clamp(0, 1)
        taken = q(batch["observation"]).gather(1, batch["action"][:, None])[:, 0]
        loss = nn.functional.mse_loss(taken, batch["reward"] + batch["discount"] * best)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for player in players:
        player.join()

    stored, info = buffer.gather_all()
    print(f"steps with a reward, as stored: {stored['reward'][info.mask].mean():.1%}")
    print(f"steps with a reward, as sampled: {batch['reward'].mean():.1%}")
    bits, goals = torch.randint(2, (2, 200, BITS)) * 2.0 - 1
    solved = reached(bits, goals)
    for _ in range(BITS):
        actions = q({"achieved_goal": bits, "desired_goal": goals}).argmax(-1)
        bits[torch.arange(200), actions] *= -1
        solved |= reached(bits, goals)
    print(f"new goals that the learner reaches: {solved.float().mean():.0%}")


if __name__ == "__main__":
    main()
