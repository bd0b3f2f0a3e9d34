"""berth.allocator without a GPU. tests/kernels/cuda/fake/frameworks.py runs it under the real frameworks."""

import ctypes
import gc
import sys
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import pytest

from berth import allocator
from berth._paths import LIBRARIES
from berth.errors import DeviceError, InvalidArgument, OutOfMemory

HAS_CUDA = (LIBRARIES / "libberth_malloc.so").exists()
ADDRESS = 1 << 40


class Stream:
    ptr = 0x60


class CupyOutOfMemoryError(MemoryError):
    pass


@pytest.fixture(autouse=True)
def fresh_module(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(allocator, "_options", dict(allocator._options))
    monkeypatch.setattr(allocator, "_torch_allocator", None)


@pytest.fixture
def library(monkeypatch: pytest.MonkeyPatch) -> MagicMock:
    """Stands in for the C interface."""
    calls = MagicMock()
    calls.berth_malloc.side_effect = lambda pointer, *_: setattr(pointer, "value", ADDRESS)
    for number, hook in enumerate(allocator._TORCH_HOOKS.values(), 1):
        setattr(calls, hook, ctypes.c_void_p(number))
    monkeypatch.setattr(allocator, "_library", lambda: calls)
    return calls


@pytest.fixture
def torch(monkeypatch: pytest.MonkeyPatch) -> MagicMock:
    module = MagicMock()
    module._C.__file__ = "torch/_C.so"
    module.cuda.is_initialized.return_value = False
    module.backends.cudnn.benchmark = False
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


@pytest.fixture
def cuda(monkeypatch: pytest.MonkeyPatch) -> Any:
    """Stands in for cupy.cuda. Its `alloc` is the allocator that it was given."""
    module = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: 3),
        memory=SimpleNamespace(OutOfMemoryError=CupyOutOfMemoryError),
        get_current_stream=Stream,
        UnownedMemory=lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, size=size, owner=owner, device=device),
        MemoryPointer=lambda memory, _offset: memory,
    )
    module.set_allocator = lambda function: setattr(module, "alloc", function)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=module))
    return module


def test_the_library_has_every_function_and_checks_the_options(cuda: Any) -> None:
    if not HAS_CUDA:
        with pytest.raises(DeviceError, match="built without CUDA"):
            allocator.use_in_cupy()
        return
    assert all(hasattr(allocator._library(), hook) for hook in allocator._TORCH_HOOKS.values())
    with pytest.raises(InvalidArgument, match="memory_fraction is 40"):
        allocator.use_in_cupy(memory_fraction=40)
    with pytest.raises(InvalidArgument, match="lots"):
        allocator.use_in_cupy(memory_limit="lots")
    assert not hasattr(cuda, "alloc")
    allocator.use_in_cupy(memory_limit="10GiB")
    assert allocator.memory_stats() == (0, 0, 0, 0, 0, 0)


def test_torch_gets_every_hook_once(library: MagicMock, torch: MagicMock) -> None:
    allocator.use_in_torch(memory_fraction=0.4)
    torch.cuda.is_initialized.return_value = True
    allocator.use_in_torch(memory_fraction=0.4)
    plugged = torch.cuda.memory.CUDAPluggableAllocator.return_value
    torch.cuda.memory.change_current_allocator.assert_called_once_with(plugged)
    for number, setter in enumerate(allocator._TORCH_HOOKS, 1):
        getattr(plugged.allocator(), setter).assert_called_once_with(number)

    library.berth_get_memory_stats.side_effect = lambda _device, stats: stats.__init__(1, 2, 3, 4, 5, 6)
    assert torch._C._cuda_memoryStats(0) == {
        "allocated_bytes": {"all": {"current": 1, "peak": 2}},
        "reserved_bytes": {"all": {"current": 3, "peak": 4}},
    }


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda torch: setattr(torch.version, "cuda", None), "has no CUDA"),
        (lambda torch: setattr(torch.cuda.is_initialized, "return_value", True), "before it uses a GPU"),
        (lambda torch: setattr(torch.backends.cudnn, "benchmark", True), "cudnn.benchmark"),
    ],
)
def test_a_torch_that_cannot_take_it_is_left_alone(
    library: MagicMock, torch: MagicMock, spoil: Callable[[MagicMock], None], cause: str
) -> None:
    spoil(torch)
    with pytest.raises(InvalidArgument, match=cause):
        allocator.use_in_torch(memory_fraction=0.4)
    assert not torch.cuda.memory.mock_calls
    assert not library.mock_calls


@pytest.mark.usefixtures("torch", "cuda")
def test_the_second_framework_keeps_the_firsts_limit(library: MagicMock) -> None:
    allocator.use_in_torch(memory_fraction=0.4)
    allocator.use_in_cupy(memory_limit=1 << 30)
    library.berth_configure_memory.assert_called_with(0.4, b"1073741824", True)


def test_a_cupy_block_is_freed_before_its_stream_even_in_a_cycle(library: MagicMock, cuda: Any) -> None:
    allocator.use_in_cupy()
    stream = Stream()
    stream_left = weakref.ref(stream)
    cuda.get_current_stream = stream_left
    freed: list[tuple[int, bool]] = []
    library.berth_free.side_effect = lambda pointer: freed.append((pointer.value, stream_left() is not None))
    memory = cuda.alloc(100)
    assert (memory.ptr, memory.size, memory.device) == (ADDRESS, 100, 3)
    assert library.berth_malloc.call_args.args[1:] == (100, 3, Stream.ptr)
    memory.cycle = (memory, stream)
    del memory, stream
    assert not freed
    gc.collect()
    assert freed == [(ADDRESS, True)]
    assert stream_left() is None


def test_cupy_gets_the_verdict_as_its_own_exception(library: MagicMock, cuda: Any) -> None:
    allocator.use_in_cupy()
    library.berth_malloc.side_effect = OutOfMemory("Verdict: the limit is too low")
    with pytest.raises(CupyOutOfMemoryError, match=r"^Verdict: the limit is too low$"):
        cuda.alloc(100)
    assert library.berth_malloc.call_count == 2, "it collects garbage and tries again"
