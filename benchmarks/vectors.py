"""Vector records: adds, samples, priorities, a learner's round, and shared buffers."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import torchrl_peer
from benchmarks.contenders import (
    Alfbuf,
    AlfbufFromTensors,
    AlfbufRealRun,
    AlfbufSameStep,
    AlfbufThreeStep,
    BareCopy,
    ByHand,
    Cpprb,
    Sb3,
    Tianshou,
)
from benchmarks.records import BATCH, Contender, Setting
from benchmarks.timing import BY_HAND, COPY, OURS, Row, Run, against_fastest, timer

STEPS = 2**20
QUICK_STEPS = 2**17


class Workload(NamedTuple):
    name: str
    method: str
    target: float
    envs: int = 16
    prioritized: bool = False
    shared: bool = False
    ours: type[Contender] = Alfbuf
    batch: int = BATCH

    def setting(self, steps: int) -> Setting:
        return Setting(steps, self.envs, self.prioritized, self.shared, batch=self.batch)

    @property
    def is_same_step(self) -> bool:
        return issubclass(self.ours, AlfbufSameStep)

    @property
    def has_torchrl(self) -> bool:
        return not (self.shared or self.is_same_step)


WORKLOADS = [
    Workload("add, 1 env", "add", 2, envs=1),
    Workload("add, 16 envs", "add", 2.5),
    Workload("add, 16 envs, alfbuf from tensors", "add", 2, ours=AlfbufFromTensors),
    Workload("sample 256", "sample", 6),
    Workload("prioritized: add, 16 envs", "add", 10, prioritized=True),
    Workload("prioritized: sample 256 and update", "sample", 4, prioritized=True),
    Workload("learner's round", "round", 6, prioritized=True),
    Workload(
        "learner's round, alfbuf with 3-step returns",
        "round",
        4,
        prioritized=True,
        ours=AlfbufThreeStep,
    ),
    Workload("shared: add, 16 envs", "add", 10, shared=True),
    Workload("shared, prioritized: sample and update", "sample", 35, prioritized=True, shared=True),
    Workload("shared: learner's round", "round", 35, prioritized=True, shared=True),
    Workload(
        "shared: learner's round, alfbuf with 3-step returns",
        "round",
        35,
        prioritized=True,
        shared=True,
        ours=AlfbufThreeStep,
    ),
    Workload(
        "add as a real run makes it", "add", 1, prioritized=True, shared=True, ours=AlfbufRealRun
    ),
    Workload("same_step: add, 4,096 envs", "add", 1, envs=4096, ours=AlfbufSameStep, batch=8192),
    Workload(
        "same_step: add 4,096 envs, 3-step sample 8,192",
        "round",
        3,
        envs=4096,
        ours=AlfbufSameStep,
        batch=8192,
    ),
]


def others(workload: Workload) -> dict[str, Any]:
    """Those that have this kind of buffer. For ``"same_step"``, SB3's plain one is the measure."""
    if workload.is_same_step:
        return {"SB3": Sb3, COPY: BareCopy}
    if workload.shared:
        return {"cpprb": Cpprb, COPY: BareCopy}
    plain_only = {} if workload.prioritized else {"SB3": Sb3}
    return {"cpprb": Cpprb, **plain_only, "Tianshou": Tianshou, BY_HAND: ByHand, COPY: BareCopy}


def rows(run: Run) -> Iterator[Row]:
    steps = QUICK_STEPS if run.quick else STEPS
    wanted = [workload for workload in WORKLOADS if run.wants(workload.name)]
    with torchrl_peer.connect(run, any(workload.has_torchrl for workload in wanted)) as torchrl:
        for setting, group in itertools.groupby(wanted, lambda workload: workload.setting(steps)):
            build = functools.cache(lambda kind, setting=setting: kind(setting))
            for workload in group:
                measures = {
                    name: timer(getattr(build(kind), workload.method), run.seconds)
                    for name, kind in {OURS: workload.ours, **others(workload)}.items()
                }
                if torchrl and workload.has_torchrl:
                    measures["TorchRL"] = torchrl(setting, workload.method)
                samples = run.interleave(measures)
                yield against_fastest("vectors", workload.name, samples, workload.target)
