"""Calls to Numba kernels from JAX programs, as XLA foreign function interface (FFI) targets.

A kernel receives C-contiguous arrays whose sizes are known only at run time. It is therefore compiled
once per combination of dtypes and ranks, on first use, and then loaded from Numba's disk cache.
"""

import ctypes
import functools
import hashlib
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

type Kernel = Callable[..., None]
type _Signature = tuple[tuple[str, int], ...]

compile_kernel = numba.njit(
    error_model="numpy", fastmath={"contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
"""Decorator for kernels and their helper functions. They can neither allocate arrays nor raise."""

# Offsets, in 64-bit words, into the structs of `xla/ffi/api/c_api.h`, whose ABI is stable.
_FRAME_EXTENSION, _FRAME_INPUTS, _FRAME_OUTPUTS = 1, 9, 14
_BUFFER_DATA, _BUFFER_DIMENSIONS = 3, 5
_EXTENSION_TYPE, _EXTENSION_METADATA = 1, 3
_METADATA_VERSION, _METADATA_TRAITS = 3, 4
_METADATA_EXTENSION_TYPE = 1
_API_VERSION = 3 << 32  # major version 0 and minor version 3, as two int32

_WORD = ir.IntType(64)
_registration_lock = threading.Lock()


class Buffer(NamedTuple):
    """The shape and dtype of an uninitialized array that a kernel writes."""

    shape: tuple[int, ...]
    dtype: DTypeLike


class _Call(NamedTuple):
    kernel: Kernel
    outputs: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...]
    updated_count: int

    def __call__(self, batched: list[Array], shared: list[Array]) -> list[Array]:
        return _call_on_device(self, batched, shared)


type BatchFunction = Callable[[list[Array], list[Array]], list[Array]]
"""A hashable function of batched and shared arrays that treats the entries of the batch independently."""


def call_kernel(
    kernel: Kernel,
    batched: Sequence[Array],
    shared: Sequence[Array | np.ndarray] = (),
    *,
    updated: Sequence[Array] = (),
    outputs: Sequence[Buffer] = (),
    scratch: Sequence[Buffer] = (),
) -> list[Array]:
    """Run `kernel(*batched, *shared, *updated, *outputs, *scratch)` on the CPU.

    The kernel must treat the entries of the batch independently: `vmap` extends the batch, and a device
    mesh splits it. The call has no derivative, so differentiable callers need `jax.custom_jvp`.

    Args:
        kernel: A function decorated with `compile_kernel`.
        batched: Read-only arrays whose first axis is the batch. At least one is required.
        shared: Read-only arrays without a batch axis.
        updated: Arrays with a batch axis that the kernel modifies. XLA copies them only if necessary.
        outputs: The arrays that the kernel fills. Their shapes exclude the batch axis.
        scratch: Temporary arrays, without a batch axis.

    Returns:
        The new values of `updated`, then the `outputs`.
    """
    call = _Call(kernel, tuple(outputs), tuple(scratch), len(updated))
    return call_with_batching(call, [*batched, *updated], list(shared))


@functools.partial(jax.jit, static_argnums=0)
def call_with_batching(call: BatchFunction, batched: list[Array], shared: list[Array]) -> list[Array]:
    """Return `call(batched, shared)`, with any `vmap` merged into the batch and one call on each device."""
    function = jax.custom_batching.custom_vmap(functools.partial(_call_on_mesh, call))

    @function.def_vmap
    def extend_batch(size: int, is_mapped: list, batched: list[Array], shared: list[Array]) -> tuple:
        def broadcast(array: Array, has_axis: bool) -> Array:
            return array if has_axis else jnp.broadcast_to(array, (size, *array.shape))

        batched = list(map(broadcast, batched, is_mapped[0]))
        if any(is_mapped[1]):
            shared = list(map(broadcast, shared, is_mapped[1]))
            results = lax.map(lambda arrays: call_with_batching(call, *arrays), (batched, shared))
        else:
            results = call_with_batching(call, [lax.collapse(array, 0, 2) for array in batched], shared)
            results = [array.reshape(*batched[0].shape[:2], *array.shape[1:]) for array in results]
        return results, [True] * len(results)

    return function(batched, shared)


def _call_on_mesh(call: BatchFunction, batched: list[Array], shared: list[Array]) -> list[Array]:
    """Split the batch over the devices. XLA itself would gather the operands of a foreign call."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    device_count = math.prod(mesh.shape[axis] for axis in axes)
    if device_count > 1 and len(batched[0]) % device_count == 0:
        split = PartitionSpec(axes)
        call = jax.shard_map(
            call, in_specs=(split, PartitionSpec()), out_specs=split, axis_names=set(axes), check_vma=False
        )
    return call(batched, shared)


def _call_on_device(call: _Call, batched: list[Array], shared: list[Array]) -> list[Array]:
    read_count = len(batched) - call.updated_count
    inputs, updated = [*batched[:read_count], *shared], batched[read_count:]
    buffers = [Buffer(array.shape, array.dtype) for array in updated]
    buffers += [Buffer((len(batched[0]), *shape), dtype) for shape, dtype in call.outputs]
    # Inside `shard_map`, the results vary over every mesh axis over which an operand varies.
    template = sum(lax.full_like(array, 0, np.int32, ()) for array in (*batched, *shared))
    results = [
        jax.typeof(lax.full_like(template, 0, dtype, shape)) for shape, dtype in (*buffers, *call.scratch)
    ]
    signature = tuple((array.dtype.name, array.ndim) for array in (*inputs, *results))
    with _registration_lock:
        target, _ = _register_target(call.kernel, signature, len(inputs))
    aliases = {len(inputs) + index: index for index in range(len(updated))}
    function = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
    return list(function(*inputs, *updated)[: len(buffers)])


@functools.cache
def _register_target(kernel: Kernel, signature: _Signature, input_count: int) -> tuple[str, object]:
    """Compile and register a handler. Return its name, and the object that keeps its code loaded."""
    function = inspect.unwrap(kernel)
    # Numba's cache checks only the handler's own file, so the name covers all other sources.
    paths = [Path(inspect.getfile(function)), *sorted(Path(__file__).parent.rglob("*.py"))]
    key = repr((function.__qualname__, signature, input_count, [path.read_bytes() for path in paths]))
    name = f"projdsl_{function.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    bindings = {"_kernel": kernel, "_read_buffers": _create_buffer_reader(signature, input_count)}
    handler = FunctionType(_handle_call.__code__, globals() | bindings, name)
    handler.__qualname__ = name
    compiled = numba.cfunc(types.int64(types.int64), cache=True, _nrt=False)(handler)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(compiled.address)), platform="cpu")
    return name, compiled


# `_register_target` binds these two names in each copy of `_handle_call`.
_kernel: Kernel
_read_buffers: Callable[[int], tuple[np.ndarray, ...]]


def _handle_call(frame: int) -> int:
    """Answer XLA's metadata query or run the kernel, and return a null error pointer."""
    extension = _cast_to_words(frame)[_FRAME_EXTENSION]
    if extension and _cast_to_words(extension)[_EXTENSION_TYPE] & 0xFFFFFFFF == _METADATA_EXTENSION_TYPE:
        metadata = _cast_to_words(_cast_to_words(extension)[_EXTENSION_METADATA])
        metadata[_METADATA_VERSION] = _API_VERSION
        metadata[_METADATA_TRAITS] = 0
    else:
        _kernel(*_read_buffers(frame))  # noqa: F821
    return 0


@intrinsic
def _cast_to_words(typing_context, address):
    def generate(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], _WORD.as_pointer())

    return types.CPointer(types.int64)(address), generate


