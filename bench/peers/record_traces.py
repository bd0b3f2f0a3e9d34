"""Records the allocations of PyTorch training on the CPU as plain traces, for `berth replay` and the benchmarks.

Usage: record_traces.py FOLDER
"""

import random
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision

Workload = tuple[Callable[[], torch.nn.Module], Callable[[torch.nn.Module], torch.Tensor]]
STEPS = 5


def images(batch: int, sides: list[int]) -> torch.Tensor:
    side = random.choice(sides)
    return torch.randn(batch, 3, side, side)


def transformer() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True) for _ in range(4)))


WORKLOADS: dict[str, Workload] = {
    "resnet18": (torchvision.models.resnet18, lambda model: model(images(8, [160]))),
    "mobilenet_multiscale": (torchvision.models.mobilenet_v2, lambda model: model(images(8, [96, 128, 160, 192]))),
    "densenet121": (torchvision.models.densenet121, lambda model: model(images(4, [128]))),
    "encoder_varlen": (transformer, lambda model: model(torch.randn(8, random.randint(32, 256), 256))),
    "lstm_varlen": (
        lambda: torch.nn.LSTM(256, 256, 2),
        lambda model: model(torch.randn(random.randint(20, 120), 32, 256))[0],
    ),
}


def record(workload: Workload, path: Path) -> None:
    build, forward = workload
    with torch.profiler.profile(profile_memory=True) as profile:
        model = build()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(STEPS):
            torch.autograd.backward(forward(model).square().mean())
            optimizer.step()
            optimizer.zero_grad()

    pending = list(profile.profiler.kineto_results.experimental_event_tree())
    events = []
    while pending:
        node = pending.pop()
        pending += node.children
        if node.tag == torch._C._profiler._EventType.Allocation:
            events.append((node.start_time_ns, node.extra_fields.ptr, node.extra_fields.alloc_size))

    live = set()
    with path.open("x") as file:
        print("op,id,bytes", file=file)
        for _, address, size in sorted(events):
            if size > 0:
                live.add(address)
                print(f"a,{address},{size}", file=file)
            elif address in live:
                live.remove(address)
                print(f"f,{address},", file=file)


def main(arguments: list[str]) -> None:
    if len(arguments) != 1:
        sys.exit(__doc__)
    folder = Path(arguments[0])
    folder.mkdir(parents=True, exist_ok=True)
    for name, workload in WORKLOADS.items():
        random.seed(0)
        record(workload, folder / f"{name}.csv")


if __name__ == "__main__":
    main(sys.argv[1:])
