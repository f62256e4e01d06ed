"""What each call would launch on a GPU and read back from it, counted without one.

Calls are counted on the device "meta", where alfbuf takes the same paths as on a GPU. They are
timed on the host, at so small a size that a call's time is its dispatch.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from alfbuf import ReplayBuffer, nest, spec_like
from alfbuf.replay import EpisodeReturn, Hindsight, Normalize, NStep, Prioritized
from benchmarks.engines import kernels
from benchmarks.gpu_peer import ByHand
from benchmarks.records import ALPHA, BETA, GAMMA
from benchmarks.timing import MICROSECONDS, OURS, Call, Row, Run, row

ENVS = 8
LENGTH = 100
EPISODE = 20
BATCH = 64
STEPS = 3
WARM_UP = 3
CALLS_A_TURN = 20
THEIRS = "torch by hand"


class Counts(NamedTuple):
    operations: int
    read_backs: int


class _Operations(TorchDispatchMode):
    """Counts the operations that are no views, and those for which the host has to wait."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0
        self.read_backs = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += not function.is_view
        self.read_backs += _waits_for_values(function, args)
        return function(*args, **(kwargs or {}))


def _waits_for_values(function: Any, args: Any) -> bool:
    if function is torch.ops.aten.index.Tensor:  # Its shape depends only on a mask's values.
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
    )


class _Conversions(TorchFunctionMode):
    """Counts the read-backs that are no operation when the tensor is on the host already."""

    FUNCTIONS = ("numpy", "tolist", "__array__")

    def __init__(self) -> None:
        super().__init__()
        self.read_backs = 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.read_backs += getattr(function, "__name__", None) in self.FUNCTIONS
        return function(*args, **(kwargs or {}))


def count(call: Call) -> Counts:
    with _Conversions() as conversions, _Operations() as seen:
        call()
    return Counts(seen.operations, seen.read_backs + conversions.read_backs)


class Case(NamedTuple):
    """A call, and what comes before it each time, which is neither counted nor timed."""

    call: Call
    prepare: Call = lambda: None

    def counts(self) -> Counts:
        for _ in range(WARM_UP):
            self.prepare()
            self.call()
        self.prepare()
        return count(self.call)

    def microseconds(self) -> float:
        times = []
        for _ in range(CALLS_A_TURN):
            self.prepare()
            began = time.perf_counter()
            self.call()
            times.append(time.perf_counter() - began)
        return 1e6 * statistics.median(times)


def random_steps(device: str, has_goals: bool = False) -> dict[str, Any]:
    """Five fields, ``[ENVS, LENGTH, ...]``. Each env's episodes end at steps of their own."""
    uniform = functools.partial(torch.rand, ENVS, LENGTH)
    goals = {"achieved_goal": uniform(3), "desired_goal": uniform(3)}
    clocks = torch.arange(ENVS)[:, None] + torch.arange(LENGTH)
    steps = {
        "observation": goals if has_goals else uniform(8),
        "action": uniform(2),
        "reward": uniform(),
        "terminated": torch.zeros(ENVS, LENGTH, dtype=torch.bool),
        "truncated": clocks % EPISODE == EPISODE - 1,
    }
    return nest.map_structure(lambda leaf: leaf.to(device), steps)


class Loop:
    """The calls of a training loop, on a full buffer. Subclasses give `add` and `sample`."""

    def __init__(self, steps: dict[str, Any]) -> None:
        self.steps = [
            nest.map_structure(lambda leaf, index=index: leaf[:, index].contiguous(), steps)
            for index in range(LENGTH)
        ]
        self.added = 0
        self.errors = torch.rand(BATCH, device=steps["reward"].device) + 0.01

    add: Call
    sample: Call

    def next_step(self) -> dict[str, Any]:
        self.added += 1
        return self.steps[self.added % LENGTH]

    def add_and_sample(self) -> None:
        self.add()
        self.sample()


class Alfbuf(Loop):
    def __init__(self, device: str, has_goals: bool = False, **parts: Any) -> None:
        super().__init__(random_steps(device, has_goals))
        spec = spec_like(nest.map_structure(lambda leaf: leaf[0], self.steps[0]))
        with kernels("plain"):
            self.buffer = ReplayBuffer(spec, ENVS, LENGTH, device=device, sync=False, **parts)
        self.options = {}
        if parts.get("episodes") == "same_step":
            self.options = {"final_observation": self.steps[0]["observation"]}
        for _ in range(LENGTH):
            self.add()

    def add(self) -> None:
        self.buffer.add_batch(self.next_step(), **self.options)

    def sample(self) -> None:
        self.batch, self.info = self.buffer.get_batch(BATCH)

    def read_info(self) -> Any:
        return self.info.env_ids, self.info.positions, self.info.importance_weights

    def draw_handles(self) -> None:
        self.add_and_sample()
        *self.handles, _ = self.read_info()

    def update(self) -> None:
        self.buffer.update_priority(*self.handles, self.errors)


