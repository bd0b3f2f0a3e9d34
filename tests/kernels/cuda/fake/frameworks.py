"""Runs berth.allocator under the real PyTorch and CuPy, over the fake driver. No kernel runs.

Usage: frameworks.py BUILD_FOLDER torch|cupy ...

It needs the target malloc_over_fake, and the frameworks' builds for the toolkit's major version of CUDA.
"""

import ctypes
import importlib
import os
import sys
import tempfile
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

MIB = 1 << 20
GIB = 1 << 30


def load_allocator(library: Path, folder: Path) -> Any:
    """Imports the checkout's berth.allocator without the rest of the package, and points it at `library`."""
    package = types.ModuleType("berth")
    package.__path__ = [str(Path(__file__).parents[4] / "python" / "berth")]
    sys.modules["berth"] = package
    (folder / "libberth_malloc.so").symlink_to(library)
    vars(importlib.import_module("berth._paths"))["LIBRARIES"] = folder
    return importlib.import_module("berth.allocator")


def message_of(kind: type[BaseException], call: Callable[[], object]) -> str:
    try:
        call()
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__} was raised")


def check_torch(allocator: Any, fake: ctypes.CDLL) -> None:
    torch: Any = importlib.import_module("torch")
    allocator.use_in_torch(memory_fraction=0.1)

    def take(size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    # The fraction holds, and a checkerboard of free blocks serves one large request.
    blocks = [take(256 * MIB) for _ in range(29)]
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 29 * 256 * MIB
    assert "Verdict: the limit is too low" in message_of(torch.OutOfMemoryError, lambda: take(GIB))
    del blocks[::2]
    blocks.append(take(3 * GIB))
    assert fake.fake_process_bytes() <= 8 * GIB
    del blocks
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0 < torch.cuda.max_memory_reserved()

    side = torch.cuda.Stream()
    shared = take(MIB)
    address = shared.data_ptr()
    shared.record_stream(side)
    fake.fake_be_busy()
    del shared
    assert take(MIB).data_ptr() != address
    torch.cuda.synchronize()
    assert take(MIB).data_ptr() == address

    graph = torch.cuda.CUDAGraph()
    warnings.filterwarnings("ignore", "The CUDA Graph is empty")
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        address = take(64 * MIB).data_ptr()
        assert take(64 * MIB).data_ptr() == address
    torch.cuda.empty_cache()
    with torch.cuda.stream(side):
        assert take(64 * MIB).data_ptr() != address
    assert torch.cuda.memory_allocated() >= 64 * MIB
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() < MIB

    assert "use_in_torch" in message_of(RuntimeError, lambda: torch.cuda.set_per_process_memory_fraction(0.5))
    assert "does not yet support" in message_of(RuntimeError, torch.cuda.MemPool)


def check_cupy(allocator: Any, _fake: ctypes.CDLL) -> None:
    cupy: Any = importlib.import_module("cupy")
    # CuPy links its own CUDA runtime, which the fake cannot replace.
    cupy.cuda.runtime.getDevice = lambda: 0
    cupy.cuda.get_current_stream = lambda: types.SimpleNamespace(ptr=0)
    allocator.use_in_cupy(memory_fraction=0.1)
    cycle: list[object] = [cupy.cuda.alloc(5 * GIB)]
    cycle.append(cycle)
    del cycle
    part = cupy.cuda.alloc(5 * GIB) + 512
    assert allocator.memory_stats().in_use // GIB == 5
    assert "Verdict: the limit is too low" in message_of(
        cupy.cuda.memory.OutOfMemoryError, lambda: cupy.cuda.alloc(5 * GIB)
    )
    del part
    assert allocator.memory_stats().in_use < MIB
    assert cupy.cuda.alloc(0).ptr == 0


def main(arguments: list[str]) -> None:
    if len(arguments) < 2:
        sys.exit(__doc__)
    library = Path(arguments[0]).absolute() / "tests/kernels/cuda/fake/libmalloc_over_fake.so"
    if os.environ.get("LD_PRELOAD") != str(library):
        os.execve(sys.executable, [sys.executable, __file__, *arguments], os.environ | {"LD_PRELOAD": str(library)})
    fake = ctypes.CDLL(str(library))
    fake.fake_process_bytes.restype = ctypes.c_size_t
    with tempfile.TemporaryDirectory() as folder:
        allocator = load_allocator(library, Path(folder))
        for framework in arguments[1:]:
            {"torch": check_torch, "cupy": check_cupy}[framework](allocator, fake)
            print(f"{framework}: ok")


if __name__ == "__main__":
    main(sys.argv[1:])
