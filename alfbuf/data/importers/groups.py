"""The arrays of an HDF5 group or an npz file, under our names for them."""

from collections.abc import Collection, Mapping
from typing import Any

from alfbuf.data.importers.source import Columns, Scalars, count_rows, is_numeric
from alfbuf.errors import FormatError

_NAMES = {
    "observations": "observation",
    "obs": "observation",
    "next_observations": "next_observation",
    "next_obs": "next_observation",
    "actions": "action",
    "rewards": "reward",
}
_ENDS = ("terminals", "timeouts", "episode_terminals")
_OURS = ("terminated", "truncated")


def arrays_in(group: Mapping[str, Any]) -> Columns:
    """Every array below `group`, by its dotted path."""
    found: Columns = {}
    for key, node in group.items():
        if isinstance(node, Mapping):
            found |= {f"{key}.{path}": array for path, array in arrays_in(node).items()}
        elif getattr(node, "shape", None) is not None:
            found[key] = node
    return found


def columns_of(
    arrays: Columns, origin: str, required: Collection[str], left_out: dict[str, str]
) -> Columns:
    """The arrays that have numbers for each row. Those that a step is made of must have."""
    heads = {key: key.partition(".")[0] for key in arrays}
    if missing := [name for name in required if name not in heads.values()]:
        raise FormatError(f"{origin} has no {missing[0]!r}: it holds {[*arrays]!r:.200}")
    essential = {key: arrays[key] for key, head in heads.items() if head in (*_NAMES, *_ENDS)}
    rows, columns = count_rows(essential, origin), {}
    for key, array in arrays.items():
        name = _NAMES.get(heads[key], heads[key]) + key.removeprefix(heads[key])
        if name in columns:
            raise FormatError(f"{origin} has two arrays for the field {name!r}")
        if heads[key] == "metadata" or array.shape[:1] != (rows,):
            left_out[heads[key] if heads[key] == "metadata" else key] = "not one for each row"
        elif not is_numeric(array):
            if name in (*_NAMES.values(), *_ENDS):
                raise FormatError(f"{origin}: {key!r} holds {array.dtype}, and not numbers")
            left_out[key] = "not numbers"
        elif name in _OURS:
            left_out[key] = "the buffer has its own flag of that name"
        else:
            columns[name] = Scalars(array) if name == "reward" else array
    return columns
