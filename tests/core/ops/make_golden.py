"""Writes golden.txt: what PyTorch and Ultralytics compute, in float64, for some rows of the op table.

After a header, each `row NAME` line is followed by a line for the result and one for each input's gradient. These hold
`result` or the input's number, then INDEX:VALUE for the largest element and a sample of the others, in row-major order.
Inputs are not stored: noise() here and in array.h give the same ones.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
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

    def moved(x: Tensor) -> Tensor:
        mean, variance = running()
        functional.batch_norm(nchw(x), mean, variance, training=True, momentum=0.25)
        return torch.cat([mean, variance])

    yield "batch_norm [2, 3, 5, 19] silu", inputs, lambda x, g, b: functional.silu(norm(x, g, b, True, 1e-3))
    yield "batch_norm [2, 3, 5, 19] running", inputs, lambda x, g, b: norm(x, g, b, False)
    yield "moved statistics [2, 3, 5, 19]", inputs[:1], moved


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


def whole(stream: int, shape: Sequence[int], low: float, high: float) -> Tensor:
    return noise(stream, shape, low, high).trunc()


def with_nan_and_infinity(shape: Sequence[int]) -> Tensor:
    values = noise(0, shape, -3, 9).flatten()
    for i in range(0, len(values), 11):
        values[i] = (math.nan, math.inf, -math.inf)[i % 3]
    return values.reshape(tuple(shape))


def no_gradient(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *x: function(*x).detach().double()


def elementwise_rows() -> Iterator[Row]:
    shape = [2, 59]
    unary: list[tuple[str, Callable[[Tensor], Tensor], float, float]] = [
        ("abs", torch.abs, -6, 8),
        ("exp", torch.exp, -6, 8),
        ("log", torch.log, 0.05, 8),
        ("sqrt", torch.sqrt, 0.05, 8),
        ("pow 3", lambda x: x**3, -6, 8),
        ("pow -1.5", lambda x: x**-1.5, 0.5, 8),
        ("pow 0", lambda x: x**0, -6, 8),
        ("clamp", lambda x: x.clamp(-1, 2.5), -6, 8),
        ("leaky_relu", partial(functional.leaky_relu, negative_slope=0.25), -6, 8),
        ("elu", partial(functional.elu, alpha=1.5), -6, 8),
        ("gelu", functional.gelu, -4, 3),
        ("gelu_tanh", partial(functional.gelu, approximate="tanh"), -4, 3),
        ("tanh", torch.tanh, -3, 3),
        ("hardsigmoid", functional.hardsigmoid, -6, 8),
        ("hardswish", functional.hardswish, -6, 8),
    ]
    for name, function, low, high in unary:
        yield name, [noise(0, shape, low, high)], function
        if name in ("exp", "log", "pow 0", "clamp", "elu", "tanh"):
            yield f"{name} of NaN and infinity", [with_nan_and_infinity([79])], no_gradient(function)
    specials = [with_nan_and_infinity([79]), torch.tensor([[math.nan], [math.inf], [1], [-math.inf]])]
    binary = {
        "equal": torch.eq,
        "not_equal": torch.ne,
        "less_equal": torch.le,
        "greater": torch.gt,
        "minimum": torch.minimum,
    }
    for name, operator in binary.items():
        yield f"{name} of NaN and infinity", specials, no_gradient(operator)
    yield "maximum of ties", [whole(0, [59], -3, 3), whole(1, [59], -3, 3)], torch.maximum
    yield "where", [noise(0, [3, 1, 59]), noise(1, [2, 1])], partial(torch.where, whole(2, shape, 0, 2).bool())


def array_rows() -> Iterator[Row]:
    ties, special = [whole(0, [7, 59], -3, 3)], [with_nan_and_infinity([30, 21])]
    folds: dict[str, Callable[..., Tensor]] = {
        "sum": torch.sum,
        "mean": torch.mean,
        "var": torch.var,
        "max": torch.amax,
    }
    for name, fold in folds.items():
        yield f"{name} [3, 4, 1, 5, 19] over [0, 3]", [noise(0, [3, 4, 1, 5, 19])], partial(fold, dim=(0, 3))
    folds = {
        "min": partial(torch.amin, dim=-1),
        "argmax": no_gradient(lambda x: x.argmax(-1)),
        "argmin": no_gradient(lambda x: x.argmin(-1)),
    }
    for name, fold in folds.items():
        yield f"{name} [7, 59] over [1] of ties", ties, fold
        yield f"{name} [30, 21] over [1] of NaN and infinity", special, no_gradient(fold)
    yield "matmul [2, 1, 4, 6] [3, 6, 5]", [noise(0, [2, 1, 4, 6]), noise(1, [3, 6, 5])], torch.matmul
    yield "matmul of a vector", [noise(0, [19]), parameter(1, [2, 19, 3])], torch.matmul
    yield (
        "linear with bias [2, 5, 7]",
        [noise(0, [2, 5, 7]), parameter(1, [19, 7]), parameter(2, [19])],
        functional.linear,
    )
    block = [noise(0, [2, 3, 5, 19])]
    yield "gather [1, 2, 9, 11] on axis 2", block, lambda x: x.gather(2, whole(1, [1, 2, 9, 11], 0, 5).long())
    yield "index_select [2, 4] on axis 1", block, lambda x: x[:, whole(1, [2, 4], 0, 3).long()]
    yield (
        "embedding with padding",
        [noise(0, [7, 19])],
        lambda w: functional.embedding(whole(1, [40], 0, 7).long(), w, -2),
    )
    yield "pad", [noise(0, [3, 19])], lambda x: functional.pad(x, (2, 1), value=4)


def layer_rows() -> Iterator[Row]:
    yield "softmax [2, 5, 7] on axis 1", [noise(0, [2, 5, 7], -3, 3)], lambda x: x.softmax(1)
    yield "log_softmax [3, 59] on axis -1", [noise(0, [3, 59], -3, 3)], lambda x: x.log_softmax(-1)

    def heads(keys: int) -> list[Tensor]:
        return [noise(0, [2, 3, 5, 8], -1, 1), noise(1, [2, 3, keys, 8], -1, 1), noise(2, [2, 3, keys, 9])]

    attention = functional.scaled_dot_product_attention
    yield "attention causal", heads(11), partial(attention, is_causal=True)
    yield "attention masked", heads(3), partial(attention, attn_mask=whole(3, [2, 1, 5, 3], 0, 1.7).bool())
    yield "attention biased", [*heads(11), noise(3, [3, 5, 11], -2, 2)], attention

    def affine(shape: Sequence[int], axes: int = 1) -> list[Tensor]:
        return [noise(0, shape), noise(1, shape[-axes:], 0.5, 3), parameter(2, shape[-axes:])]

    yield (
        "layer_norm [2, 3, 19] [3, 19]",
        affine([2, 3, 19], 2),
        lambda x, g, b: functional.layer_norm(x, g.shape, g, b, 1e-3),
    )
    yield (
        "group_norm [2, 3, 5, 42] in 6",
        affine([2, 3, 5, 42]),
        lambda x, g, b: nhwc(functional.group_norm(nchw(x), 6, g, b, 1e-3)),
    )


def loss_rows() -> Iterator[Row]:
    def cross_entropy(x: Tensor, targets: Tensor, reduction: str, ignored: int = -100) -> Tensor:
        weights = noise(2, x.shape[-1:], 0.5, 2).double()
        return functional.cross_entropy(x, targets, weights, None, ignored, None, reduction, label_smoothing=0.125)

    classes, chances = whole(1, [21], 0, 5).long(), noise(1, [2, 59], 0.02, 0.98)
    for reduction in ("mean", "none"):
        yield (
            f"cross_entropy with every option, {reduction}",
            [noise(0, [21, 5], -3, 3)],
            partial(cross_entropy, targets=classes, reduction=reduction, ignored=1),
        )
    soft = [noise(0, [3, 19], -3, 3), noise(1, [3, 19], 0, 0.1)]
    yield "cross_entropy of probabilities, mean", soft, partial(cross_entropy, reduction="mean")
    ignored = no_gradient(partial(functional.cross_entropy, target=torch.full([3], -100)))
    yield "cross_entropy with all ignored", [noise(0, [3, 5])], ignored
    yield "mse_loss mean", [noise(0, [2, 59]), chances], functional.mse_loss
    yield "l1_loss sum", [noise(0, [2, 59]), chances], partial(functional.l1_loss, reduction="sum")
    yield "smooth_l1_loss mean", [noise(0, [2, 59]), chances], partial(functional.smooth_l1_loss, beta=0.5)
    yield "binary_cross_entropy mean", [noise(0, [2, 59], 0.02, 0.98), chances], functional.binary_cross_entropy
    with_logits, logits = functional.binary_cross_entropy_with_logits, [noise(0, [2, 59], -6, 6), chances]
    yield "binary_cross_entropy_with_logits mean", logits, with_logits
    yield (
        "binary_cross_entropy_with_logits weighted",
        logits,
        partial(with_logits, pos_weight=noise(2, [59], 0.5, 3).double()),
    )


def image_rows() -> Iterator[Row]:
    def row(name: str, function: Callable[..., Tensor], *arguments: object, **options: object) -> Row:
        return name, [noise(0, [2, 7, 6, 11])], lambda x: nhwc(function(nchw(x), *arguments, **options))

    yield row("avg_pool2d overhanging", functional.avg_pool2d, 3, (3, 2), (0, 1), True)
    yield row("avg_pool2d overhanging, without the padding", functional.avg_pool2d, (2, 4), 3, 1, True, False)
    yield row("max_pool2d overhanging", functional.max_pool2d, 3, (3, 2), (0, 1), ceil_mode=True)
    to = "[2, 7, 6, 11] to 3x13"
    yield row(f"adaptive_avg_pool2d {to}", functional.adaptive_avg_pool2d, (3, 13))
    yield row(f"resize nearest {to}", functional.interpolate, (3, 13))
    yield row(f"resize bilinear {to}", functional.interpolate, (3, 13), mode="bilinear")
    yield row(f"resize corners {to}", functional.interpolate, (3, 13), mode="bilinear", align_corners=True)
    yield (
        "conv_transpose2d with every option",
        [noise(0, [1, 4, 3, 6]), parameter(1, [6, 3, 2, 2]), parameter(2, [4])],
        lambda x, w, b: nhwc(
            functional.conv_transpose2d(nchw(x), nchw(w).contiguous(), b, (3, 1), (1, 0), 2, 2, (1, 3))
        ),
    )


def math_rows() -> Iterator[Row]:
    ranges = {"atan": (-3, 4), "erf": (-2, 3), "log1p": (-0.9, 8), "expm1": (-2, 1), "rsqrt": (0.05, 8)}
    for name in (*ranges, "sin", "cos", "floor", "ceil", "round", "trunc", "sign"):
        function = getattr(torch, name)
        yield name, [noise(0, [2, 59], *ranges.get(name, (-6, 8)))], function
        yield f"{name} of NaN and infinity", [with_nan_and_infinity([79])], no_gradient(function)
    for name in ("isnan", "isinf", "isfinite"):
        yield name, [with_nan_and_infinity([79])], no_gradient(getattr(torch, name))
    yield "atan2", [noise(0, [2, 59], -2, 3), noise(1, [59], -2, 3)], torch.atan2
    logarithms = noise(0, [4, 19], -4, 0)
    yield "kl_div by batch", [logarithms, noise(1, [4, 19], 0.05, 1)], partial(functional.kl_div, reduction="batchmean")
    of_logarithms = partial(functional.kl_div, reduction="none", log_target=True)
    yield "kl_div of logarithms", [logarithms, noise(1, [4, 19], -4, 0)], of_logarithms


def sorting_rows() -> Iterator[Row]:
    ties, special = [whole(0, [2, 150], -3, 3)], [with_nan_and_infinity([2, 99])]
    descending = no_gradient(lambda x: x.argsort(descending=True, stable=True))
    yield "sort [2, 150] on axis 1 of ties", ties, lambda x: x.sort(stable=True).values
    yield "argsort descending [2, 150] on axis 1 of ties", ties, descending
    yield "argsort descending [2, 99] on axis 1 of NaN and infinity", special, descending
    yield "topk [2, 1301] on axis 1", [noise(0, [2, 1301])], lambda x: x.topk(50).values
    yield "topk [37, 2, 3] on axis 0", [noise(0, [37, 2, 3])], lambda x: x.topk(1, 0).values
    yield "cumsum [2, 37, 83] on axis 1", [noise(0, [2, 37, 83])], lambda x: x.cumsum(1)
    yield "cumprod [3, 59] on axis 1", [noise(0, [3, 59], 0.8, 1.25)], lambda x: x.cumprod(1)
    yield "cumprod of zeros", [whole(0, [19, 5], -3, 3) * 0.75], lambda x: x.cumprod(1)
    yield "prod of zeros", [whole(0, [19, 3], -3, 3) * 0.75], lambda x: x.prod(1, keepdim=True)
    yield "logsumexp over two axes", [noise(0, [3, 4, 19], 90, 120)], lambda x: x.logsumexp((0, -1))
    yield "logsumexp of NaN and infinity", [with_nan_and_infinity([30, 3])], no_gradient(lambda x: x.logsumexp(1))
    yield "any", [whole(0, [3, 59], 0, 2)], no_gradient(lambda x: x.any(0))
    yield "all", [whole(0, [3, 59], -3, 3)], no_gradient(lambda x: x.all(0))


def indexing_rows() -> Iterator[Row]:
    block, source = noise(0, [2, 5, 19]), noise(1, [2, 41, 43])
    many, one = whole(2, [2, 40, 19], 0, 5).long(), whole(2, [2, 5, 1], 0, 19).long()
    yield "scatter [2, 40, 19] on axis 1", [block], lambda x: x.scatter(1, many, source.double())
    yield "scatter_add [2, 40, 19] on axis 1", [block, source], lambda x, s: x.scatter_add(1, many, s[:, :40, :19])
    yield "scatter without repeats", [block, noise(1, [2, 5, 1])], lambda x, s: x.scatter(2, one, s)
    yield (
        "index_add",
        [noise(0, [7, 75]), noise(1, [9, 75])],
        lambda x, s: x.index_add(0, whole(2, [9], 0, 7).long(), s),
    )
    yield "one_hot", [whole(0, [3, 7], 0, 19)], no_gradient(lambda x: functional.one_hot(x.long(), 19))
    yield "linspace", [], lambda: torch.linspace(-1, 2, 83)

    def accumulated(x: Tensor, values: Tensor) -> Tensor:
        indices = whole(2, [3, 1], -4, 4).long(), whole(3, [7], -19, 19).long()
        return x.transpose(1, 2).index_put(indices, values, accumulate=True).transpose(1, 2)

    def multiplied(x: Tensor, factor: Tensor) -> Tensor:
        y = x.clone()
        y[:, 2] = x[:, 2] * factor
        return y

    x = [noise(0, [4, 5, 19])]
    yield "index by numbers and slices", x, lambda x: x[-1, None, ..., -17:99:3]
    yield "index by a tensor", x, lambda x: x[1:, 2, whole(1, [7], -19, 19).long()]
    yield "index by tensors apart", x, lambda x: x[whole(1, [3, 1], -4, 4).long(), :, whole(2, [7], -19, 19).long()]
    yield "index by a mask", x, lambda x: x[whole(1, [4, 5], 0, 2).bool()]
    yield "index_put accumulating", [*x, noise(1, [7, 5])], accumulated
    yield "masked_fill", x, lambda x: x.masked_fill(whole(1, [5, 19], 0, 2).bool(), -2)
    yield "multiply a slice in place", [*x, noise(1, [19])], multiplied


def rearranging_rows() -> Iterator[Row]:
    x = [noise(0, [2, 5, 83])]
    yield "flip two axes", x, lambda x: x.flip(2, 0)
    yield "roll", x, lambda x: x.roll(7, 1)
    yield "pad by reflecting", x, lambda x: functional.pad(x, (0, 0, 4, 2), "reflect")
    yield "pad by replicating", x, lambda x: functional.pad(x, (3, 0), "replicate")
    yield "pad in a circle", x, lambda x: functional.pad(x, (0, 0, 1, 5), "circular")
    yield "tril", [noise(0, [2, 21, 83])], lambda x: x.tril(55)
    yield "triu", [noise(0, [37, 19])], lambda x: x.triu(-3)
    yield "pixel_shuffle", [noise(0, [2, 3, 5, 76])], lambda x: nhwc(functional.pixel_shuffle(nchw(x), 2))
    yield "pixel_unshuffle", [noise(0, [2, 6, 3, 5])], lambda x: nhwc(functional.pixel_unshuffle(nchw(x), 3))
    equations: dict[str, list[list[int]]] = {
        "bqhd,bkhd->bhqk": [[2, 5, 3, 8], [2, 7, 3, 8]],
        "ij,jk,k->i": [[5, 7], [7, 19], [19]],
        "j, i": [[19], [5]],
        "...ii->...i": [[2, 5, 5]],
        "...ij,...jk": [[2, 1, 3, 5], [4, 5, 7]],
    }
    for equation, shapes in equations.items():
        yield f"einsum {equation}", [noise(i, shape) for i, shape in enumerate(shapes)], partial(torch.einsum, equation)

    def sampled(mode: str, padding: str, aligned: bool, x: Tensor, grid: Tensor) -> Tensor:
        return nhwc(functional.grid_sample(nchw(x), grid, mode, padding, aligned))

    for name in ("zeros", "border aligned", "reflection", "reflection aligned", "nearest"):
        aligned = name.endswith("aligned")
        mode, padding = ("nearest", "zeros") if name == "nearest" else ("bilinear", name.split()[0])
        inputs = [noise(0, [2, 5, 4, 3 if aligned else 19]), noise(1, [2, 3, 13, 2], -1.7, 1.7)]
        yield f"grid_sample {name}", inputs, partial(sampled, mode, padding, aligned)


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
    yield from chain(elementwise_rows(), array_rows(), layer_rows(), loss_rows(), image_rows())
    yield from chain(math_rows(), sorting_rows(), indexing_rows(), rearranging_rows())


def sample(name: str, tensor: Tensor) -> str:
    values = tensor.detach().flatten().numpy()
    random = np.random.default_rng(0)
    # Box gradients are mostly zero, so most of the sample comes from the rest.
    chosen = {
        np.nan_to_num(np.abs(values), posinf=0).argmax(),
        *random.permutation(values.nonzero()[0])[:SAMPLES],
        *random.integers(len(values), size=2),
        *random.permutation((~np.isfinite(values)).nonzero()[0])[:SAMPLES],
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
