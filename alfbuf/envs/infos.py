"""Splitting a vector env's infos into one for each env, and batching them again."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from alfbuf.system.memory import Array
from alfbuf.typing import TensorLike

# What gymnasium's `reset` and `step` return last.
Info: TypeAlias = dict[str, Any]
# Pairs of an env id and an info.
EnvInfos: TypeAlias = list[tuple[int, Info]]
# Pairs of an env id and a pickled info. An info is pickled at once, since its env may reuse it.
PickledInfos: TypeAlias = list[tuple[int, bytes]]

# The keys that same-step autoreset adds to the info of an env whose episode has ended.
FINAL_KEYS = ("final_obs", "final_info")

_NUMPY_TYPES = (np.number, np.bool_, np.ndarray)
_NUMERIC_DTYPE_KINDS = "biufc"
_INTEGER_DTYPE_KINDS = "iu"


def unpickle_infos(infos: PickledInfos) -> EnvInfos:
    return [(env_id, pickle.loads(info)) for env_id, info in infos]


def without_final_keys(info: Info) -> Info:
    return {key: value for key, value in info.items() if key not in FINAL_KEYS}


def as_numpy(values: TensorLike) -> Array:
    """Converts an array of any library to NumPy. A bfloat16 tensor becomes float32."""
    if not isinstance(values, torch.Tensor):
        return np.asanyarray(values)
    if values.dtype is torch.bfloat16:
        values = values.float()
    return values.numpy(force=True)


def split_by_env(batch: Any, num_envs: int) -> list[Any]:
    """Returns a list with each env's part of `batch`, which is a batched info or a value in one.

    Arrays of any library, lists and tuples are split if their length is `num_envs`, and tensors
    become NumPy arrays. Mappings and tuples of arrays are split item by item. Any other value is
    given to every env.
    """
    if isinstance(batch, Mapping):
        return _split_mapping(batch, num_envs)
    if isinstance(batch, tuple) and _is_batched(batch, num_envs):
        split_items = [split_by_env(item, num_envs) for item in batch]
        return list(zip(*split_items, strict=True))
    if isinstance(batch, list | tuple) and len(batch) == num_envs:
        return list(batch)
    if not hasattr(batch, "__array__") or not _is_batched(batch, num_envs):
        return [batch] * num_envs
    array = as_numpy(batch)
    if array.dtype == bool and array.ndim == 1:
        # gymnasium would batch np.bool_ as objects, so flags become Python's bools.
        return list(array.tolist())
    return list(array)


def _split_mapping(batch: Mapping[object, object], num_envs: int) -> list[dict[object, object]]:
    """Returns a dict for each env. As in gymnasium, the mask ``_key`` says which have ``key``."""
    env_dicts: list[dict[object, object]] = [{} for _ in range(num_envs)]
    keys = set(batch.keys())
    for key, batched_value in batch.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in keys
        if is_mask:
            continue
        mask_key = f"_{key}"
        mask = split_by_env(batch[mask_key], num_envs) if mask_key in keys else [True] * num_envs
        values = split_by_env(batched_value, num_envs)
        for env_dict, value, has_key in zip(env_dicts, values, mask, strict=True):
            if has_key:
                env_dict[key] = value
    return env_dicts


def _is_batched(value: object, num_envs: int) -> bool:
    """Whether `value` is an array ``[num_envs, ...]``, or a nonempty mapping or tuple of such."""
    if isinstance(value, Mapping):
        return len(value) > 0 and all(_is_batched(item, num_envs) for item in value.values())
    if isinstance(value, tuple):
        return len(value) > 0 and all(_is_batched(item, num_envs) for item in value)
    shape = tuple(getattr(value, "shape", ()))
    return shape[:1] == (num_envs,)


def batch_infos(infos: EnvInfos, num_envs: int) -> Info:
    """Joins the envs' infos into one, in gymnasium's form.

    In the result, ``key`` is an array ``[num_envs, ...]``, and the mask ``_key`` says which envs
    have it. gymnasium casts every env's value to the type of the first env's. Here values that
    differ get a dtype that holds them all, or go into an array of objects if no dtype or shape
    fits them all.
    """
    batch: Info = {}
    keys_in_order = {key: None for _, info in infos for key in info}
    for key in keys_in_order:
        env_ids = [env_id for env_id, info in infos if key in info]
        values = [info[key] for _, info in infos if key in info]
        rows = np.array(env_ids)
        if key == "final_obs":
            batch[key] = _object_column(env_ids, values, num_envs)
        elif all(isinstance(value, dict) for value in values):
            batch[key] = batch_infos(list(zip(env_ids, values, strict=True)), num_envs)
        else:
            stacked = _stack_exactly(values)
            if stacked is None:
                batch[key] = _object_column(env_ids, values, num_envs)
            else:
                batch[key] = np.zeros((num_envs, *stacked.shape[1:]), stacked.dtype)
                batch[key][rows] = stacked
        mask = np.zeros(num_envs, bool)
        mask[rows] = True
        batch[f"_{key}"] = mask
    return batch


def _object_column(env_ids: list[int], values: Sequence[object], num_envs: int) -> Array:
    """Returns an array of objects ``[num_envs]``, with `values` at `env_ids` and None elsewhere."""
    column = np.full(num_envs, None, object)
    for env_id, value in zip(env_ids, values, strict=True):
        column[env_id] = value
    return column


def _stack_exactly(values: Sequence[object]) -> Array | None:
    """Stacks numbers, or arrays of one shape. Returns None if that would change any of them."""
    types = set(map(type, values))
    if len(types) == 1 and (types <= {float, bool} or isinstance(values[0], np.number)):
        return np.array(values)  # This is the usual case, and comes first for speed.
    if types == {int}:
        stacked = np.array(values)
        return stacked if stacked.dtype.kind == "i" else None
    if types == {np.bool_}:  # gymnasium keeps these as objects.
        return None
    if not all(each in (int, float, bool) or issubclass(each, _NUMPY_TYPES) for each in types):
        return None
    return _stack_arrays_exactly([np.asarray(value) for value in values])


def _stack_arrays_exactly(arrays: list[Array]) -> Array | None:
    """Stacks arrays in a dtype that holds all their values. Returns None if that cannot be done."""
    if len({array.shape for array in arrays}) > 1:
        return None
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return np.array(arrays, arrays[0].dtype)
    if any(dtype.kind not in _NUMERIC_DTYPE_KINDS for dtype in dtypes):
        return None
    stacked = np.array(arrays, np.result_type(*dtypes))
    for array, row in zip(arrays, stacked, strict=True):
        # A float rounds a large integer. Python compares the two exactly, and NumPy does not.
        if array.dtype.kind in _INTEGER_DTYPE_KINDS and array.tolist() != row.tolist():
            return None
    return stacked
