"""One process writes camera frames to a replay buffer while another trains a network on them.

Each frame shows a bright square, and the network learns where it is. The limiter holds the two
processes to 8 samples for each frame, whichever of them is faster.
"""

import numpy as np
import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import SamplesPerInsert

SIDE = 24
SQUARE = 4
CAMERAS = 4
BATCH = 32
UPDATES = 200
FRAME = {"image": TensorSpec((1, SIDE, SIDE), torch.uint8), "place": TensorSpec((2,))}


def train(buffer: ReplayBuffer) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Conv2d(1, 8, kernel_size=4, stride=4),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Linear(8 * (SIDE // 4) ** 2, 2),
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=0.005)
    for update in range(UPDATES + 1):
        batch, _ = buffer.get_batch(BATCH, timeout=120)
        loss = torch.nn.functional.mse_loss(network(batch["image"] / 255), batch["place"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 50 == 0:
            print(f"update {update}: loss {loss.item():.4f}, {len(buffer)} frames stored")


def film(rng: np.random.Generator) -> dict[str, np.ndarray]:
    images = rng.integers(32, size=(CAMERAS, 1, SIDE, SIDE), dtype=np.uint8)
    corners = rng.integers(SIDE - SQUARE, size=(CAMERAS, 2))
    for image, (top, left) in zip(images, corners, strict=True):
        image[0, top : top + SQUARE, left : left + SQUARE] = 255
    return {"image": images, "place": corners / SIDE}


def main() -> None:
    limiter = SamplesPerInsert(ratio=8, min_size=100, tolerance=4 * BATCH)
    buffer = ReplayBuffer(FRAME, CAMERAS, 1000, limiter=limiter, allow_multiprocess=True)
    spawn = torch.multiprocessing.get_context("spawn")
    trainer = spawn.Process(target=train, args=(buffer,), daemon=True)
    trainer.start()

    rng = np.random.default_rng(0)
    while trainer.is_alive():
        try:
            buffer.add_batch(film(rng), timeout=0.2)
        except TimeoutError:
            continue  # the trainer is starting, behind, or done
    raise SystemExit(trainer.exitcode)


if __name__ == "__main__":
    main()
