"""Trains one PyTorch model under PyTorch's own allocator and under Berth's, and compares the two.

Usage: torch_on_berth.py [--fraction 0.1] [--steps 60]

Each side gets the same memory fraction, in a process of its own. It trains on images whose size changes at every step,
which a second stream prepares, and then replays a captured step. Last, it takes memory until it is refused, frees every
other block and asks for one large block. Prints one JSON object.
"""

import argparse
import contextlib
import importlib
import json
import os
import subprocess
import sys
import time
from typing import Any

import torch
from torch import nn

SIDES = ("torch", "berth")
BATCH, CLASSES = 32, 10
IMAGE_SIDES = (96, 224, 128, 192, 160)
BLOCK = 64 << 20


class Residual(nn.Sequential):  # type: ignore[misc, unused-ignore]
    def __init__(self, width: int) -> None:
        super().__init__(*convolution(width, width, 1), *convolution(width, width, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = x + super().forward(x)
        return result


def convolution(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


class Training:
    def __init__(self, device: str) -> None:
        torch.manual_seed(0)
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, 32), (32, 64), (64, 128), (128, 256)):
            layers += [*convolution(inputs, outputs, 2), Residual(outputs)]
        self.model = nn.Sequential(*layers, nn.Conv2d(256, CLASSES, 1)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.labels = torch.arange(BATCH, device=device) % CLASSES

    def images(self, side: int) -> torch.Tensor:
        """Noise whose brightness tells the class."""
        return torch.randn(BATCH, 3, side, side, device=self.labels.device) + self.labels.view(-1, 1, 1, 1) / CLASSES

    def step(self, images: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(images).mean((2, 3)), self.labels)
        torch.autograd.backward(loss)
        self.optimizer.step()
        return loss.detach()


def train_eagerly(training: Training, steps: int) -> tuple[list[float], float]:
    """The losses, and the milliseconds a step."""
    cuda: Any = torch.cuda
    loading, main = cuda.Stream(), cuda.current_stream()
    cuda.synchronize()
    start = time.perf_counter()
    losses = []
    for step in range(steps):
        with cuda.stream(loading):
            images = training.images(IMAGE_SIDES[step % len(IMAGE_SIDES)])
        main.wait_stream(loading)
        # If the allocator ignored this, the next batches would overwrite one that a step still reads.
        images.record_stream(main)
        losses.append(training.step(images))
    return torch.stack(losses).tolist(), 1e3 * (time.perf_counter() - start) / steps


def train_captured(training: Training, steps: int) -> list[float]:
    cuda: Any = torch.cuda
    images, stream, graph = training.images(IMAGE_SIDES[0]), cuda.Stream(), cuda.CUDAGraph()
    cuda.synchronize()
    with cuda.stream(stream):
        training.step(images)
    training.optimizer.zero_grad()
    with cuda.graph(graph, stream=stream):
        loss = training.step(images)
    losses = []
    for _ in range(steps):
        # If this were given the graph's memory, the replay would overwrite it.
        bystander = torch.ones(BLOCK // 4, device="cuda")
        graph.replay()
        losses.append(loss.item() * bystander.min().item() * bystander.max().item())
    return losses


class Card:
    def __init__(self) -> None:
        self.id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self.total, self.used_before = map(float, self.query("--query-gpu=memory.total,memory.used")[0])

    def query(self, what: str) -> list[list[str]]:
        command = ["nvidia-smi", f"--id={self.id}", what, "--format=csv,noheader,nounits"]
        return [line.split(", ") for line in subprocess.check_output(command, text=True).splitlines()]

    def own_mib(self) -> float:
        """If nvidia-smi does not list this process, as in a container, the card's use less what it was before."""
        for row in self.query("--query-compute-apps=pid,used_memory"):
            if row[0] == str(os.getpid()) and row[-1].isdigit():
                return float(row[-1])
        return float(self.query("--query-gpu=memory.used")[0][0]) - self.used_before


def fill(card: Card) -> dict[str, object]:
    blocks: list[torch.Tensor] = []
    try:
        while True:
            blocks.append(torch.full((BLOCK // 4,), len(blocks), dtype=torch.int32, device="cuda"))
    except torch.OutOfMemoryError as error:
        result: dict[str, object] = {"refusal": str(error), "full_mib": card.own_mib(), "large_block_fits": False}
    del blocks[::2]
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.zeros(max(len(blocks) - 2, 1) * BLOCK, dtype=torch.uint8, device="cuda")
        result["large_block_fits"] = True
    result["blocks_intact"] = all(bool((block == 2 * i + 1).all()) for i, block in enumerate(blocks))
    return result


def measure(side: str, fraction: float, steps: int) -> dict[str, object]:
    card = Card()
    if side == "berth":
        importlib.import_module("berth.allocator").use_in_torch(memory_fraction=fraction)
    else:
        torch.cuda.set_per_process_memory_fraction(fraction)
    torch.backends.cudnn.deterministic = True
    training = Training("cuda")
    losses, _ = train_eagerly(training, 2 * len(IMAGE_SIDES))
    timed = [train_eagerly(training, steps) for _ in range(3)]
    figures = {
        "step_ms": sorted(milliseconds for _, milliseconds in timed)[1],
        "total_mib": card.total,
        "training_mib": card.own_mib(),
        "peak_reserved_mib": torch.cuda.max_memory_reserved() / (1 << 20),
    }
    losses += [loss for some, _ in timed for loss in some] + train_captured(training, 10)
    return {"losses": losses, **figures, **fill(card)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fraction", type=float, default=0.1, help="of the card's memory")
    parser.add_argument("--steps", type=int, default=60, help="in each of three timed rounds")
    parser.add_argument("--side", choices=SIDES, help="run only this one, in this process")
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure(args.side, args.fraction, args.steps)))
        return
    sides = {side: json.loads(subprocess.check_output([sys.executable, *sys.argv, f"--side={side}"])) for side in SIDES}
    theirs, ours = (torch.tensor(sides[side]["losses"], dtype=torch.float64) for side in SIDES)
    speed = sides["torch"]["step_ms"] / sides["berth"]["step_ms"]
    print(json.dumps({"loss_difference": (ours - theirs).abs().max().item(), "speed": speed, **sides}))


if __name__ == "__main__":
    main()
