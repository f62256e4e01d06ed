"""Splits a vector env's infos into one for each env, and batches them again."""

import pickle
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

# (env id, pickled info). An info is pickled as soon as it is made, since its env may reuse it.
PickledInfos: TypeAlias = list[tuple[int, bytes]]
EnvInfos: TypeAlias = list[tuple[int, dict[str, Any]]]

FINAL_KEYS = "final_obs", "final_info"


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


def batch_numbers(infos: EnvInfos, num_envs: int) -> dict[str, Any] | None:
    """What gymnasium's batching gives, but sooner, if all infos hold numbers under the same keys.

    Returns None for any other infos.
    """
    env_ids, dicts = zip(*infos, strict=True)
    first = dicts[0]
    if "final_obs" in first or not all(map(_is_number, first.values())):
        return None
    if not all(info.keys() == first.keys() for info in dicts):
        return None
    rows, mask = np.array(env_ids), np.zeros(num_envs, bool)
    mask[rows] = True
    batch = {}
    for key, value in first.items():
        batch[key] = column = np.zeros(num_envs, type(value))
        column[rows] = [info[key] for info in dicts]
        batch[f"_{key}"] = mask.copy()
    return batch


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


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool) or isinstance(value, np.number)
