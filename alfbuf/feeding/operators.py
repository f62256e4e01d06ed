"""Adding and sampling as torch operators, which `torch.compile` can keep inside its graph.

An operator finds its buffer by a number that it gets as a tensor, so one graph serves every buffer
of the same kind. The shapes of a batch are an argument too, and never looked up while tracing:
the compiler's caches outlive the process, and know a graph only by its arguments.

Every operator claims to write to one tensor, `_ORDER`. So each depends on the one before it, and
none is dropped, merged or moved. torch's effect tokens would not do: Inductor 2.13 reorders them.

A buffer with ``sync=False`` on a GPU has operators that CUDA graphs can capture. Those graphs take
no tensor on the host, so its number is a plain int, and it has a tensor of its own for the order.

Operators take flat lists of tensors. A *numbered* nest, which has each leaf's index in such a list
in the place of the leaf, says how to flatten a batch and how to put it together again.
"""

import functools
import itertools
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from alfbuf import nest
from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.byte_specs import is_ragged_or_text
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
from alfbuf.typing import Integers, Numbers

_Buffer: TypeAlias = ReplayBuffer | DataBuffer
# An operator with one output returns it bare, and one with several returns a tuple.
_Outputs: TypeAlias = torch.Tensor | tuple[torch.Tensor, ...]

_buffers_by_number: weakref.WeakValueDictionary[int, _Buffer] = weakref.WeakValueDictionary()
_unused_numbers = itertools.count()
with torch.inference_mode(False):
    _ORDER = torch.empty(1, dtype=torch.int64, device="cpu")


def compilable(buffer: ReplayBuffer | DataBuffer, *, fields: Fields = None) -> "Compilable":
    """Returns a view of `buffer` whose methods work under ``torch.compile(fullgraph=True)``.

    Make it outside the compiled function, once the buffer is on its device. Every call runs each
    time the graph does, in the order written, even if its result is not used. A `Map` is compiled
    with the caller's code. Calls under `torch.vmap` raise, and so does the backward pass if
    activation checkpointing would draw or add a second time.

    Args:
        buffer: the buffer to add to and draw from.
        fields: the paths of the only outputs that its batches hold. By default they hold all.

    Returns:
        An object with the buffer's `add_batch`, `extend`, `get_batch` and `update_priority`.

    Raises:
        InvalidValueError: if `buffer` is of another class.
        UnsupportedError: if a batch would hold a text or ragged field.
    """
    if not isinstance(buffer, ReplayBuffer | DataBuffer):
        kind = type(buffer).__name__
        raise InvalidValueError(f"expected a ReplayBuffer or a DataBuffer, got a {kind}")
    return Compilable(buffer, as_fields(fields))


class _BatchFormat(NamedTuple):
    """What the operator for `get_batch` returns. It gets this as one argument, in JSON.

    Attributes:
        device: the name of the outputs' device.
        has_info: whether the tensors of a `BatchInfo` follow those of the batch.
        leaves: for each leaf of the batch, the shape of one row and the name of its dtype.
        fields: the `fields` that were given to `compilable`.
    """

    device: str
    has_info: bool
    leaves: list[tuple[Sequence[int], str]]
    fields: Fields


@functools.cache
def _parse_batch_format(text: str) -> _BatchFormat:
    return _BatchFormat(*json.loads(text))


