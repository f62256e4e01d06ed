"""Vector records: adds, samples, priorities, a learner's round, and shared buffers."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import torchrl_peer
from benchmarks.contenders import (
    Alfbuf,
    AlfbufFromTensors,
    AlfbufThreeStep,
    BareCopy,
    ByHand,
    Cpprb,
    Sb3,
    Tianshou,
)
from benchmarks.records import Setting
from benchmarks.timing import BY_HAND, COPY, OURS, Row, Run, against_fastest, timer

STEPS, QUICK_STEPS = 2**20, 2**17


class Workload(NamedTuple):
    name: str
    method: str
    target: float
    envs: int = 16
    prioritized: bool = False
    shared: bool = False
    ours: type[Alfbuf] = Alfbuf


WORKLOADS = [
    Workload("add, 1 env", "add", 2, envs=1),
    Workload("add, 16 envs", "add", 2),
    Workload("add, 16 envs, alfbuf from tensors", "add", 1, ours=AlfbufFromTensors),
    Workload("sample 256", "sample", 4),
    Workload("prioritized: add, 16 envs", "add", 10, prioritized=True),
    Workload("prioritized: sample 256 and update", "sample", 4, prioritized=True),
    Workload("learner's round", "round", 4, prioritized=True),
    Workload(
        "learner's round, alfbuf with 3-step returns",
        "round",
        2,
        prioritized=True,
        ours=AlfbufThreeStep,
    ),
    Workload("shared: add, 16 envs", "add", 10, shared=True),
    Workload("shared, prioritized: sample and update", "sample", 25, prioritized=True, shared=True),
]


def others(setting: Setting) -> dict[str, Any]:
    """Those that have this kind of buffer."""
    if setting.shared:
        return {"cpprb": Cpprb, COPY: BareCopy}
    plain_only = {} if setting.prioritized else {"SB3": Sb3}
    return {"cpprb": Cpprb, **plain_only, "Tianshou": Tianshou, BY_HAND: ByHand, COPY: BareCopy}


def rows(run: Run) -> Iterator[Row]:
    steps = QUICK_STEPS if run.quick else STEPS
    wanted = [workload for workload in WORKLOADS if run.wants(workload.name)]
    with torchrl_peer.connect(run) as torchrl:
        for setting, group in itertools.groupby(
            wanted, lambda w: Setting(steps, w.envs, w.prioritized, w.shared)
        ):
            build = functools.cache(lambda kind, setting=setting: kind(setting))
            for workload in group:
                measures = {
                    name: timer(getattr(build(kind), workload.method), run.seconds)
                    for name, kind in {OURS: workload.ours, **others(setting)}.items()
                }
                if torchrl and not setting.shared:
                    measures["TorchRL"] = torchrl(setting, workload.method)
                samples = run.interleave(measures)
                yield against_fastest("vectors", workload.name, samples, workload.target)
