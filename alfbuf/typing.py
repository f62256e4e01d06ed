"""Types that the signatures of several packages share."""

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

# Env ids, positions or indices, as a caller may give them: one, or an array of any shape.
Integers: TypeAlias = (
    int | np.integer | npt.NDArray[np.integer] | torch.Tensor | Sequence["Integers"]
)

# Real numbers, such as priorities, as a caller may give them.
Numbers: TypeAlias = float | np.number | npt.NDArray[np.number] | torch.Tensor | Sequence["Numbers"]

# A value that `json.dumps` takes.
Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None

Device: TypeAlias = torch.device | str
PathLike: TypeAlias = str | os.PathLike[str]
