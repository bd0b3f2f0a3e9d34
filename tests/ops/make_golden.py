"""Writes golden.txt: what PyTorch and Ultralytics compute, in float64, for some rows of the op table.

After a header, each `row NAME` line is followed by a line for the result and one for each input's gradient. These hold
`result` or the input's number, then INDEX:VALUE for the largest element and a sample of the others, in row-major order.
Inputs are not stored: noise() here and in array.h give the same ones.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import ultralytics
from torch import Tensor
from torch.nn import functional
from ultralytics.utils.loss import v8DetectionLoss
from ultralytics.utils.tal import make_anchors

SEED_STREAM = 100
SAMPLES = 12
STRIDES = (8, 16, 32)
HEIGHT, WIDTH, CLASSES = 64, 96, 3

Label = tuple[float, float, float, float, int]
Row = tuple[str, list[Tensor], Callable[..., Tensor]]


def noise(stream: int, shape: Sequence[int], low: float = -0.5, high: float = 1) -> Tensor:
    bits = np.arange(np.prod(shape, dtype=int), dtype=np.uint32) + np.uint32(0x9E3779B9 * (stream + 1) % 2**32)
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * np.uint32(0x2C1B3C6D)
    return torch.from_numpy((low + (high - low) * (bits >> 8) / 2**24).astype(np.float32)).reshape(tuple(shape))


def parameter(stream: int, shape: Sequence[int]) -> Tensor:
    return noise(stream, shape, -0.75, 1)


def nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def batch_norm_rows() -> Iterator[Row]:
    shape = (2, 3, 5, 19)
    inputs = [noise(0, shape), noise(1, [19], 0.5, 3), parameter(2, [19])]

    def running() -> list[Tensor]:
        return [noise(3, [19]).double(), noise(4, [19], 0.1, 1).double()]

    def norm(x: Tensor, gamma: Tensor, beta: Tensor, training: bool, eps: float = 1e-5) -> Tensor:
        mean, variance = running()
        return nhwc(functional.batch_norm(nchw(x), mean, variance, gamma, beta, training, eps=eps))

    def staged(x: Tensor) -> Tensor:
        mean, variance = running()
        functional.batch_norm(nchw(x), mean, variance, training=True, momentum=0.25)
        return torch.cat([mean, variance])

    yield "batch_norm [2, 3, 5, 19] silu", inputs, lambda x, g, b: functional.silu(norm(x, g, b, True, 1e-3))
    yield "batch_norm [2, 3, 5, 19] running", inputs, lambda x, g, b: norm(x, g, b, False)
    yield "staged statistics [2, 3, 5, 19]", inputs[:1], staged


def update_row(name: str, make: Callable[[list[dict[str, object]]], torch.optim.Optimizer], max_norm: float) -> Row:
    """The table's row stacks more results below the parameters, which are all that this one gives."""

    def two_steps(values: Tensor, *gradients: Tensor) -> Tensor:
        parts = [part.detach().clone() for part in torch.split(values, [2, 3])]
        first = {"params": parts[:1], "lr": 0.1, "momentum": 0.9, "betas": (0.9, 0.99), "weight_decay": 0.05}
        second = {"params": parts[1:], "lr": 0.25, "momentum": 0.5, "betas": (0.5, 0.99), "weight_decay": 0}
        optimizer = make([first, second])
        for gradient in gradients:
            for part, share in zip(parts, torch.split(gradient.detach() / 4, [2, 3]), strict=True):
                part.grad = share
            torch.nn.utils.clip_grad_norm_(parts, max_norm)
            optimizer.step()
        return torch.cat(parts)

    return f"apply_update {name}", [parameter(i, [5, 64]) for i in range(3)], two_steps


def logits(batch: int, slope: float) -> list[Tensor]:
    inputs: list[Tensor] = []
    for stride in STRIDES:
        grid = (batch, HEIGHT // stride, WIDTH // stride)
        inputs.append(noise(len(inputs), (*grid, 64), -1.5, 1.5) - (slope * (torch.arange(64) % 16).double()).float())
        inputs.append(noise(len(inputs), (*grid, CLASSES), -7, 0.5))
    return inputs


def criterion() -> Any:
    head = SimpleNamespace(stride=torch.tensor(STRIDES), nc=CLASSES, reg_max=16)
    gains = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)
    model: Any = SimpleNamespace(parameters=lambda: iter([torch.zeros(1)]), args=gains, model=[head])
    return v8DetectionLoss(model)


def by_anchor(levels: Sequence[Tensor]) -> Tensor:
    return torch.cat([level.flatten(1, 2) for level in levels], 1)


def loss_row(name: str, images: list[list[Label]], slope: float = 0.5) -> Row:
    def loss(*x: Tensor) -> Tensor:
        labels = torch.tensor([(i, *label) for i, image in enumerate(images) for label in image])
        low, high = labels[:, 1:3], labels[:, 3:5]
        boxes = torch.cat([(low + high) / 2, high - low], 1) / torch.tensor([WIDTH, HEIGHT] * 2)
        outputs = {"boxes": by_anchor(x[::2]).mT, "scores": by_anchor(x[1::2]).mT, "feats": [nchw(f) for f in x[::2]]}
        batch = {"batch_idx": labels[:, 0], "cls": labels[:, 5], "bboxes": boxes}
        return torch.div(criterion()(outputs, batch)[0], len(images))

    return f"detection_loss {name}", logits(len(images), slope), loss


