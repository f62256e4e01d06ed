"""Splits a vector env's infos into one for each env, and batches them again."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from alfbuf.system.memory import Array

# (env id, pickled info). An info is pickled as soon as it is made, since its env may reuse it.
PickledInfos: TypeAlias = list[tuple[int, bytes]]
EnvInfos: TypeAlias = list[tuple[int, dict[str, Any]]]

FINAL_KEYS = "final_obs", "final_info"
_NUMPY_VALUES = np.number, np.bool_, np.ndarray


def unpickle(infos: PickledInfos) -> EnvInfos:
    return [(env_id, pickle.loads(info)) for env_id, info in infos]


def split(batch: Any, size: int) -> list[Any]:
    """The part of `batch` that belongs to each of `size` envs.

    Arrays of any library, lists and tuples of length `size` are split, and tensors become NumPy
    arrays. Mappings and tuples of arrays are split part by part. Any other value goes to every env.
    """
    if isinstance(batch, Mapping):
        return _split_mapping(batch, size)
    if isinstance(batch, tuple) and batch and all(_is_batch(part, size) for part in batch):
        return list(zip(*(split(part, size) for part in batch), strict=True))
    if isinstance(batch, list | tuple) and len(batch) == size:
        return list(batch)
    if not hasattr(batch, "__array__") or not _is_batch(batch, size):
        return [batch] * size
    array = as_numpy(batch)
    # gymnasium would batch np.bool_ as objects, so flags become Python's bools.
    return list(array.tolist() if array.dtype == bool and array.ndim == 1 else array)


def as_numpy(values: Any) -> np.ndarray[Any, Any]:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    array: np.ndarray[Any, Any] = np.asanyarray(values)
    return array


def batch_infos(infos: EnvInfos, num_envs: int) -> dict[str, Any]:
    """The infos in gymnasium's form: ``key`` is ``[num_envs, ...]``, and ``_key`` says who has it.

    gymnasium casts every env's value to the type of the first env's. Here values that differ get a
    dtype that holds them all, and go into an array of objects if there is no such dtype or shape.
    """
    batch: dict[str, Any] = {}
    for key in {key: None for _, info in infos for key in info}:
        env_ids = [env_id for env_id, info in infos if key in info]
        values = [info[key] for _, info in infos if key in info]
        rows = np.array(env_ids)
        if key == "final_obs":
            batch[key] = _object_column(env_ids, values, num_envs)
        elif all(isinstance(value, dict) for value in values):
            batch[key] = batch_infos(list(zip(env_ids, values, strict=True)), num_envs)
        elif (stacked := _stack_exactly(values)) is not None:
            batch[key] = np.zeros((num_envs, *stacked.shape[1:]), stacked.dtype)
            batch[key][rows] = stacked
        else:
            batch[key] = _object_column(env_ids, values, num_envs)
        batch[f"_{key}"] = np.zeros(num_envs, bool)
        batch[f"_{key}"][rows] = True
    return batch


def _object_column(env_ids: list[int], values: list[Any], num_envs: int) -> Array:
    column = np.full(num_envs, None, object)
    for env_id, value in zip(env_ids, values, strict=True):
        column[env_id] = value
    return column


def _stack_exactly(values: Sequence[Any]) -> Array | None:
    """Numbers, or arrays of one shape, as one array. None if that would change any of them."""
    kinds = set(map(type, values))
    if len(kinds) == 1 and (kinds <= {float, bool} or isinstance(values[0], np.number)):
        return np.array(values)  # the usual case, for speed
    if kinds == {int}:
        stacked = np.array(values)
        return stacked if stacked.dtype.kind == "i" else None
    if kinds == {np.bool_}:  # which gymnasium keeps as objects
        return None
    if not all(kind in (int, float, bool) or issubclass(kind, _NUMPY_VALUES) for kind in kinds):
        return None
    arrays = [np.asarray(value) for value in values]
    if len({array.shape for array in arrays}) > 1:
        return None
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return np.array(arrays, arrays[0].dtype)
    if any(dtype.kind not in "biufc" for dtype in dtypes):
        return None
    stacked = np.array(arrays, np.result_type(*dtypes))
    for array, row in zip(arrays, stacked, strict=True):
        # A float rounds a large integer. Python compares the two exactly, and NumPy does not.
        if array.dtype.kind in "iu" and array.tolist() != row.tolist():
            return None
    return stacked


def _split_mapping(batch: Mapping[Any, Any], size: int) -> list[dict[Any, Any]]:
    """As in gymnasium, the mask ``_key`` says which envs have ``key``."""
    parts: list[dict[Any, Any]] = [{} for _ in range(size)]
    keys = set(batch.keys())
    for key, values in batch.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in keys:
            continue
        mask = split(batch[f"_{key}"], size) if f"_{key}" in keys else [True] * size
        for part, value, has_it in zip(parts, split(values, size), mask, strict=True):
            if has_it:
                part[key] = value
    return parts


def _is_batch(values: Any, size: int) -> bool:
    if isinstance(values, Mapping):
        return bool(len(values)) and all(_is_batch(part, size) for part in values.values())
    if isinstance(values, tuple):
        return bool(values) and all(_is_batch(part, size) for part in values)
    return tuple(getattr(values, "shape", ()))[:1] == (size,)
