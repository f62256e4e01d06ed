"""Checking saved state before any of it is taken over."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.copies import CURSORS_KEY
from alfbuf.buffers.layout import DATA, FORMAT_VERSION, STATE, Kind, Layout
from alfbuf.buffers.ring import Ring
from alfbuf.errors import FormatError
from alfbuf.kernels.protocol import CLOSED, CURSORS, END, ENDING, OPEN, RESTART, START, Array
from alfbuf.kernels.tensors import as_array

_ALF_CURSORS = ("_current_size", "_current_pos")
_PHASES = (CLOSED, OPEN, ENDING, OPEN | RESTART, ENDING | RESTART)


def check_version(version: Any, what: str) -> None:
    if type(version) is not int or version < 1:
        raise FormatError(f"{what} has no valid format version: {version!r}")
    if version > FORMAT_VERSION:
        raise FormatError(
            f"{what} has format version {version}, and this alfbuf reads up to "
            f"{FORMAT_VERSION}: it was written by a newer release"
        )


def check_cursors(cursors: Array, max_length: int) -> None:
    start, end, episode, opened, phase = cursors
    sound = (start >= 0) & (start <= end) & (end < 2**62) & (end - start <= max_length)
    sound &= (episode >= 0) & (episode <= end) & (opened >= 0) & (opened <= end)
    sound &= np.isin(phase, _PHASES)
    if not sound.all():
        env = int(sound.argmin())
        raise FormatError(
            f"the cursors of env {env} make no sense for a max_length of {max_length}: "
            f"start, end, episode, its start and its phase are {cursors[:, env].tolist()}"
        )


def check_constants(layout: Layout, state: dict[str, Array], what: str) -> None:
    for name, slot in layout.slots.items():
        if slot.kind is Kind.CONSTANT and state[name] != slot.initial:
            raise FormatError(f"{what} has another {name.replace('_', ' ')}")


def own_entries(ring: Ring, entries: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The buffer's part of a state_dict, ours or ALF's, under our keys; and the keys it had."""
    if not any(key in entries for key in _ALF_CURSORS):
        own = {key: entries[key] for key in entries if key.startswith((DATA, STATE))}
        return own, set(own)
    layout = ring.layout
    renamed = {
        path.replace(".", "|") or "_buffer0": key
        for path, key in zip(layout.record.paths, layout.data_keys, strict=True)
    }
    own = {renamed.get(key, key): entries[key] for key in entries if key not in _ALF_CURSORS}
    own[CURSORS_KEY] = _alf_cursors(layout, entries)
    for name in ("version", "generator"):
        own[STATE + name] = torch.tensor(ring.state[name], device="cpu")
    return own, set(entries)


def checked_state(layout: Layout, tensors: Mapping[str, Any]) -> dict[str, Array]:
    """Checks that `tensors` fit `layout`, and gives all but the data as `Storage.state` has it."""
    version = tensors.get(STATE + "version")
    if isinstance(version, torch.Tensor) and version.numel() == 1 and not version.is_meta:
        check_version(version.item(), "the state_dict")
    saved = layout.saved
    missing, extra = sorted(saved.keys() - tensors.keys()), sorted(tensors.keys() - saved.keys())
    if missing or extra:
        raise FormatError(
            "the state_dict is of a buffer with another spec or other parts: "
            f"it lacks {missing} and has extra {extra}"
        )
    state = {}
    for key, place in saved.items():
        _check_tensor(key, tensors[key], place.spec.shape, place.spec.dtype)
        if key.startswith(STATE):
            array = np.asarray(as_array(tensors[key]), order="C")
            state[key.removeprefix(STATE)] = array.reshape(-1) if place.is_ring else array
    check_constants(layout, state, "the state_dict")
    check_cursors(state["cursors"], layout.max_length)
    return state


def _check_tensor(key: str, tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise FormatError(f"{key!r}: expected a dense tensor with values, got {tensor!r:.80}")
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise FormatError(
            f"{key!r}: expected {dtype} of shape {shape}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
        )


def _alf_cursors(layout: Layout, entries: Mapping[str, Any]) -> torch.Tensor:
    for key in _ALF_CURSORS:
        _check_tensor(key, entries.get(key), (layout.envs,), torch.int64)
    size, end = (as_array(entries[key]) for key in _ALF_CURSORS)
    cursors = np.zeros((CURSORS, layout.envs), np.int64)
    # ALF's DataBuffer wraps its position.
    cursors[END] = np.where((end >= 0) & (end < size), end + layout.max_length, end)
    cursors[START] = cursors[END] - size
    return torch.from_numpy(cursors)