def decoded_boxes(*x: Tensor) -> Tensor:
    anchors_of: Callable[..., tuple[Tensor, Tensor]] = make_anchors
    centres, strides = anchors_of([nchw(level) for level in x[::2]], STRIDES)
    return torch.mul(criterion().bbox_decode(centres, by_anchor(x[::2])), strides).detach()


def vision_rows() -> Iterator[Row]:
    typical: list[Label] = [(5.5, 7, 41, 50.25, 0), (20, 10.5, 61.5, 47, 2), (70.5, 30, 81, 39.5, 1)]
    second: list[Label] = [(30.25, 2, 93, 61.5, 1)]
    small: list[Label] = [(9.5, 9, 14, 15.5, 0), (41, 17, 47, 58, 1), (60.5, 33, 90, 39, 2)]
    nested: list[Label] = [(9 + 2.5 * i, 5.5 + i, 83 - 3 * i, 61 - 2.25 * i, i % 3) for i in range(9)]
    yield loss_row("typical", [typical, second])
    yield loss_row("untrained", [typical, second], slope=0)
    yield loss_row("boxes smaller than a cell", [small], slope=2)
    yield loss_row("contested anchors", [nested])
    yield "decoded boxes typical", logits(1, 0.5), decoded_boxes


def rows() -> Iterator[Row]:
    yield "silu [3, 7]", [noise(0, [3, 7], -6, 8)], functional.silu
    yield "sigmoid [3, 7]", [noise(0, [3, 7], -6, 4)], torch.sigmoid
    yield "relu6 [3, 7]", [noise(0, [3, 7], -3, 9)], functional.relu6
    yield "divide [5, 1] [4, 5, 17]", [noise(0, [5, 1]), noise(1, [4, 5, 17], 0.5, 2)], torch.div
    yield "permute", [noise(0, [2, 3, 5, 19])], nchw
    yield "concat rows", [noise(0, [2, 3, 5]), noise(1, [2, 1, 5])], lambda a, b: torch.cat([a, b], 1)
    yield "mean [2, 3, 5, 7]", [noise(0, [2, 3, 5, 7])], torch.mean
    yield "linear [5, 7] [7, 3]", [noise(0, [5, 7]), parameter(1, [3, 7])], functional.linear
    yield (
        "conv2d [2, 7, 11, 6] [4, 2, 3, 3] stride 1x2 padding 0x2 dilation 3x1 groups 2 bias",
        [noise(0, [2, 7, 11, 6]), parameter(1, [4, 2, 3, 3]), parameter(2, [4])],
        lambda x, w, b: nhwc(functional.conv2d(nchw(x), nchw(w), b, (1, 2), (0, 2), (3, 1), 2)),
    )
    yield (
        "conv2d [1, 7, 6, 16] [32, 3, 3, 1] stride 2x2 padding 1x1 dilation 1x1 groups 16",
        [noise(0, [1, 7, 6, 16]), parameter(1, [32, 3, 3, 1])],
        lambda x, w: nhwc(functional.conv2d(nchw(x), nchw(w), None, 2, 1, 1, 16)),
    )
    yield (
        "max_pool2d [1, 9, 8, 7] size 3 stride 2 padding 1",
        [noise(0, [1, 9, 8, 7], -3, -1)],
        lambda x: nhwc(functional.max_pool2d(nchw(x), 3, 2, 1)),
    )
    yield (
        "max_pool2d [1, 5, 4, 18] size 3 stride 1 padding 1",
        [torch.ones(1, 5, 4, 18)],
        lambda x: nhwc(functional.max_pool2d(nchw(x), 3, 1, 1)),
    )
    yield (
        "upsample_nearest [1, 2, 3, 7] by 3",
        [noise(0, [1, 2, 3, 7])],
        lambda x: nhwc(functional.interpolate(nchw(x), scale_factor=3)),
    )
    yield update_row("nesterov, clipped", lambda groups: torch.optim.SGD(groups, momentum=0.9, nesterov=True), 1)
    yield update_row("adamw", lambda groups: torch.optim.AdamW(groups, eps=1e-3), 100)
    yield from batch_norm_rows()
    yield from vision_rows()


def sample(name: str, tensor: Tensor) -> str:
    values = tensor.detach().flatten().numpy()
    random = np.random.default_rng(0)
    # Box gradients are mostly zero, so most of the sample comes from the rest.
    chosen = {
        np.abs(values).argmax(),
        *random.permutation(values.nonzero()[0])[:SAMPLES],
        *random.integers(len(values), size=2),
    }
    return " ".join([name, *(f"{i}:{values[i]:.8g}" for i in sorted(chosen))])


def main() -> None:
    torch.set_default_dtype(torch.float64)
    lines = [f"berth-golden 1 torch {torch.__version__} ultralytics {ultralytics.__version__}"]
    for name, inputs, function in rows():
        leaves = [x.double().requires_grad_() for x in inputs]
        result = function(*leaves)
        lines += [f"row {name}", sample("result", result)]
        if result.requires_grad:
            gradients = torch.autograd.grad(result, leaves, noise(SEED_STREAM, result.shape).double())
            lines += [sample(str(i), gradient) for i, gradient in enumerate(gradients)]
    Path(__file__).with_name("golden.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
