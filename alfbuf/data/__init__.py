"""The public names for feeding a learner, and for importing and exporting datasets.

`alfbuf.data.sb3` is imported by its own name, since it needs Stable-Baselines3.
"""

from alfbuf.data.old_pickles import register_old_modules
from alfbuf.datasets.exporting import add_lerobot_meta, to_lerobot, to_minari
from alfbuf.datasets.importing import (
    from_arrays,
    from_hdf5,
    from_lerobot,
    from_minari,
    from_rlds,
    from_zarr,
)
from alfbuf.feeding.dataset import BatchDataset
from alfbuf.feeding.mixing import mix
from alfbuf.feeding.operators import compilable
from alfbuf.feeding.packing import Packed, pack
from alfbuf.feeding.prefetching import prefetch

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

register_old_modules()