class Peer(Loop):
    """With returns, it stores each next observation too, as a sixth field."""

    def __init__(self, device: str, return_steps: int = STEPS, is_prioritized: bool = True) -> None:
        steps = random_steps(device)
        if return_steps > 1:
            steps["next_observation"] = steps["observation"].roll(-1, 1)
        super().__init__(steps)
        self.buffer = ByHand(steps)
        self.return_steps = return_steps
        self.is_prioritized = is_prioritized

    def add(self) -> None:
        self.buffer.add(self.next_step(), self.is_prioritized)

    def sample(self) -> None:
        if self.is_prioritized:
            self.batch, self.rows, _ = self.buffer.sample_by_priority(BATCH, self.return_steps)
        else:
            self.batch = self.buffer.sample(BATCH, self.return_steps)

    def draw_handles(self) -> None:
        self.add_and_sample()
        self.handles = [self.rows]

    def update(self) -> None:
        self.buffer.update(*self.handles, self.errors)


def prioritized(device: str, layout: str = "no_final") -> Alfbuf:
    selector = Prioritized(ALPHA, BETA)
    return Alfbuf(device, episodes=layout, selector=selector, transforms=[NStep(STEPS, GAMMA)])


def uniform(device: str) -> Alfbuf:
    return Alfbuf(device, episodes="no_final", transforms=[NStep(STEPS, GAMMA)])


def normalized(device: str) -> Alfbuf:
    return Alfbuf(device, episodes="no_final", transforms=[Normalize(), NStep(STEPS, GAMMA)])


def relabelled_returns(device: str) -> Alfbuf:
    hindsight = Hindsight(lambda achieved, _: achieved[:, 0], terminated_fn="keep")
    transforms = [hindsight, EpisodeReturn(GAMMA)]
    return Alfbuf(device, has_goals=True, episodes="same_step", transforms=transforms)


def adding(loop: Loop) -> Case:
    return Case(loop.add, loop.sample)


def sampling(loop: Loop) -> Case:
    return Case(loop.sample, loop.add)


def reading_info(loop: Alfbuf) -> Case:
    return Case(loop.read_info, loop.add_and_sample)


def updating(loop: Alfbuf | Peer) -> Case:
    return Case(loop.update, loop.draw_handles)


def updating_copies(loop: Alfbuf | Peer) -> Case:
    def prepare() -> None:
        loop.draw_handles()
        loop.handles = [handle.clone() for handle in loop.handles]

    return Case(loop.update, prepare)


class Workload(NamedTuple):
    """Each side is made from a device. `theirs` is None where it has no such call."""

    name: str
    case: Callable[[Any], Case]
    ours: Callable[[str], Loop]
    theirs: Callable[[str], Loop] | None = None
    most_operations: int | None = None


same_step = functools.partial(prioritized, layout="same_step")
uniform_peer = functools.partial(Peer, is_prioritized=False)
plain_peer = functools.partial(uniform_peer, return_steps=1)
WORKLOADS = [
    Workload("add, no_final", adding, prioritized, Peer, 20),
    Workload("add, same_step, with final_observation", adding, same_step, Peer, 30),
    Workload("3-step sample, prioritized", sampling, prioritized, Peer, 50),
    Workload("update_priority of the batch just drawn", updating, prioritized, Peer, 12),
    Workload("env_ids, positions and importance_weights", reading_info, prioritized),
    Workload("update_priority with other handles", updating_copies, prioritized, Peer),
    Workload("sample, no episodes", sampling, Alfbuf, plain_peer),
    Workload("3-step sample, uniform", sampling, uniform, uniform_peer),
    Workload("add, with Normalize", adding, normalized),
    Workload("3-step sample, uniform, with Normalize", sampling, normalized),
    Workload("sample, with EpisodeReturn after Hindsight", sampling, relabelled_returns),
]


def counts_of(workload: Workload, build: Callable[[str], Loop]) -> Counts:
    """On "meta" there is no value to read back, so a call that tries is counted on the host."""
    try:
        return workload.case(build("meta")).counts()
    except (RuntimeError, TypeError):
        counts = workload.case(build("cpu")).counts()
        if not counts.read_backs:
            raise
        return counts


def workload_rows(run: Run, workload: Workload) -> Iterator[Row]:
    name = workload.name
    sides = {OURS: workload.ours}
    if workload.theirs:
        sides[THEIRS] = workload.theirs
    counts = {column: counts_of(workload, build) for column, build in sides.items()}
    cases = {column: workload.case(build("cpu")) for column, build in sides.items()}
    operations = {column: [each.operations] for column, each in counts.items()}
    yield row("operations", name, "operations", operations, at_most=workload.most_operations)
    read_backs = {column: [each.read_backs] for column, each in counts.items()}
    most_read_backs = 0 if workload.most_operations else None
    yield row("read_backs", name, "read-backs", read_backs, at_most=most_read_backs)
    times = run.interleave({column: case.microseconds for column, case in cases.items()})
    yield row("times", name, MICROSECONDS, times, (OURS, THEIRS) if workload.theirs else None)


def rows(run: Run) -> Iterator[Row]:
    for workload in WORKLOADS:
        if run.wants(workload.name):
            yield from workload_rows(run, workload)
