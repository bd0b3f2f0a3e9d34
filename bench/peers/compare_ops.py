"""Time Berth's ops and training steps beside PyTorch's, on the CPU or a GPU, and print Markdown tables.

Both get the same shapes, and each figure is the best of the rounds' medians. Images are channels-last in both. A
backward figure includes the forward pass, and adds to the gradients of leaves. PyTorch's times include the call from
Python, which is most of the time of a tiny shape.

In bfloat16, a step runs in mixed precision. An op gets bfloat16 inputs, and float32 weights in Berth. PyTorch's weights
are then bfloat16 too, which saves it the casts, except in batch norm and embedding.

On the CPU the two run in turns. On a GPU all of Berth's timings come first, so that it has the card to itself.
"""

import argparse
import gc
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import model_twins as twins
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as f

# An input is its kind and then its shape, as op_timer.cc describes.
Input = tuple[int, ...]
LEAF, FIXED, WEIGHT, STATISTIC, MASK = -1, -2, -3, -4, 0
SIZES = ("tiny", "odd", "large", "huge")  # The last is for GPUs, and an op may lack it.

MATRICES = [(4, 8), (131, 257), (2048, 1024), (16384, 4096)]
IMAGES = [(1, 6, 6, 8), (3, 37, 29, 22), (8, 56, 56, 64), (64, 112, 112, 64)]
PRODUCTS = [(4, 8, 8), (131, 257, 67), (1024, 512, 768), (16384, 768, 3072)]
BATCHES = [(2, 4, 8, 8), (13, 37, 51, 29), (32, 128, 64, 128), (192, 1024, 64, 1024)]
HEADS = [(1, 2, 4, 8), (3, 5, 77, 24), (4, 8, 512, 64), (16, 12, 1024, 64)]


@dataclass
class Op:
    name: str
    call: Callable[..., Tensor]
    inputs: Callable[..., list[Input]] = lambda *shape: [(LEAF, *shape)]
    shapes: list[tuple[int, ...]] | None = None
    images: bool = False  # Inputs of four axes are NHWC, which PyTorch sees as NCHW.
    float32_weights: bool = False  # In PyTorch too.


def two(*shape: int) -> list[Input]:
    return [(LEAF, *shape)] * 2


def and_target(*shape: int) -> list[Input]:
    return [(LEAF, *shape), (FIXED, *shape)]


def and_affine(*shape: int) -> list[Input]:
    return [(LEAF, *shape), (WEIGHT, shape[-1]), (WEIGHT, shape[-1])]


def image_op(name: str, call: Callable[..., Tensor], inputs: Callable[..., list[Input]] = Op.inputs) -> Op:
    return Op(name, call, inputs, list(IMAGES), images=True)


def and_filters(size: int) -> Callable[..., list[Input]]:
    return lambda n, h, w, c: [(LEAF, n, h, w, c), (WEIGHT, c, size, size, c), (WEIGHT, c)]


def scattered(m: int, n: int) -> list[Input]:
    return [*two(m, n), (n, m, n)]


def by_rows(m: int, n: int) -> list[Input]:
    return [*two(m, n), (m, m)]


def masked(*shape: int) -> list[Input]:
    return [(LEAF, *shape), (MASK, *shape)]


def fixed(*shape: int) -> list[Input]:
    return [(FIXED, *shape)]


def attention(name: str, causal: bool) -> Op:
    return Op(name, partial(f.scaled_dot_product_attention, is_causal=causal), lambda *s: [(LEAF, *s)] * 3, list(HEADS))


