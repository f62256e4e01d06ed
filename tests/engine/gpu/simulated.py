"""An accelerator for machines that have none. It holds real values, and is as strict as a GPU.

    with accelerator(float64=False) as gpu:
        model.to(gpu.device)
        ...
        assert gpu.reads == 1

A tensor on it is a `DeviceTensor`, which keeps a CPU tensor inside. The CPU's kernels and default
generator do the work, so results equal the host's to the bit. Like CUDA, the device refuses:

- an operation that mixes in a CPU tensor, but for copies, indices, and inputs with no dimensions;
- ``numpy()`` without ``force=True``, and a CPU generator;
- any use in a child that was forked inside the block.

``torch.save`` records the device and ``map_location`` overrides it. Unlike a GPU, the device has no
streams or pinned memory, and a module that moves back to the host gets new parameter objects.

It borrows the device type "lazy", which every build of torch knows and which needs no threads for
autograd. It works in all threads, and leaves CPU tensors alone. Nothing outlasts the block.
"""

import contextlib
import dataclasses
import os
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("lazy", 0)

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# A GPU must finish its work before it knows the value, or the shape, of what these give.
_READING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2}


@dataclasses.dataclass
class Accelerator:
    """What `accelerator` gives. A test may set the counts back to 0.

    Attributes:
        reads: how often the host has waited for a value from the device.
        uploads: the copies from the host to the device.
    """

    has_float64: bool
    device: torch.device = DEVICE
    reads: int = 0
    uploads: int = 0
    pid: int = dataclasses.field(default_factory=os.getpid)


_current = None


@contextlib.contextmanager
def accelerator(float64=True):
    """Makes `DEVICE` usable inside the block. Without `float64` it refuses that, as MPS does."""
    global _current
    assert _current is None, "there is only one simulated accelerator"
    fused = mock.patch.dict(
        torch.optim.Optimizer.__init__.__globals__,
        _get_fused_kernels_supported_devices=lambda: ["cpu", "cuda", "mps", DEVICE.type],
    )
    with fused, torch.library._scoped_library("aten", "IMPL") as library:
        # These are reached with no `DeviceTensor` among the arguments, or by ``torch.tensor``.
        for name in _FACTORIES.split():
            packet, _, overload = name.partition(".")
            function = getattr(getattr(aten, packet), overload or "default")
            library.impl(function, _kernel(function), "Lazy")
        _current = Accelerator(float64)
        try:
            yield _current
        finally:
            _current = None


_FACTORIES = """
    _to_copy empty.memory_format empty_strided zeros ones full scalar_tensor eye eye.m linspace
    arange arange.start arange.start_step rand rand.generator randn randn.generator randperm
    randperm.generator randint randint.generator randint.low randint.low_generator
"""


def _kernel(function):
    return lambda *arguments, **options: _run(function, arguments, options)


class DeviceTensor(torch.Tensor):
    """A tensor on `DEVICE`. A test may look at `on_host`, the CPU tensor inside, at no cost."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype is torch.float64 and not _current.has_float64:
            raise TypeError("the simulated accelerator has no float64")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        return _run(function, arguments, options or {})

    def __repr__(self):
        return f"DeviceTensor({self.on_host})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    # Code that asks for the size or the address of the memory gets that of the values.
    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def as_subclass(self, kind):
        """A tensor has only one class, and this one is needed."""
        return self.detach()

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copied, self.requires_grad) if is_parameter else copied

    def __reduce_ex__(self, protocol):
        parts = self.detach().cpu(), self.dtype, str(DEVICE), self.requires_grad
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, parts

    # With these two, ``Module.to`` keeps each parameter the same object, as it does for a GPU.
    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return DeviceTensor(inner["on_host"])


def _run(function, arguments, options):
    """Checks an operation as a GPU would, and runs it on the CPU tensors inside."""
    if _current is None:
        raise RuntimeError("the simulated accelerator is used outside its block")
    if _current.pid != os.getpid():
        raise RuntimeError("cannot use the simulated accelerator in a forked child")
    written = _written(function, arguments, options)
    target = options.get("device") or DEVICE
    if function is aten.copy_.default:
        _count_copy(arguments[1].device, arguments[0].device)
    elif function is aten._to_copy.default:
        _count_copy(arguments[0].device, target)
    else:
        _require_one_device(function, arguments, options, written)
        _current.reads += _waits(function, arguments)
    is_on_device = target.type == DEVICE.type
    if is_on_device and options.get("device"):
        options = options | {"device": torch.device("cpu")}
    inner_arguments, inner_options = tree_map(_inside, (arguments, options))
    result = function(*inner_arguments, **inner_options)
    for tensor in written:
        _follow_shape(tensor)
    originals = {id(_inside(tensor)): tensor for tensor in written}

    def outside(value):
        if id(value) in originals:
            return originals[id(value)]
        return DeviceTensor(value) if torch.is_tensor(value) and is_on_device else value

    return tree_map(outside, result)


def _inside(value):
    return value.on_host if isinstance(value, DeviceTensor) else value


def _written(function, arguments, options):
    """The tensors that the operation changes in place."""
    if not function._schema.is_mutable:
        return []
    declared = function._schema.arguments
    given = dict(zip((each.name for each in declared), arguments, strict=False)) | options
    changed = [given.get(each.name) for each in declared if each.is_write]
    return [each for each in tree_leaves(changed) if torch.is_tensor(each)]


def _count_copy(source, target):
    _current.reads += source.type != "cpu" and target.type == "cpu"
    _current.uploads += source.type == "cpu" and target.type != "cpu"


def _waits(function, arguments):
    if function.overloadpacket is aten.index:
        return any(index is not None and index.dtype is torch.bool for index in arguments[1])
    return function.overloadpacket in _READING


def _require_one_device(function, arguments, options, written):
    if function.overloadpacket in _INDEXING:
        indexed, _, *others = arguments
        arguments = others
        written = [indexed]
    for value in tree_leaves((arguments, options)):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{function} expected a generator on {DEVICE}, but found 'cpu'")
        if torch.is_tensor(value) and value.ndim:
            written = [*written, value]
    if any(tensor.is_cpu for tensor in written):
        raise RuntimeError(f"{function} expected all tensors on one device: found {DEVICE} and cpu")


def _follow_shape(tensor):
    """Some operations, such as ``squeeze_`` and those with ``out``, change a tensor's shape."""
    values = _inside(tensor)
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with torch._C._AutoDispatchBelowAutograd():
            tensor.data = DeviceTensor(values)
