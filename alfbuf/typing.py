"""Types that the signatures of several packages share."""

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from typing_extensions import TypeAliasType

_Integers: TypeAlias = (
    int | np.integer | npt.NDArray[np.integer] | torch.Tensor | Sequence["_Integers"]
)
_Numbers: TypeAlias = (
    float | np.number | npt.NDArray[np.number] | torch.Tensor | Sequence["_Numbers"]
)

# The next three are made with `TypeAliasType`, so that `help` shows their names in a signature,
# and not all their members.

# Env ids, positions or indices, as a caller may give them: one, or an array of any shape.
Integers = TypeAliasType("Integers", _Integers)

# Real numbers, such as priorities, as a caller may give them.
Numbers = TypeAliasType("Numbers", _Numbers)

# A tensor, or anything that NumPy can make an array of.
TensorLike = TypeAliasType("TensorLike", torch.Tensor | npt.ArrayLike)

# A value that `json.dumps` takes.
Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None

Device: TypeAlias = torch.device | str
PathLike: TypeAlias = str | os.PathLike[str]