FAMILIES = {
    "arithmetic": [
        Op("add", torch.add, two),
        Op("multiply", torch.mul, two),
        Op("add_row", torch.add, lambda m, n: [(LEAF, m, n), (LEAF, n)]),
        Op("divide_by_column", torch.div, lambda m, n: [(LEAF, m, n), (LEAF, m, 1)]),
        Op("less", torch.lt, two),
        Op("where", torch.where, lambda *shape: [(MASK, *shape), *two(*shape)]),
    ],
    "activations": [
        Op("relu", torch.relu),
        Op("silu", f.silu),
        Op("gelu", f.gelu),
        Op("tanh", torch.tanh),
        Op("exp", torch.exp),
        Op("log", torch.log),
        Op("sqrt", torch.sqrt),
    ],
    "reductions": [
        Op("sum", torch.sum),
        Op("sum_first_axis", lambda x: x.sum(0)),
        Op("mean_last_axis", lambda x: x.mean(-1)),
        Op("max_last_axis", lambda x: x.amax(-1)),
        Op("argmax", lambda x: x.argmax(-1)),
        Op("var", lambda x: x.var(-1)),
    ],
    "products": [
        Op("matmul", torch.matmul, lambda m, k, n: [(LEAF, m, k), (LEAF, k, n)], list(PRODUCTS)),
        Op("matmul_batched", torch.matmul, lambda b, m, k, n: [(LEAF, b, m, k), (LEAF, b, k, n)], list(BATCHES)),
        Op("matmul_by_vector", torch.matmul, lambda m, n: [(LEAF, m, n), (LEAF, n)]),
        Op("linear", f.linear, lambda m, k, n: [(LEAF, m, k), (WEIGHT, n, k), (WEIGHT, n)], list(PRODUCTS)),
    ],
    "layout": [
        Op("transpose", lambda x: x.mT.contiguous()),
        Op("slice", lambda x: x[:, 1 : x.shape[1] // 2 + 1].contiguous()),
        Op("concat", lambda *x: torch.cat(x, -1), two),
        Op("gather", lambda x, i: x.gather(-1, i), lambda m, n: [(LEAF, m, n), (n, m, n)]),
        Op("embedding", lambda w, i: f.embedding(i, w), lambda m, n: [(WEIGHT, m, n), (m, m)], float32_weights=True),
    ],
    "images": [
        image_op("conv2d", partial(f.conv2d, padding=1), and_filters(3)),
        image_op("conv_transpose2d", partial(f.conv_transpose2d, stride=2, padding=1), and_filters(4)),
        image_op("max_pool2d", lambda x: f.max_pool2d(x, 3, 2, 1)),
        image_op("avg_pool2d", lambda x: f.avg_pool2d(x, 2)),
        image_op("global_avg_pool", lambda x: f.adaptive_avg_pool2d(x, 1)),
        image_op("resize_nearest", partial(f.interpolate, scale_factor=2)),
        image_op("resize_bilinear", lambda x: f.interpolate(x, [n * 3 // 2 for n in x.shape[2:]], mode="bilinear")),
    ],
    "norms": [
        Op(
            "batch_norm",
            lambda x, g, b, mean, variance: f.batch_norm(x, mean, variance, g, b, training=True),
            lambda *shape: and_affine(*shape) + [(STATISTIC, shape[-1])] * 2,
            list(IMAGES),
            images=True,
            float32_weights=True,
        ),
        Op("layer_norm", lambda x, g, b: f.layer_norm(x, g.shape, g, b), and_affine),
        image_op("group_norm", lambda x, g, b: f.group_norm(x, 2, g, b), and_affine),
    ],
    "attention": [
        Op("softmax", lambda x: x.softmax(-1)),
        Op("softmax_first_axis", lambda x: x.softmax(0)),
        attention("attention", causal=False),
        attention("attention_causal", causal=True),
        Op("dropout", lambda x: f.dropout(x, 0.1)),
    ],
    "functions": [
        *(Op(name, getattr(torch, name)) for name in ("sin", "atan", "erf", "floor", "round", "sign", "log1p")),
        Op("rsqrt", torch.rsqrt),
        Op("isnan", torch.isnan),
        Op("atan2", torch.atan2, two),
        Op("kl_div", partial(f.kl_div, reduction="batchmean"), and_target),
    ],
    "scans": [
        Op("sort", lambda x: x.sort(stable=True).values),
        Op("topk", lambda x: x.topk(5).values),
        Op("cumsum", lambda x: x.cumsum(-1)),
        Op("cumsum_first_axis", lambda x: x.cumsum(0)),
        Op("cumprod", lambda x: x.cumprod(-1)),
        Op("prod", lambda x: x.prod(-1)),
        Op("logsumexp", lambda x: x.logsumexp(-1)),
    ],
    "indexing": [
        Op("scatter", lambda x, s, i: x.scatter(-1, i, s), scattered),
        Op("scatter_add", lambda x, s, i: x.scatter_add(-1, i, s), scattered),
        Op("index_add", lambda x, s, i: x.index_add(0, i, s), by_rows),
        Op("index_put", lambda x, s, i: x.index_put((i,), s), by_rows),
        Op("index_by_tensor", lambda x, i: x[i], lambda m, n: [(LEAF, m, n), (m, m)]),
        Op("index_by_mask", lambda x, mask: x[mask], masked),
        Op("masked_fill", lambda x, mask: x.masked_fill(mask, -1), masked),
        Op("one_hot", lambda i, like: f.one_hot(i, len(like)), lambda m, n: [(n, m), (FIXED, n)]),
    ],
    "rearranging": [
        Op("clone", torch.clone),
        Op("add_in_place", Tensor.add_, lambda *shape: fixed(*shape) * 2),
        Op("flip", lambda x: x.flip(-1)),
        Op("roll", lambda x: x.roll(3, -1)),
        Op("tril", torch.tril),
        image_op("pad_reflect", lambda x: f.pad(x, (1, 1, 1, 1), "reflect")),
        image_op("pixel_shuffle", lambda x: f.pixel_shuffle(x, 2), lambda n, h, w, c: [(LEAF, n, h, w, c // 4 * 4)]),
        image_op(
            "grid_sample",
            lambda x, grid: f.grid_sample(x, grid.permute(0, 2, 3, 1), align_corners=False),
            lambda n, h, w, c: [(LEAF, n, h, w, c), (LEAF, n, h, w, 2)],
        ),
        Op(
            "einsum",
            partial(torch.einsum, "bik,bjk->bij"),
            lambda b, m, k, n: [(LEAF, b, m, k), (LEAF, b, n, k)],
            list(BATCHES),
        ),
    ],
    "creation": [
        Op("linspace", lambda x: torch.linspace(0, 1, x.numel(), device=x.device), fixed),
        Op("rand", lambda x: torch.rand(x.shape, device=x.device), fixed),
        Op("randn", lambda x: torch.randn(x.shape, device=x.device), fixed),
        Op("randint", lambda x: torch.randint(1000, x.shape, device=x.device), fixed),
        Op("multinomial", lambda x: x.multinomial(1), fixed),
    ],
    "losses": [
        Op("cross_entropy", f.cross_entropy, lambda m, n: [(LEAF, m, n), (n, m)]),
        Op("bce_with_logits", f.binary_cross_entropy_with_logits, and_target),
        Op("mse_loss", f.mse_loss, and_target),
        Op("smooth_l1_loss", f.smooth_l1_loss, and_target),
    ],
}


@dataclass
class Model:
    make: Callable[[], nn.Module]
    inputs: Callable[..., list[Input]]  # The model's input and the targets, from one of the two shapes.
    on_cpu: tuple[int, ...]
    on_gpu: tuple[int, ...]


def labelled(classes: int) -> Callable[..., list[Input]]:
    return lambda n, *rest: [(FIXED, n, *rest), (classes, n)]


def segmented(*shape: int) -> list[Input]:
    return [(FIXED, *shape), (2, *shape[:3])]


def text(*shape: int) -> list[Input]:
    return [(256, *shape)] * 2


MODELS = {
    "resnet18": Model(torchvision.models.resnet18, labelled(1000), (8, 224, 224, 3), (128, 224, 224, 3)),
    "resnet50": Model(torchvision.models.resnet50, labelled(1000), (4, 224, 224, 3), (128, 224, 224, 3)),
    "unet": Model(partial(twins.UNet, 3, 2, 32, 4), segmented, (4, 128, 128, 3), (32, 256, 256, 3)),
    "vit": Model(twins.VisionTransformer, labelled(1000), (4, 224, 224, 3), (128, 224, 224, 3)),
    "gpt": Model(partial(twins.Transformer, 1024, 768, 12, 12, 0), text, (1, 256), (16, 1024)),
    "lstm": Model(partial(twins.StatelessLstm, 256), text, (32, 64), (256, 128)),
    "classifier": Model(twins.classifier, labelled(10), (128, 28, 28, 1), (1024, 28, 28, 1)),
    "transformer": Model(partial(twins.Transformer, 128, 128, 4, 4, 0.1), text, (16, 128), (128, 128)),
    "transformer_no_dropout": Model(partial(twins.Transformer, 128, 128, 4, 4, 0), text, (16, 128), (128, 128)),
}


class Case(NamedTuple):
    name: str
    inputs: tuple[Input, ...]
    backward: bool
    seconds: float


class Timing(NamedTuple):
    seconds: float = math.inf  # Infinite if it failed.
    memory: int = 0  # The peak of reserved bytes.


def make_input(description: Input, backward: bool, images: bool, dtype: torch.dtype, device: str) -> Tensor:
    kind, *shape = description
    if kind >= 0:
        return torch.randint(kind, shape, device=device) if kind != MASK else torch.rand(shape, device=device) > 0.5
    values = (torch.rand(shape, device=device) * 0.99 + 0.01).to(dtype)
    if images and len(shape) == 4:
        values = values.permute(0, 3, 1, 2)
    return values.requires_grad_(backward and kind in (LEAF, WEIGHT))


def time_calls(call: Callable[[], object], seconds: float, on_gpu: bool) -> Timing:
    """As in op_timer.cc."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    if on_gpu:
        batch(5)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        batch(4)
    batch(1)
    count = int(seconds / 10 / batch(1)) + 1
    times: list[float] = []
    while sum(times) * count < seconds:
        times.append(batch(count))
    return Timing(statistics.median_low(times), torch.cuda.max_memory_reserved() if on_gpu else 0)


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.on_gpu = args.device == "gpu"
        self.device = "cuda" if self.on_gpu else "cpu"
        self.dtype: torch.dtype = getattr(torch, args.dtype)
        self.timer: subprocess.Popen[str] | None = None
        self.timed_ahead: dict[Case, Timing] = {}
        self.records: list[dict[str, Any]] = []
        self.has_failed = False

    def time_berth(self, case: Case) -> Timing:
        if self.timer is None:
            command = [self.args.timer, str(self.args.threads), self.args.device, self.args.dtype]
            self.timer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self.timer.stdin is not None and self.timer.stdout is not None
        described = (",".join(map(str, each)) for each in case.inputs)
        print(case.name, case.seconds, int(case.backward), *described, file=self.timer.stdin, flush=True)
        answer = self.timer.stdout.readline().split() or sys.exit(f"{self.args.timer} ended in {case.name}")
        if answer != ["failed"]:
            return Timing(float(answer[0]), int(answer[1]))
        print(f"Berth failed in {case.name}", file=sys.stderr)
        self.has_failed = True
        self.close_timer()  # A GPU may be unusable after an error.
        return Timing()

    def close_timer(self) -> None:
        if self.timer is not None:
            self.timer.communicate()
        self.timer = None

    def time_ahead(self, cases: list[Case]) -> None:
        for case in cases:
            self.timed_ahead[case] = min(self.time_berth(case) for _ in range(self.args.rounds))
        self.close_timer()

    def run(self, case: Case, peers: dict[str, Callable[[], Callable[[], object]]]) -> dict[str, Timing]:
        """Times Berth, and the call that each of the `peers` makes. Only one of those is in memory at a time."""
        best = {"berth": self.timed_ahead.get(case, Timing())}
        for name, make in peers.items():
            call = make()
            for _ in range(self.args.rounds):
                if not self.on_gpu and name == "eager":
                    time.sleep(0.01)  # OpenMP's threads spin for a while after their work.
                    best["berth"] = min(best["berth"], self.time_berth(case))
                best[name] = min(best.get(name, Timing()), time_calls(call, case.seconds, self.on_gpu))
            del call
            if case.name in MODELS:
                if name == "compiled":
                    torch.compiler.reset()
                gc.collect()
        timings = {name: each._asdict() if each.seconds < math.inf else None for name, each in best.items()}
        self.records.append({"name": case.name, "inputs": case.inputs, "backward": case.backward} | timings)
        if self.args.json:
            self.args.json.write_text(json.dumps(self.records))
        return best

    def op_inputs(self, op: Op, case: Case, device: str) -> list[Tensor]:
        def dtype(kind: int) -> torch.dtype:
            return torch.float32 if op.float32_weights and kind <= WEIGHT else self.dtype

        return [make_input(each, case.backward, op.images, dtype(each[0]), device) for each in case.inputs]

    def op_case(self, op: Op, size: str, backward: bool) -> Case | None:
        """None if the op lacks that size, or a gradient."""
        cases = [Case(op.name, tuple(op.inputs(*each)), backward, self.args.seconds) for each in op.shapes or MATRICES]
        if backward and not op.call(*self.op_inputs(op, cases[0], "cpu")).requires_grad:
            return None
        return dict(zip(SIZES, cases, strict=False)).get(size)

    def op_call(self, op: Op, case: Case) -> Callable[[], object]:
        inputs = self.op_inputs(op, case, self.device)
        if not case.backward:
            return partial(op.call, *inputs)
        seed = torch.ones_like(op.call(*inputs))
        return lambda: torch.autograd.backward(op.call(*inputs), seed)

    def op_cell(self, op: Op, case: Case | None) -> str:
        if case is None:
            return "-"
        ours, theirs = (each.seconds for each in self.run(case, {"eager": partial(self.op_call, op, case)}).values())
        if ours == math.inf:
            return "failed"
        return f"{theirs / ours:.2f}" + (f" ({ours * 1e6:.1f})" if self.args.times else "")

    def step_case(self, name: str) -> Case:
        batch, *rest = MODELS[name].on_gpu if self.on_gpu else MODELS[name].on_cpu
        return Case(name, tuple(MODELS[name].inputs(self.args.batch or batch, *rest)), False, 50 * self.args.seconds)

    def step_call(self, case: Case, mode: str | None = None) -> Callable[[], object]:
        model = MODELS[case.name].make().to(self.device)
        for parameter in model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        x, targets = (make_input(each, False, True, self.dtype, self.device) for each in case.inputs)

        def loss_of(x: Tensor, targets: Tensor) -> Tensor:
            with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                return f.cross_entropy(model(x).flatten(0, -2), targets.flatten())

        forward = torch.compile(loss_of, mode=mode) if mode else loss_of

        def step() -> None:
            optimizer.zero_grad()
            torch.autograd.backward(forward(x, targets))
            optimizer.step()

        return step

    def step_row(self, case: Case) -> dict[str, str]:
        peers: dict[str, Callable[[], Callable[[], object]]] = {"eager": partial(self.step_call, case)}
        if self.args.compile != "none":
            peers["compiled"] = partial(self.step_call, case, self.args.compile)
        timings = self.run(case, peers)
        ours = timings["berth"].seconds
        row = {"Training step": case.name, "Berth, ms": f"{ours * 1e3:.1f}" if ours < math.inf else "failed"}
        for name in peers:
            row[f"{name.title()} PyTorch, ms"] = f"{timings[name].seconds * 1e3:.1f}"
            row[f"Speed beside {name}"] = f"{timings[name].seconds / ours:.2f}x"
        if self.on_gpu:
            row |= {f"{name.title()}, MiB": str(each.memory >> 20) for name, each in timings.items()}
        return row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("only", nargs="*", help=f"`ops`, `steps`, an op, a family ({', '.join(FAMILIES)}) or {', '.join(MODELS)}")
    add("--timer", default="build/release/bin/op_timer")
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--dtype", choices=["float32", "bfloat16"], help="default: float32 on the CPU, and bfloat16 on a GPU")
    add("--compile", metavar="MODE", help="torch.compile's mode for steps, or `none`; on a GPU: reduce-overhead")
    add("--sizes", help=f"some of {','.join(SIZES)}; default: all on a GPU, and all but the last on the CPU")
    add("--batch", type=int, help="for steps, in place of each model's own")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--rounds", type=int, help="default: 2")
    add("--seconds", type=float, help="for each timing of an op; a step gets 50 times as long; default: 0.02")
    add("--short", action="store_true", help="change the defaults to one brief round, one size and no compiling")
    add("--times", action="store_true", help="show Berth's microseconds beside each speed")
    add("--json", type=Path, help="also write every timing to this file")
    args = parser.parse_args()
    on_gpu = args.device == "gpu"
    sizes = SIZES if on_gpu else SIZES[:-1]
    args.sizes = args.sizes.split(",") if args.sizes else sizes[-1:] if args.short else sizes
    args.dtype = args.dtype or ("bfloat16" if on_gpu else "float32")
    args.compile = args.compile or ("reduce-overhead" if on_gpu and not args.short else "none")
    args.rounds = args.rounds or (1 if args.short else 2)
    args.seconds = args.seconds or (0.005 if args.short else 0.02)
    known = {"ops", "steps", *MODELS, *FAMILIES, *(op.name for family in FAMILIES.values() for op in family)}
    if unknown := (set(args.only) - known) | (set(args.sizes) - set(SIZES)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    return args


def print_row(cells: list[str], is_header: bool = False) -> None:
    print(f"| {' | '.join(cells)} |" + (f"\n{'|---' * len(cells)}|" if is_header else ""), flush=True)


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.benchmark = True
    comparison = Comparison(args)

    def chosen(*names: str) -> bool:
        return not args.only or any(name in args.only for name in names)

    ops = [op for family, members in FAMILIES.items() for op in members if chosen("ops", family, op.name)]
    rows = [[comparison.op_case(op, size, backward) for backward in (False, True) for size in args.sizes] for op in ops]
    steps = [comparison.step_case(name) for name in MODELS if chosen("steps", name)]
    if comparison.on_gpu:
        comparison.time_ahead([case for row in rows for case in row if case] + steps)

    if ops:
        first, *rest = args.sizes
        print_row(["Op", f"Forward: {first}", *rest, f"With backward: {first}", *rest], is_header=True)
    for op, cases in zip(ops, rows, strict=True):
        print_row([op.name, *(comparison.op_cell(op, case) for case in cases)])
    for case in steps:
        row = comparison.step_row(case)
        if case is steps[0]:
            print()
            print_row(list(row), is_header=True)
        print_row(list(row.values()))
    comparison.close_timer()
    sys.exit(comparison.has_failed)


if __name__ == "__main__":
    main()
