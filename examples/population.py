"""Four Q-learners, trained as one with torch.func.vmap from a single buffer in host memory.

Each member must walk to its own corner of a grid, so another member's data would mislead it.
A rollout carries only cell numbers. `restore` turns them into images as they go into the buffer.
"""

import torch
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vmap

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import NStep

MEMBERS = 4
ENVS_EACH = 8
HORIZON = 16
SIDE = 4
ZOOM = 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GOALS = torch.tensor([[0, 0], [0, SIDE - 1], [SIDE - 1, 0], [SIDE - 1, SIDE - 1]], device=DEVICE)
MOVES = torch.tensor([[-1, 0], [1, 0], [0, -1], [0, 1]], device=DEVICE)


def render(cells):
    """Rows and columns ``[..., 2]`` as images ``[..., 12, 12]``."""
    lit = torch.arange(SIDE * ZOOM, device=cells.device) // ZOOM == cells[..., None]
    return lit[..., 0, :, None] & lit[..., 1, None, :]


def move(cells, actions):
    """Steps every member's envs, ``[MEMBERS, envs]``, and says which reached their goal."""
    cells = (cells + MOVES[actions]).clamp(0, SIDE - 1)
    return cells, (cells == GOALS[:, None]).all(-1)


torch.manual_seed(0)
networks = [
    nn.Sequential(nn.Linear((SIDE * ZOOM) ** 2, 32), nn.ReLU(), nn.Linear(32, 4)).to(DEVICE)
    for _ in range(MEMBERS)
]
weights, _ = stack_module_state(networks)
optimizer = torch.optim.Adam(weights.values(), lr=3e-3)


def q_values(own_weights, images):
    return functional_call(networks[0], own_weights, images.flatten(-2).float())


def greedy(cells):
    return vmap(q_values)(weights, render(cells)).argmax(-1)


def roll_out():
    """Compact steps ``[MEMBERS * ENVS_EACH, HORIZON, ...]``, made on the learner's device."""
    cells = torch.randint(SIDE, (MEMBERS, ENVS_EACH, 2), device=DEVICE)
    steps = []
    members = torch.arange(MEMBERS, device=DEVICE)[:, None].expand(-1, ENVS_EACH)
    for _ in range(HORIZON):
        actions = greedy(cells)
        explores = torch.rand(actions.shape, device=DEVICE) < 0.5
        actions = torch.where(explores, torch.randint_like(actions, 4), actions)
        next_cells, arrived = move(cells, actions)
        steps.append((members, cells, actions, next_cells, arrived))
        cells = torch.where(arrived[..., None], torch.randint_like(cells, SIDE), next_cells)
    return [torch.stack(field, 2).flatten(0, 1) for field in zip(*steps, strict=True)]


def restore(rollout):
    """Whole steps on the host. Only the compact ones leave the device."""
    members, cells, actions, next_cells, arrived = (field.cpu() for field in rollout)
    return {
        "member": members,
        "observation": render(cells),
        "action": actions,
        "reward": arrived,
        "next_observation": render(next_cells),
        "terminated": arrived,
        "truncated": (torch.arange(HORIZON) == HORIZON - 1).expand_as(arrived),
    }


def loss(own_weights, batch):
    taken = q_values(own_weights, batch["observation"]).gather(1, batch["action"][:, None])[:, 0]
    best = q_values(own_weights, batch["next_observation"]).amax(1).detach()
    return (taken - batch["reward"] - batch["discount"] * best).square().mean()


image = TensorSpec((SIDE * ZOOM, SIDE * ZOOM), torch.bool)
integer = TensorSpec((), torch.int64)
flag = TensorSpec((), torch.bool)
spec = {"member": integer, "observation": image, "action": integer, "reward": TensorSpec(())}
buffer = ReplayBuffer(
    spec | {"next_observation": image, "terminated": flag, "truncated": flag},
    num_environments=MEMBERS * ENVS_EACH,
    max_length=256,
    episodes="transitions",
    transforms=[NStep(1, gamma=0.8)],
    output_device=DEVICE,
)

for _ in range(15):
    with torch.no_grad():
        buffer.extend(restore(roll_out()))
    for _ in range(20):
        batch, _ = buffer.get_batch(64, groups=MEMBERS)  # leaves [MEMBERS, 64, ...]
        assert (batch["member"] == torch.arange(MEMBERS, device=DEVICE)[:, None]).all()
        with torch.no_grad():
            for name, gradient in vmap(grad(loss))(weights, batch).items():
                weights[name].grad = gradient
        optimizer.step()

# From every cell, each member now has just enough steps to cross the grid.
axis = torch.arange(SIDE, device=DEVICE)
cells = torch.cartesian_prod(axis, axis).expand(MEMBERS, -1, -1)
has_arrived = (cells == GOALS[:, None]).all(-1)
for _ in range(2 * (SIDE - 1)):
    cells, arrived = move(cells, greedy(cells))
    has_arrived |= arrived
for member, goal in enumerate(GOALS.tolist()):
    count = has_arrived[member].sum()
    print(f"member {member} reaches its own corner {goal} from {count} of {SIDE**2} cells")
assert has_arrived.float().mean(1).min() > 0.9
