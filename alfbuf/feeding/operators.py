"""Adding and sampling as torch operators, which `torch.compile` can keep inside its graph.

An operator finds its buffer by a number that it gets as a tensor, so one graph serves every buffer
of the same kind. The shapes of a batch are an argument too, and never looked up while tracing:
the compiler's caches outlive the process, and know a graph only by its arguments.

Every operator claims to write to one tensor, `_ORDER`. So each depends on the one before it, and
none is dropped, merged or moved. torch's effect tokens would not do: Inductor 2.13 reorders them.

A buffer with ``sync=False`` on a GPU has operators that CUDA graphs can hold. Those graphs take no
tensor on the host, so its number is a plain int, and it has a tensor of its own for the order.
"""

import functools
import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch

from alfbuf import nest
from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.byte_specs import is_object
from alfbuf.engine.device.batch_maker import DeviceBatchMaker
from alfbuf.engine.device.constants import IN_COMPILED_GRAPH
from alfbuf.engine.device.engine import DeviceEngine
from alfbuf.errors import InvalidValueError, StructureError, UnsupportedError
from alfbuf.nest.structure import Nest, describe_path, join_path
from alfbuf.replay.batch_info import INFO_FIELDS, BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import dtype_name
from alfbuf.store.inputs import as_count
from alfbuf.store.selection import Fields, as_fields, select
from alfbuf.store.tensors import refuse_backward_pass

_buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
with torch.inference_mode(False):
    _ORDER = torch.empty(1, dtype=torch.int64, device="cpu")


def compilable(buffer: ReplayBuffer | DataBuffer, *, fields: Fields = None) -> "Compilable":
    """A view of `buffer` whose methods work under ``torch.compile(fullgraph=True)``.

    Make it outside the compiled function, once the buffer is on its device. Every call runs each
    time the graph does, in the order written, even if its result is not used. Batches hold only
    `fields`. A `Map` is compiled with the caller's code. Calls under `torch.vmap` raise, and so
    does the backward pass if activation checkpointing would draw or add a second time.
    """
    if not isinstance(buffer, ReplayBuffer | DataBuffer):
        kind = type(buffer).__name__
        raise InvalidValueError(f"expected a ReplayBuffer or a DataBuffer, got a {kind}")
    return Compilable(buffer, as_fields(fields))


