"""Importing this lets LeRobot read a buffer's folder, once that has had `add_lerobot_meta`.

It is a package, since LeRobot's ``discover_packages_path`` takes no single module.
"""

from alfbuf.datasets.lerobot_format import STORAGE_FORMAT
from alfbuf.errors import MissingExtraError

try:
    from lerobot.datasets import register_dataset_reader
except ImportError as error:
    raise MissingExtraError(
        f"{error}. This needs a LeRobot that has register_dataset_reader, such as 0.7.1, with its "
        "extra 'dataset'. For an older one, write a dataset with to_lerobot"
    ) from error

register_dataset_reader(STORAGE_FORMAT, "alfbuf.adapters.lerobot_reader")