class Compilable:
    """A buffer whose calls are torch operators. `compilable` makes it.

    Each method does what the buffer's method of that name does, for leaves that are tensors.
    """

    def __init__(self, buffer: ReplayBuffer | DataBuffer, fields: Fields = None) -> None:
        self.buffer = buffer
        self._fields = fields
        number = next(_unused_numbers)
        _buffers_by_number[number] = buffer

        engine = buffer.internals.engine
        is_capturable = isinstance(engine, DeviceEngine) and not engine.sync
        self._buffer_number: int | torch.Tensor
        if is_capturable:
            self._buffer_number = number
            self._order = _new_order_tensor(buffer.device)
            _prepare_for_capture(buffer, fields)
        else:
            self._buffer_number = torch.tensor(number, device="cpu")
            self._order = _ORDER

        self._pipeline = buffer.internals.pipeline if isinstance(buffer, ReplayBuffer) else None
        all_outputs = self._pipeline.output if self._pipeline else buffer.internals.store.record
        output = select(all_outputs, fields)
        if any(is_ragged_or_text(spec) for spec in output.specs):
            raise UnsupportedError(
                "a graph cannot hold text or ragged fields: leave them out with fields="
            )
        self._numbered_input = _numbered(buffer.data_spec)
        self._numbered_output = output.pack(range(len(output.specs)))
        self._numbered_final_observation = None
        episodes = getattr(buffer, "episodes", None)
        if episodes and episodes.layout == "same_step":
            observation = nest.get_field(buffer.data_spec, episodes.observation)
            self._numbered_final_observation = _numbered(observation)

        batch_format = _BatchFormat(
            device=str(buffer.output_device),
            has_info=isinstance(buffer, ReplayBuffer),
            leaves=[(spec.shape, dtype_name(spec.dtype)) for spec in output.specs],
            fields=fields,
        )
        self._format_json = json.dumps(batch_format)
        self._output_count = len(batch_format.leaves)
        if batch_format.has_info:
            self._output_count += len(INFO_FIELDS)

        self._add_batch = _define_operator(_add_batch, is_capturable)
        self._extend = _define_operator(_extend, is_capturable)
        self._update_priority = _define_operator(_update_priority, is_capturable)
        self._get_batch = _define_operator(_get_batch, is_capturable, self._output_count)

    def __reduce__(self) -> tuple[type["Compilable"], tuple[_Buffer, Fields]]:
        return Compilable, (self.buffer, self._fields)

    def add_batch(
        self,
        batch: Nest,
        env_ids: Integers | None = None,
        *,
        final_observation: Nest = None,
        priorities: Numbers | None = None,
    ) -> None:
        """Adds one step to each env, as the buffer's `add_batch` does.

        Args:
            batch: a nest with leaves ``[envs, ...]``.
            env_ids: the envs to add to. By default, all of them.
            final_observation: for ``episodes="same_step"``, a whole batch of observations. Only
                those of the envs whose episodes end are used.
            priorities: ``[envs]``, for a buffer that takes priorities.
        """
        final_leaves = []
        if final_observation is not None:
            if self._numbered_final_observation is None:
                raise InvalidValueError("final_observation is for episodes='same_step'")
            final_leaves = _flatten(self._numbered_final_observation, final_observation)
        self._add_batch(
            self._order,
            self._buffer_number,
            _flatten(self._numbered_input, batch),
            _as_tensor(env_ids),
            final_leaves,
            _as_tensor(priorities),
        )

    def extend(self, batch: Nest, env_ids: Integers | None = None) -> None:
        """Adds `batch`, with leaves ``[envs, time, ...]``, to `env_ids`, or by default to all."""
        leaves = _flatten(self._numbered_input, batch)
        self._extend(self._order, self._buffer_number, leaves, _as_tensor(env_ids))

    def get_batch(
        self,
        batch_size: int,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
    ) -> Nest:
        """Draws a new batch each time that the graph runs.

        The arguments and the result are those of the buffer's `get_batch`. So a `DataBuffer` takes
        only `batch_size`, and returns no `BatchInfo`.
        """
        if not torch.compiler.is_compiling():
            # The operator's own errors for a wrong type or size would name none of these.
            batch_size = as_count("batch_size", batch_size)
            _check_window(self.buffer, batch_length, boundary, burn_in, groups)
        outputs = self._get_batch(
            self._order,
            self._buffer_number,
            self._format_json,
            batch_size,
            batch_length,
            boundary,
            burn_in,
            groups,
        )
        tensors = [outputs] if self._output_count == 1 else outputs
        batch = _unflatten(self._numbered_output, tensors)
        if self._pipeline is None:
            return batch
        return self._pipeline.finish(batch), BatchInfo(*tensors[-len(INFO_FIELDS) :])

    def update_priority(self, env_ids: Integers, positions: Integers, priorities: Numbers) -> None:
        """Sets the priorities of the steps at `env_ids` and `positions`."""
        self._update_priority(
            self._order,
            self._buffer_number,
            _as_tensor(env_ids),
            _as_tensor(positions),
            _as_tensor(priorities),
        )


def _new_order_tensor(device: torch.device) -> torch.Tensor:
    """Returns a tensor that does the job of `_ORDER` inside a CUDA graph."""
    with torch.inference_mode(False):
        order = torch.empty(1, dtype=torch.int64, device=device)
    torch._dynamo.mark_static_address(order)
    return order