class Compilable:
    """What `compilable` gives. Each method is the buffer's own, for leaves that are tensors."""

    def __init__(self, buffer: ReplayBuffer | DataBuffer, fields: Fields = None) -> None:
        number = next(_numbers)
        self.buffer = _buffers[number] = buffer
        self._order = _ORDER
        self._handle = torch.tensor(number, device="cpu")
        can_replay = (
            isinstance(buffer.internals.engine, DeviceEngine) and not buffer.internals.engine.sync
        )
        if can_replay:
            with torch.inference_mode(False):
                self._order = torch.empty(1, dtype=torch.int64, device=buffer.device)
            torch._dynamo.mark_static_address(self._order)
            assert isinstance(buffer, ReplayBuffer)
            kind = buffer.internals.sampler.kind(None, "cross", 0, None, fields)
            assert isinstance(kind, DeviceBatchMaker)
            kind.rehearse()
            self._handle = number  # type: ignore[assignment]
        self._has_info = isinstance(buffer, ReplayBuffer)
        self._pipeline = buffer.internals.pipeline if isinstance(buffer, ReplayBuffer) else None
        output = select(
            self._pipeline.output if self._pipeline else buffer.internals.store.record, fields
        )
        if any(map(is_object, output.specs)):
            raise UnsupportedError(
                "a graph cannot hold text or ragged fields: leave them out with fields="
            )
        self._fields = fields
        self._input = _numbered(buffer.data_spec)
        self._output = output.pack(range(len(output.specs)))
        episodes = getattr(buffer, "episodes", None)
        self._final = None
        if episodes and episodes.layout == "same_step":
            self._final = _numbered(nest.get_field(buffer.data_spec, episodes.observation))
        leaves = [(spec.shape, dtype_name(spec.dtype)) for spec in output.specs]
        self._outline = json.dumps([str(buffer.output_device), self._has_info, leaves, fields])
        self._count = len(leaves) + self._has_info * len(INFO_FIELDS)
        self._add_batch, self._extend, self._update_priority = (
            _operator(function, can_replay) for function in (_add_batch, _extend, _update_priority)
        )
        self._get_batch = _operator(_get_batch, can_replay, self._count)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compilable, (self.buffer, self._fields)

    def add_batch(
        self,
        batch: Nest,
        env_ids: Any = None,
        *,
        final_observation: Nest = None,
        priorities: Any = None,
    ) -> None:
        """As the buffer's. `final_observation` is a whole batch of observations."""
        finals = []
        if final_observation is not None:
            if self._final is None:
                raise InvalidValueError("final_observation is for episodes='same_step'")
            finals = _flatten(self._final, final_observation)
        leaves = _flatten(self._input, batch)
        self._add_batch(
            self._order, self._handle, leaves, _tensor(env_ids), finals, _tensor(priorities)
        )

    def extend(self, batch: Nest, env_ids: Any = None) -> None:
        """As the buffer's, with leaves ``[envs, time, ...]``."""
        self._extend(self._order, self._handle, _flatten(self._input, batch), _tensor(env_ids))

    def get_batch(
        self,
        batch_size: int,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
    ) -> Any:
        """As the buffer's: a new draw each time that the graph runs."""
        if not torch.compiler.is_compiling():
            # The operator's own errors for a wrong type or size would name none of these.
            batch_size = as_count("batch_size", batch_size)
            _check_window(self.buffer, batch_length, boundary, burn_in, groups)
        tensors = self._get_batch(
            self._order,
            self._handle,
            self._outline,
            batch_size,
            batch_length,
            boundary,
            burn_in,
            groups,
        )
        batch = _pack(self._output, [tensors] if self._count == 1 else tensors)
        if self._pipeline is None:
            return batch
        return self._pipeline.finish(batch), BatchInfo(*tensors[-len(INFO_FIELDS) :])

    def update_priority(self, env_ids: Any, positions: Any, priorities: Any) -> None:
        """As the buffer's."""
        self._update_priority(
            self._order, self._handle, _tensor(env_ids), _tensor(positions), _tensor(priorities)
        )


def _check_window(
    buffer: ReplayBuffer | DataBuffer,
    length: int | None,
    boundary: str,
    burn_in: int,
    groups: int | None,
) -> None:
    if isinstance(buffer, ReplayBuffer):
        buffer.internals.sampler.kind(length, boundary, burn_in, groups)
    elif (length, boundary, burn_in, groups) != (None, "cross", 0, None):
        raise InvalidValueError("a DataBuffer's get_batch takes only a batch_size")


def _numbered(spec: Nest) -> Nest:
    return nest.pack_sequence_as(spec, list(range(len(nest.flatten(spec)))))


# The compiler traces the next four, and cannot trace `alfbuf.nest`.
def _tensor(value: Any) -> torch.Tensor | None:
    return None if value is None else torch.as_tensor(value).detach()


def _flatten(numbered: Nest, values: Nest) -> list[Any]:
    leaves: dict[int, Any] = {}
    _collect(numbered, values, "", leaves)
    return [leaves[index] for index in range(len(leaves))]


def _collect(numbered: Nest, values: Nest, path: str, leaves: dict[int, Any]) -> None:
    if isinstance(numbered, int):
        leaves[numbered] = _tensor(values)
        return
    if isinstance(numbered, dict):
        keys = list(numbered)
        fits = isinstance(values, dict) and set(values) == set(keys)
    else:
        keys = list(range(len(numbered)))
        fits = type(values) is type(numbered) and len(values) == len(keys)
    if not fits:
        raise StructureError(f"{describe_path(path)}: expected a container with the keys {keys}")
    for key in keys:
        _collect(numbered[key], values[key], join_path(path, key), leaves)


def _pack(numbered: Nest, leaves: list[torch.Tensor]) -> Nest:
    if numbered is None or isinstance(numbered, int):
        return None if numbered is None else leaves[numbered]
    if isinstance(numbered, dict):
        return {key: _pack(item, leaves) for key, item in numbered.items()}
    items = [_pack(item, leaves) for item in numbered]
    return type(numbered)(*items) if hasattr(numbered, "_fields") else type(numbered)(items)


