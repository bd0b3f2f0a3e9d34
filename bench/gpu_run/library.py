"""Users' own models and large ops, through op_timer and compare_ops.py."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .host import Host
from .steps import Command, Outcomes, Step
from .verdict import Row, trouble_in

OPS = "Large ops beside eager PyTorch"
LEAST_OP_SPEED = 0.9


@dataclass(frozen=True)
class Model:
    title: str
    # As op_timer reads them, at the sizes that compare_ops.py takes on a GPU, and for a rehearsal.
    inputs: str
    tiny_inputs: str
    least_speed: float
    # What version 0.1.0 reserved.
    most_mib: int


MODELS = {
    "resnet18": Model("ResNet-18, batch 128", "-2,128,224,224,3 1000,128", "-2,2,32,32,3 1000,2", 1.4, 1332),
    "gpt": Model("The GPT, 16 x 1,024", "256,16,1024 256,16,1024", "256,1,8 256,1,8", 1.1, 5776),
}


def timer(host: Host, model: str, seconds: float) -> Command:
    line = f"{model} {seconds} 0 {MODELS[model].tiny_inputs if host.rehearsal else MODELS[model].inputs}"
    settings = ("2", "cpu", "float32") if host.rehearsal else ("8", "gpu", "bfloat16")
    return host.program("sh", "-c", 'echo "$0" | "$@"', line, host.bin / "op_timer", *settings, cache=model)


def models(host: Host) -> Iterator[Step]:
    def read(stdout: str) -> dict[str, float]:
        seconds, reserved = map(float, stdout.split())
        return {"seconds": seconds, "memory": reserved}

    for name, model in MODELS.items():
        yield Step(f"{model.title}, Berth", timer(host, name, 0.3), seconds=5, read=read)
        yield host.traced(f"{model.title}, timeline", name, timer(host, name, 0.01))


def comparison(host: Host, name: str, only: str, seconds: float, *options: str) -> Step:
    # PyTorch must not see the libraries that Berth brings, so a script gives those to the timer alone.
    timer_script, results = host.scratch / "op_timer.sh", host.scratch / f"compare-{only}.json"
    command = host.program(host.bin / "op_timer", cache=only)
    variables = [f"{key}={value}" for key, value in command.environment.items()]

    def prepare() -> None:
        timer_script.write_text(f'#!/bin/sh\nexec {shlex.join(["env", *variables, str(command.words[0])])} "$@"\n')
        timer_script.chmod(0o755)

    size = ["--short", "--sizes=tiny", "--batch=1"] if host.rehearsal else ["--device=gpu", *options]
    peer = host.peer("compare_ops.py", only, f"--timer={timer_script}", f"--json={results}", *size)
    return Step(name, peer, seconds=seconds, prepare=prepare, read=lambda _: json.loads(results.read_text()))


def ops(host: Host) -> Iterator[Step]:
    yield comparison(host, OPS, "ops", 40, "--sizes=huge", "--rounds=1")


def model_peers(host: Host) -> Iterator[Step]:
    for name, model in MODELS.items():
        yield comparison(host, f"{model.title}, beside PyTorch", name, 120)


def other_models(host: Host) -> Iterator[Step]:
    for name in ("resnet50", "unet", "vit"):
        yield replace(comparison(host, f"{name}, beside PyTorch", name, 120), optional=True)


def speed_of(record: dict[str, Any]) -> float:
    """Against the faster of eager and compiled PyTorch."""
    return float(
        min(record[peer]["seconds"] for peer in ("eager", "compiled") if record.get(peer)) / record["berth"]["seconds"]
    )


def model_rows(outcomes: Outcomes, model: Model) -> Iterator[Row]:
    alone, beside = f"{model.title}, Berth", f"{model.title}, beside PyTorch"
    step, memory = Row(f"{model.title}, a step"), Row(f"{model.title}, memory", f"At most {model.most_mib:,} MiB")
    if note := trouble_in(outcomes, alone):
        yield from (step.lacks(note), memory.lacks(note))
    else:
        mib = round(outcomes[alone].report["memory"] / (1 << 20))
        yield step.judge(f"{outcomes[alone].report['seconds'] * 1e3:.2f} ms", True)
        yield memory.judge(f"{mib:,} MiB", mib <= model.most_mib)

    speed = Row(f"{model.title}, speed", f"At least {model.least_speed:g}x")
    if note := trouble_in(outcomes, beside):
        yield speed.lacks(note)
    else:
        (record,) = outcomes[beside].report
        times = (
            f"{side} {record[side]['seconds'] * 1e3:.2f} ms"
            for side in ("berth", "eager", "compiled")
            if record.get(side)
        )
        yield speed.judge(f"{speed_of(record):.2f}x", speed_of(record) >= model.least_speed, "; ".join(times))


def op_row(outcomes: Outcomes) -> Row:
    row = Row("The slowest large op, against eager PyTorch", f"At least {LEAST_OP_SPEED}x")
    if note := trouble_in(outcomes, OPS):
        return row.lacks(note)
    slowest = sorted(outcomes[OPS].report, key=speed_of)[:5]
    note = "; ".join(
        f"{each['name']}{' with its gradient' * each['backward']} {speed_of(each):.2f}x" for each in slowest
    )
    return row.judge(f"{speed_of(slowest[0]):.2f}x", speed_of(slowest[0]) >= LEAST_OP_SPEED, note)


def rows(outcomes: Outcomes) -> Iterator[Row]:
    for model in MODELS.values():
        yield from model_rows(outcomes, model)
    yield op_row(outcomes)