def _prepare_for_capture(buffer: _Buffer, fields: Fields) -> None:
    """Makes the constants that a draw of single steps needs, which a capture could not make."""
    assert isinstance(buffer, ReplayBuffer)
    maker = buffer.internals.sampler.batch_maker(None, "cross", 0, None, fields)
    assert isinstance(maker, DeviceBatchMaker)
    maker.warm_up()


def _check_window(
    buffer: _Buffer, length: int | None, boundary: str, burn_in: int, groups: int | None
) -> None:
    """Raises what the buffer's own `get_batch` would for these arguments."""
    if isinstance(buffer, ReplayBuffer):
        buffer.internals.sampler.batch_maker(length, boundary, burn_in, groups)
    elif (length, boundary, burn_in, groups) != (None, "cross", 0, None):
        raise InvalidValueError("a DataBuffer's get_batch takes only a batch_size")


def _numbered(spec: Nest) -> Nest:
    """Returns the structure of `spec`, with each leaf's index in the place of the leaf."""
    count = len(nest.flatten(spec))
    return nest.pack_sequence_as(spec, list(range(count)))


# The compiler traces the functions of this section. It cannot trace `alfbuf.nest`.


def _as_tensor(value: Integers | Numbers | None) -> torch.Tensor | None:
    return None if value is None else torch.as_tensor(value).detach()


def _flatten(numbered: Nest, values: Nest) -> list[torch.Tensor | None]:
    """Returns the leaves of `values` as tensors, in the order that `numbered` gives them."""
    leaves: dict[int, torch.Tensor | None] = {}
    _collect_leaves(numbered, values, "", leaves)
    return [leaves[index] for index in range(len(leaves))]


def _collect_leaves(
    numbered: Nest, values: Nest, path: str, leaves: dict[int, torch.Tensor | None]
) -> None:
    """Puts each leaf of `values`, which lies at `path`, into `leaves` under its number."""
    if isinstance(numbered, int):
        leaves[numbered] = _as_tensor(values)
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
        _collect_leaves(numbered[key], values[key], join_path(path, key), leaves)


def _unflatten(numbered: Nest, leaves: Sequence[torch.Tensor]) -> Nest:
    """Returns `numbered` with each number replaced by that item of `leaves`."""
    if numbered is None:  # a field that fields= has left out
        return None
    if isinstance(numbered, int):
        return leaves[numbered]
    if isinstance(numbered, dict):
        return {key: _unflatten(item, leaves) for key, item in numbered.items()}
    items = [_unflatten(item, leaves) for item in numbered]
    is_named_tuple = hasattr(numbered, "_fields")
    return type(numbered)(*items) if is_named_tuple else type(numbered)(items)


# What the operators do when they run. Each function's name is also that of its operator.


def _add_batch(
    buffer: ReplayBuffer,
    leaves: list[torch.Tensor],
    env_ids: torch.Tensor | None,
    final_leaves: list[torch.Tensor],
    priorities: torch.Tensor | None,
) -> None:
    record = buffer.internals.store.record
    # Only what the caller gave is passed on, since a DataBuffer does not take all of these.
    options: dict[str, Nest] = {}
    if env_ids is not None:
        options["env_ids"] = env_ids
    if final_leaves:
        assert buffer.episodes
        options["final_observation"] = record.part(buffer.episodes.observation).pack(final_leaves)
    if priorities is not None:
        options["priorities"] = priorities
    buffer.add_batch(record.pack(leaves), **options)


def _extend(buffer: _Buffer, leaves: list[torch.Tensor], env_ids: torch.Tensor | None) -> None:
    buffer.extend(buffer.internals.store.record.pack(leaves), env_ids)


def _update_priority(
    buffer: ReplayBuffer, env_ids: torch.Tensor, positions: torch.Tensor, priorities: torch.Tensor
) -> None:
    buffer.update_priority(env_ids, positions, priorities)


def _get_batch(
    buffer: _Buffer,
    format_json: str,
    size: int,
    length: int | None,
    boundary: str,
    burn_in: int,
    groups: int | None,
) -> _Outputs:
    """Returns the leaves of a batch, and then the tensors of its info. No `Map` is applied."""
    batch_format = _parse_batch_format(format_json)
    if isinstance(buffer, ReplayBuffer):
        sampler = buffer.internals.sampler
        maker = sampler.batch_maker(length, boundary, burn_in, groups, batch_format.fields)
        tensors, info = sampler.sample(maker, as_count("batch_size", size), None)
        tensors += [getattr(info, name) for name in INFO_FIELDS]
    else:
        _check_window(buffer, length, boundary, burn_in, groups)
        batch = buffer.get_batch(size, fields=batch_format.fields)
        tensors = [leaf for leaf in nest.flatten(batch) if leaf is not None]
    return _as_outputs([tensor.to(batch_format.device).contiguous() for tensor in tensors])


