"""Feeding a learner: prefetching, mixing, packing, DataLoader, compiled code, and offline data.

`alfbuf.data.sb3` is imported by its own name, since it needs Stable-Baselines3.
"""

from alfbuf.data.dataset import BatchDataset
from alfbuf.data.exporters.functions import add_lerobot_meta, to_lerobot
from alfbuf.data.importers.functions import (
    from_arrays,
    from_hdf5,
    from_lerobot,
    from_rlds,
    from_zarr,
)
from alfbuf.data.mixing import mix
from alfbuf.data.offline import from_minari, to_minari
from alfbuf.data.operators import compilable
from alfbuf.data.packing import Packed, pack
from alfbuf.data.prefetching import prefetch

__all__ = [
    "BatchDataset",
    "Packed",
    "add_lerobot_meta",
    "compilable",
    "from_arrays",
    "from_hdf5",
    "from_lerobot",
    "from_minari",
    "from_rlds",
    "from_zarr",
    "mix",
    "pack",
    "prefetch",
    "to_lerobot",
    "to_minari",
]
