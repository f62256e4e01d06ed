"""An env step, an add, a sample, a learning step and a priority update, as one CUDA graph.

The task is to walk right along a corridor. Without a GPU, the same function runs eagerly.
"""

import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import NStep, Prioritized

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENVS = 256
CELLS = 6
LIMIT = 30
GAMMA = 0.8
ROUNDS = 300


def main() -> None:
    torch.manual_seed(0)
    number = TensorSpec((), torch.int64)
    flag = TensorSpec((), torch.bool)
    spec = {"observation": number, "action": number, "reward": TensorSpec(())}
    spec |= {"terminated": flag, "truncated": flag}
    parts = {"episodes": "same_step", "selector": Prioritized(), "transforms": [NStep(1, GAMMA)]}
    buffer = ReplayBuffer(spec, ENVS, 64, device=DEVICE, sync=False, **parts)
    cell, time = torch.zeros(2, ENVS, dtype=torch.int64, device=DEVICE)
    values = torch.zeros(CELLS, 2, device=DEVICE)

    def act() -> None:
        action = torch.randint(2, (ENVS,), device=DEVICE)
        reached = (cell + 2 * action - 1).clamp(min=0)
        terminated = reached == CELLS - 1
        truncated = time == LIMIT
        step = {"observation": cell, "action": action, "reward": terminated.float()}
        step |= {"terminated": terminated, "truncated": truncated}
        buffer.add_batch(step, final_observation=reached)
        goes_on = ~(terminated | truncated)
        cell.copy_(reached * goes_on)
        time.copy_((time + 1) * goes_on)

    def round_of_training() -> None:
        act()
        batch, info = buffer.get_batch(1024)
        taken = 2 * batch["observation"] + batch["action"]
        target = batch["reward"] + batch["discount"] * values[batch["next_observation"]].amax(1)
        errors = target - values.view(-1)[taken]
        values.view(-1).index_add_(0, taken, errors * info.importance_weights / 512)
        buffer.update_priority(info.env_ids, info.positions, errors.abs() + 0.05)

    act()
    round_of_training()  # Each kind of batch is prepared by one call outside the graph.
    run = round_of_training
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            round_of_training()
        run = graph.replay
    for count in range(ROUNDS):
        buffer.selector.beta = 0.4 + 0.6 * count / ROUNDS  # which the next replay sees
        run()
    buffer.check()

    wanted = GAMMA ** torch.arange(CELLS - 2, -1, -1, device=DEVICE)
    print(f"going right is worth {values[:-1, 1].cpu().numpy().round(3)}")
    assert (values[:-1, 1] - wanted).abs().max() < 0.02


if __name__ == "__main__":
    main()
