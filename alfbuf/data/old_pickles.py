"""Opening the pickles of release 0.1.0 that hold a `mix`, a `BatchDataset` or a `compilable`.

A pickle names each class and function by its module. In that release these were defined in
modules of `alfbuf.data`, and two of the classes stored other attributes than they do now.
Unpickling imports `alfbuf.data` before it looks for such a module, so the old names can be
registered then.
"""

import sys
from types import ModuleType
from typing import Any

import torch

from alfbuf.feeding.dataset import BatchDataset
from alfbuf.feeding.mixing import Mixture, mix
from alfbuf.feeding.operators import Compilable, compilable
from alfbuf.feeding.prefetching import prefetch


class _OldMixture(Mixture):
    """Becomes a `Mixture` when it gets its attributes. Its shares were a NumPy array."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgraded = dict(state)
        upgraded["_buffers"] = upgraded.pop("buffers")
        upgraded["_shares"] = torch.from_numpy(state["_shares"].copy())
        super().__setstate__(upgraded)
        self.__class__ = Mixture  # type: ignore[assignment]


class _OldBatchDataset(BatchDataset):
    """Becomes a `BatchDataset` when it gets its attributes.

    Its workers drew from copies of any buffer that was not shared, as ``static=True`` does now.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_static=True, _worker_flag=None)
        self.__class__ = BatchDataset  # type: ignore[assignment]


_OLD_MODULES: dict[str, dict[str, object]] = {
    "alfbuf.data.dataset": {"BatchDataset": _OldBatchDataset},
    "alfbuf.data.mixing": {"Mixture": _OldMixture, "mix": mix},
    "alfbuf.data.operators": {"Compilable": Compilable, "compilable": compilable},
    "alfbuf.data.prefetching": {"prefetch": prefetch},
}


def register_old_modules() -> None:
    """Makes the names that such pickles use importable."""
    for name, members in _OLD_MODULES.items():
        module = ModuleType(name)
        vars(module).update(members)
        sys.modules[name] = module
