"""TorchRL, in a process and a virtual environment of its own, taking its turns on request.

Its prioritized sampler loads only beside the torch release that it was built for.
"""

import contextlib
import importlib.metadata
import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import records
from benchmarks.records import ALPHA, BETA, WINDOW_LENGTH, WINDOWS, Contender, Setting
from benchmarks.timing import Measure, Run, timer

ROOT = Path(__file__).parent.parent
PYTHON = ROOT / ".venv-torchrl" / "bin" / "python"


class TorchRL(Contender):
    takes_tensors = True

    def __init__(self, setting: Setting) -> None:
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, SliceSampler

        super().__init__(setting)
        steps = setting.steps
        self.envs = setting.envs
        self.TensorDict = TensorDict
        sampler = PrioritizedSampler(steps, ALPHA, BETA) if setting.prioritized else None
        if setting.windows:
            self.batch = WINDOWS * WINDOW_LENGTH
            sampler = SliceSampler(slice_len=WINDOW_LENGTH, end_key="done", cache_values=True)
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(steps), sampler=sampler)
        data = records.as_tensors(records.random_records(steps))
        rows = self.buffer.extend(TensorDict(data._asdict(), [steps]))
        if setting.prioritized:
            self.buffer.update_priority(rows, torch.from_numpy(records.random_priorities(steps)))

    def add(self) -> None:
        self.buffer.extend(self.TensorDict(next(self.steps)._asdict(), [self.envs]))

    def sample(self) -> Any:
        if not self.prioritized:
            return self.buffer.sample(self.batch)
        batch, info = self.buffer.sample(self.batch, return_info=True)
        self.buffer.update_priority(info["index"], next(self.errors))
        return batch, info


class Frames(NamedTuple):
    """Frames in a .npy file, from which to sample pairs of stacks."""

    file: str
    batch: int
    stack: int


class CompressedFrames:
    """Each frame is stored once, and a sample fetches the frames of both its stacks once."""

    def __init__(self, setting: Frames) -> None:
        from torchrl.data import CompressedListStorage

        self.setting = setting
        self.frames = torch.from_numpy(np.load(setting.file))
        self.storage = CompressedListStorage(len(self.frames))
        for index, frame in enumerate(self.frames):
            self.storage.set(index, frame)

    def ratio(self) -> float:
        return float(self.frames.nbytes / self.storage.bytes())

    def sample(self) -> Any:
        _, batch, stack = self.setting
        rows = torch.randint(len(self.frames) - stack, (batch, 1)) + torch.arange(stack + 1)
        frames = torch.stack(self.storage.get(rows.ravel().tolist())).unflatten(0, rows.shape)
        return frames[:, :-1], frames[:, 1:]


@contextlib.contextmanager
def connect(run: Run, needed: bool = True) -> Iterator[Callable[[Any, str], Measure] | None]:
    """Gives a function from a setting and a method's name to its measure, or None."""
    if not needed:
        yield None
        return
    if not PYTHON.exists():
        run.notes.append("TorchRL is left out, because there is no .venv-torchrl.")
        yield None
        return
    ours, theirs = multiprocessing.Pipe()
    command = [str(PYTHON), "-m", __name__, str(theirs.fileno())]

    def ask(*request: Any) -> float:
        ours.send(request)
        return float(ours.recv())

    with subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        run.versions |= ours.recv()
        yield lambda setting, method: lambda: ask(setting, method, run.seconds)


def serve(connection: Connection) -> None:
    import torchrl

    torchrl.logger.setLevel("WARNING")
    torch.set_num_threads(1)
    version = importlib.metadata.version
    connection.send({"torchrl": version("torchrl"), "torch under torchrl": version("torch")})
    held = None
    timers = dict[str, Measure]()
    with contextlib.suppress(EOFError):
        while True:
            setting, method, seconds = connection.recv()
            if setting != held:
                kind: Any = TorchRL if isinstance(setting, Setting) else CompressedFrames
                held = setting
                contender = kind(setting)
                timers = {}
            if method not in timers:
                call = getattr(contender, method)
                timers[method] = call if method == "ratio" else timer(call, seconds)
            connection.send(timers[method]())


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