def _add_batch(buffer: Any, leaves: Any, env_ids: Any, finals: Any, priorities: Any) -> None:
    record = buffer.internals.store.record
    final = record.part(buffer.episodes.observation).pack(finals) if finals else None
    options = {"env_ids": env_ids, "final_observation": final, "priorities": priorities}
    buffer.add_batch(record.pack(leaves), **{k: v for k, v in options.items() if v is not None})


def _extend(buffer: Any, leaves: Any, env_ids: Any) -> None:
    buffer.extend(buffer.internals.store.record.pack(leaves), env_ids)


def _update_priority(buffer: Any, *update: Any) -> None:
    buffer.update_priority(*update)


def _get_batch(buffer: Any, outline: str, size: int, *window: Any) -> Any:
    length, boundary, burn_in, groups = window
    device, _, _, fields = _parse(outline)
    if isinstance(buffer, ReplayBuffer):
        kind = buffer.internals.sampler.kind(length, boundary, burn_in, groups, fields)
        tensors, info = buffer.internals.sampler.sample(kind, as_count("batch_size", size), None)
        tensors += [getattr(info, name) for name in INFO_FIELDS]
    else:
        _check_window(buffer, *window)
        tensors = [x for x in nest.flatten(buffer.get_batch(size, fields=fields)) if x is not None]
    return _returned([tensor.to(device).contiguous() for tensor in tensors])


def _trace_get_batch(*arguments: Any) -> Any:
    outline, size, length, _, burn_in, groups = arguments[2:]
    device, has_info, leaves, _ = _parse(outline)
    anchors = (size,) if groups is None else (groups, size)
    rows = anchors if length is None else (*anchors, burn_in + length)
    outputs = [((*rows, *shape), getattr(torch, dtype)) for shape, dtype in leaves]
    if has_info:
        outputs += [(anchors, torch.int64)] * 2 + [(anchors, torch.float32)] * 2
        outputs += [(rows, torch.bool)] * 3
    return _returned([torch.empty(shape, dtype=dtype, device=device) for shape, dtype in outputs])


def _returned(tensors: list[torch.Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


_parse = functools.cache(json.loads)

# Each operator's arguments, after the order and the handle.
_ARGUMENTS: dict[Callable[..., Any], str] = {
    _add_batch: "Tensor[] leaves, Tensor? env_ids, Tensor[] finals, Tensor? priorities",
    _extend: "Tensor[] leaves, Tensor? env_ids",
    _update_priority: "Tensor env_ids, Tensor positions, Tensor priorities",
    _get_batch: "str outline, SymInt size, SymInt? length, str boundary, SymInt burn_in, "
    "SymInt? groups",
}


def _run(function: Callable[..., Any], order: Any, handle: Any, *arguments: Any) -> Any:
    # Setting the same priorities twice does no harm.
    if function is not _update_priority:
        refuse_backward_pass(function.__name__.removeprefix("_"))
    token = IN_COMPILED_GRAPH.set(isinstance(handle, int))
    try:
        return function(_buffers[int(handle)], *arguments)
    finally:
        IN_COMPILED_GRAPH.reset(token)


def _refuse_vmap(*arguments: Any) -> None:
    raise UnsupportedError(
        "a buffer cannot be used under vmap, where one call would stand for all of them: "
        "call it outside. get_batch(groups=) gives a batch for each member of a population"
    )


@functools.cache
def _operator(function: Callable[..., Any], can_replay: bool, outputs: int = 0) -> Any:
    """Defines an operator. One that writes cannot return a list, so each count has its own."""
    name = f"{function.__name__.removeprefix('_')}{outputs or ''}" + "_on_gpu" * can_replay
    results = ", ".join(["Tensor"] * outputs)
    handle = "int" if can_replay else "Tensor"
    schema = f"(Tensor(a!) order, {handle} handle, {_ARGUMENTS[function]}) -> ({results})"
    # A CUDA graph would otherwise replay one draw's copies for ever.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    tags = [] if can_replay or unsafe is None else [unsafe]
    torch.library.define(f"alfbuf::{name}", schema, tags=tags)
    torch.library.impl(f"alfbuf::{name}", "default", functools.partial(_run, function))
    # This key is set under vmap even if no argument is batched, as for torch's random operators.
    torch.library.impl(f"alfbuf::{name}", "FuncTorchVmapMode", _refuse_vmap)
    torch.library.register_fake(f"alfbuf::{name}", _trace_get_batch if outputs else lambda *_: None)
    return getattr(torch.ops.alfbuf, name).default