def _create_buffer_reader(signature: _Signature, input_count: int) -> Callable:
    """Return an intrinsic that views the buffers of a call frame as a tuple of arrays."""
    array_types = [types.Array(numba.from_dtype(np.dtype(dtype)), rank, "C") for dtype, rank in signature]

    def generate(context, builder, call_signature, arguments):
        def load_word(address, index):
            return builder.load(builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [_WORD(index)]))

        arrays = []
        for index, array_type in enumerate(array_types):
            field, first = (_FRAME_INPUTS, 0) if index < input_count else (_FRAME_OUTPUTS, input_count)
            buffer = load_word(load_word(arguments[0], field), index - first)
            shape = [load_word(load_word(buffer, _BUFFER_DIMENSIONS), k) for k in range(array_type.ndim)]
            item_size = _WORD(np.dtype(signature[index][0]).itemsize)
            strides = [functools.reduce(builder.mul, shape[k + 1 :], item_size) for k in range(len(shape))]
            array = context.make_array(array_type)(context, builder)
            data = builder.inttoptr(load_word(buffer, _BUFFER_DATA), array.data.type)
            populate_array(array, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=None)
            arrays.append(array._getvalue())
        return context.make_tuple(builder, call_signature.return_type, arrays)

    return intrinsic(lambda typing_context, frame: (types.Tuple(array_types)(frame), generate))
