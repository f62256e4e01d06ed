"""Records two cameras into a folder, is killed, resumes, and exports a LeRobot dataset.

The robot is a square that two cameras watch. Nothing is saved or closed: each step is in the folder
once its `add` has returned. It needs the extra "lerobot".
"""

import multiprocessing
import tempfile
import time
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import numpy as np

import alfbuf
from alfbuf import CompressedSpec, ReplayBuffer, TensorSpec, TextSpec
from alfbuf.data import to_lerobot

FPS = 30
EPISODE_STEPS = 20
CAMERA = CompressedSpec(TensorSpec((96, 128, 3), "uint8"), "h264")
STEP = {
    "observation": {"images": {"top": CAMERA, "wrist": CAMERA}, "state": TensorSpec((2,))},
    "action": TensorSpec((2,)),
    "task": TextSpec(),
    "terminated": TensorSpec((), "bool"),
    "truncated": TensorSpec((), "bool"),
}


def picture(place: np.ndarray) -> np.ndarray:
    image = np.full((96, 128, 3), 60, np.uint8)
    top, left = place.astype(int)
    image[top : top + 16, left : left + 16] = (230, 120, 30)
    return image


def record(folder: Path, episodes: int, steps_added: Synchronized) -> None:
    """Makes the folder, or goes on in it. After a kill, the next step begins a new episode."""
    buffer = ReplayBuffer(STEP, 1, max_length=None, episodes="no_final", path=folder)
    buffer.metadata.update(fps=FPS, robot_type="square")
    rng = np.random.default_rng()
    for _ in range(episodes):
        place = np.array([40.0, 40.0])
        for step in range(1, EPISODE_STEPS + 1):
            action = rng.uniform(-2, 2, size=2)
            images = {"top": picture(place), "wrist": picture(place[::-1])}
            buffer.add(
                {
                    "observation": {"images": images, "state": place},
                    "action": action,
                    "task": "wander about",
                    "terminated": False,
                    "truncated": step == EPISODE_STEPS,
                }
            )
            steps_added.value += 1
            place = place + action
            time.sleep(1 / FPS)


def main(home: Path) -> None:
    folder = home / "recording"
    steps_added = multiprocessing.Value("q", 0, lock=False)
    recorder = multiprocessing.Process(target=record, args=(folder, 1000, steps_added))
    recorder.start()
    while steps_added.value < 30 and recorder.is_alive():
        time.sleep(0.01)
    recorder.kill()
    recorder.join()
    kept = len(alfbuf.load(folder))
    print(f"killed after {steps_added.value} steps; the folder has {kept}")
    assert kept >= steps_added.value >= 30

    record(folder, 1, steps_added)
    buffer = alfbuf.load(folder)
    episodes = buffer.list_episodes()
    print(f"episodes of {episodes.lengths.tolist()} steps; cut off: {episodes.is_cut.tolist()}")

    complete = episodes.select(episodes.is_closed & ~episodes.is_cut)
    dataset = to_lerobot(buffer, home / "dataset", episodes=complete)
    for file in sorted(dataset.rglob("*.*")):
        if file.is_file():
            print(f"{file.stat().st_size:>7,} bytes  {file.relative_to(dataset)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        main(Path(home))