def _fake_get_batch(
    order: torch.Tensor,
    buffer_number: int | torch.Tensor,
    format_json: str,
    size: int,
    length: int | None,
    boundary: str,
    burn_in: int,
    groups: int | None,
) -> _Outputs:
    """Returns empty tensors like those of `_get_batch`, for the compiler to trace with."""
    batch_format = _parse_batch_format(format_json)
    anchors = (size,) if groups is None else (groups, size)
    rows = anchors if length is None else (*anchors, burn_in + length)
    outputs = [((*rows, *shape), getattr(torch, dtype)) for shape, dtype in batch_format.leaves]
    if batch_format.has_info:
        outputs += [(anchors, torch.int64)] * 2  # env ids and positions
        outputs += [(anchors, torch.float32)] * 2  # probabilities and importance weights
        outputs += [(rows, torch.bool)] * 3  # the flags of each row, such as its mask
    device = batch_format.device
    return _as_outputs([torch.empty(shape, dtype=dtype, device=device) for shape, dtype in outputs])


def _fake_write(*arguments: object) -> None:
    """Stands for an operator without outputs while the compiler traces."""


def _as_outputs(tensors: list[torch.Tensor]) -> _Outputs:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


# Defining the operators

# Each operator's arguments, after the order tensor and the buffer's number.
_ARGUMENTS: dict[Callable[..., _Outputs | None], str] = {
    _add_batch: "Tensor[] leaves, Tensor? env_ids, Tensor[] final_leaves, Tensor? priorities",
    _extend: "Tensor[] leaves, Tensor? env_ids",
    _update_priority: "Tensor env_ids, Tensor positions, Tensor priorities",
    _get_batch: "str format_json, SymInt size, SymInt? length, str boundary, SymInt burn_in, "
    "SymInt? groups",
}


def _run(
    function: Callable[..., _Outputs | None],
    order: torch.Tensor,
    buffer_number: int | torch.Tensor,
    *arguments: object,
) -> _Outputs | None:
    """Runs an operator: calls `function` with the buffer that has this number."""
    if function is not _update_priority:  # setting the same priorities twice does no harm
        refuse_backward_pass(function.__name__.removeprefix("_"))
    is_capturable = isinstance(buffer_number, int)
    token = IN_COMPILED_GRAPH.set(is_capturable)
    try:
        return function(_buffers_by_number[int(buffer_number)], *arguments)
    finally:
        IN_COMPILED_GRAPH.reset(token)


def _refuse_vmap(*arguments: object) -> None:
    raise UnsupportedError(
        "a buffer cannot be used under vmap, where one call would stand for all of them: "
        "call it outside. get_batch(groups=) gives a batch for each member of a population"
    )


@functools.cache
def _define_operator(
    function: Callable[..., _Outputs | None], is_capturable: bool, output_count: int = 0
) -> Callable[..., Any]:
    """Returns the torch operator that runs `function`, and defines it at the first call.

    An operator that writes to an argument cannot return a list. So there is one for each
    `output_count`, with that count in its name.
    """
    name = function.__name__.removeprefix("_")
    if output_count:
        name += str(output_count)
    if is_capturable:
        name += "_on_gpu"
    number_type = "int" if is_capturable else "Tensor"
    arguments = f"Tensor(a!) order, {number_type} buffer_number, {_ARGUMENTS[function]}"
    results = ", ".join(["Tensor"] * output_count)
    tags = []
    if not is_capturable and hasattr(torch.Tag, "cudagraph_unsafe"):
        # A CUDA graph would otherwise replay one draw's copies for ever.
        tags.append(torch.Tag.cudagraph_unsafe)

    full_name = f"alfbuf::{name}"
    torch.library.define(full_name, f"({arguments}) -> ({results})", tags=tags)
    torch.library.impl(full_name, "default", functools.partial(_run, function))
    # This key is set under vmap even if no argument is batched, as for torch's random operators.
    torch.library.impl(full_name, "FuncTorchVmapMode", _refuse_vmap)
    torch.library.register_fake(full_name, _fake_get_batch if output_count else _fake_write)
    operator: Callable[..., Any] = getattr(torch.ops.alfbuf, name).default
    return operator
