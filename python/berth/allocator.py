"""Berth's GPU allocator under PyTorch and CuPy.

Call `use_in_torch` or `use_in_cupy` at the start of a program. Both frameworks then share one pool on each card. The
limit covers the whole process, as nvidia-smi shows it, and no allocation fails because of fragmentation.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import os
import weakref
from typing import Any, NamedTuple

from berth._paths import LIBRARIES
from berth.errors import BerthError, DeviceError, InvalidArgument, OutOfMemory

__all__ = ["MemoryStats", "empty_cache", "memory_stats", "reset_peak_stats", "use_in_cupy", "use_in_torch"]


class MemoryStats(NamedTuple):
    """The figures of one card's pool, in bytes. `outside` is the context, the libraries and a margin for them."""

    in_use: int
    peak_in_use: int
    reserved: int
    peak_reserved: int
    outside: int
    limit: int


_Stats = ctypes.c_size_t * len(MemoryStats._fields)
_ERRORS: dict[int, type[BerthError]] = {1: OutOfMemory, 2: InvalidArgument, 3: DeviceError}
_SIGNATURES: dict[str, list[Any]] = {
    "berth_configure_memory": [ctypes.c_double, ctypes.c_char_p, ctypes.c_bool],
    "berth_malloc": [ctypes.POINTER(ctypes.c_void_p), ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p],
    "berth_free": [ctypes.c_void_p],
    "berth_empty_cache": [],
    "berth_get_memory_stats": [ctypes.c_int, _Stats],
    "berth_reset_peak_stats": [ctypes.c_int],
    "berth_torch_attach": [ctypes.c_char_p],
}
_TORCH_HOOKS = {
    "set_record_stream_fn": "berth_torch_record_stream",
    "set_reset_fn": "berth_torch_empty_cache",
    "set_memory_fraction_fn": "berth_torch_set_memory_fraction",
    "set_begin_allocate_to_pool": "berth_torch_begin_pool",
    "set_end_allocate_to_pool_fn": "berth_torch_end_pool",
    "set_release_pool": "berth_torch_release_pool",
}

_options: dict[str, Any] = {"memory_fraction": 1.0, "memory_limit": None, "allow_growth": True}
_torch_allocator: object | None = None


def use_in_torch(
    memory_fraction: float | None = None, memory_limit: int | str | None = None, allow_growth: bool | None = None
) -> None:
    """Makes PyTorch take its GPU memory from Berth's allocator. Call it before PyTorch first uses a GPU.

    Args:
        memory_fraction: The most that the process may hold of each card's memory, in (0, 1].
        memory_limit: The same in bytes, or such as "10GiB". If both are given, the smaller holds.
        allow_growth: False takes the whole limit at first use.

    An option that is left out keeps its value. Running out of memory raises `torch.OutOfMemoryError`.
    """
    global _torch_allocator
    torch: Any = importlib.import_module("torch")
    if _torch_allocator is None:
        _require_usable(torch)
    _configure(memory_fraction=memory_fraction, memory_limit=memory_limit, allow_growth=allow_growth)
    if _torch_allocator is not None:
        return
    library = _library()
    library.berth_torch_attach(os.fsencode(torch._C.__file__))
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library._name, "berth_torch_malloc", "berth_torch_free")
    for setter, hook in _TORCH_HOOKS.items():
        getattr(allocator.allocator(), setter)(ctypes.cast(getattr(library, hook), ctypes.c_void_p).value)
    torch.cuda.memory.change_current_allocator(allocator)
    _torch_allocator = allocator
    _serve_statistics(torch)


def use_in_cupy(
    memory_fraction: float | None = None, memory_limit: int | str | None = None, allow_growth: bool | None = None
) -> None:
    """Makes CuPy take the memory of new arrays from Berth's allocator. The options are those of `use_in_torch`.

    Running out of memory raises `cupy.cuda.memory.OutOfMemoryError`.
    """
    cupy: Any = importlib.import_module("cupy")
    _configure(memory_fraction=memory_fraction, memory_limit=memory_limit, allow_growth=allow_growth)
    cupy.cuda.set_allocator(functools.partial(_allocate_for_cupy, cupy.cuda))


def memory_stats(device: int = 0) -> MemoryStats:
    """The figures of the pool on CUDA's card of that number. They are zero until its first allocation."""
    stats = _Stats()
    _library().berth_get_memory_stats(device, stats)
    return MemoryStats(*stats)


def reset_peak_stats(device: int = 0) -> None:
    """Lowers the peaks to the current values."""
    _library().berth_reset_peak_stats(device)


def empty_cache() -> None:
    """Waits for the cards, and gives all free pages back for other processes."""
    _library().berth_empty_cache()


@functools.cache
def _library() -> ctypes.CDLL:
    path = LIBRARIES / "libberth_malloc.so"
    if not path.exists():
        raise DeviceError(f"Berth was built without CUDA ({path} is missing). Install the toolkit and build it again")
    library = ctypes.CDLL(str(path))
    library.berth_last_error.restype = ctypes.c_char_p

    def check(status: Any, *_: object) -> Any:
        if status != 0:
            raise _ERRORS.get(status, BerthError)(library.berth_last_error().decode(errors="replace"))

    for name, arguments in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = arguments
        function.errcheck = check
    return library


def _configure(**given: Any) -> None:
    options = _options | {name: value for name, value in given.items() if value is not None}
    limit = None if options["memory_limit"] is None else str(options["memory_limit"]).encode()
    _library().berth_configure_memory(float(options["memory_fraction"]), limit, options["allow_growth"])
    _options.update(options)


def _require_usable(torch: Any) -> None:
    if torch.version.cuda is None:
        raise InvalidArgument("use_in_torch: this build of PyTorch has no CUDA")
    if torch.cuda.is_initialized():
        raise InvalidArgument("use_in_torch: PyTorch already uses its own allocator. Call this before it uses a GPU")
    if torch.backends.cudnn.benchmark:
        raise InvalidArgument(
            "use_in_torch: PyTorch supports torch.backends.cudnn.benchmark only with its own allocator. Turn it off"
        )


def _serve_statistics(torch: Any) -> None:
    """PyTorch has no hook for these, and memory_allocated() and its relatives would raise or give zero."""

    def nested_stats(device: int) -> dict[str, object]:
        stats = memory_stats(device)
        return {
            "allocated_bytes": {"all": {"current": stats.in_use, "peak": stats.peak_in_use}},
            "reserved_bytes": {"all": {"current": stats.reserved, "peak": stats.peak_reserved}},
        }

    torch._C._cuda_memoryStats = torch._C._accelerator_getDeviceStats = nested_stats
    torch._C._cuda_resetPeakMemoryStats = torch._C._accelerator_resetPeakStats = reset_peak_stats
    torch._C._cuda_resetAccumulatedMemoryStats = torch._C._accelerator_resetAccumulatedStats = lambda _device: None
    torch._C._accelerator_isAllocatorInitialized = torch.cuda.is_initialized
    torch._C._accelerator_emptyCache = empty_cache


class _Owner:
    """CuPy keeps this alive for as long as an array uses its block."""


def _allocate_for_cupy(cuda: Any, size: int) -> Any:
    library = _library()
    device, stream, pointer = cuda.runtime.getDevice(), cuda.get_current_stream(), ctypes.c_void_p()
    try:
        try:
            library.berth_malloc(pointer, size, device, stream.ptr)
        except OutOfMemory:
            gc.collect()  # As CuPy's own pool does, for arrays that only a reference cycle keeps alive.
            library.berth_malloc(pointer, size, device, stream.ptr)
    except OutOfMemory as verdict:
        stats = memory_stats(device)
        error = cuda.memory.OutOfMemoryError(size, stats.in_use, stats.limit)
        error.args = verdict.args
        raise error from None
    owner = _Owner()
    # The finalizer holds the stream, which must outlive the block.
    weakref.finalize(owner, lambda _stream: library.berth_free(pointer), stream).atexit = False
    return cuda.MemoryPointer(cuda.UnownedMemory(pointer.value or 0, size, owner, device), 0)
