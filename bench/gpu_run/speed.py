"""The detectors' training steps beside PyTorch's: their time, and the memory that they reserve."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .host import BCCD, Host, with_data
from .steps import Command, Outcome, Outcomes, Step, no_report
from .verdict import MET, NOT_MEASURED, Row, trouble, trouble_in

BERTH, TRAINER, EAGER, GRAPHS, AUTOTUNE = "Berth", "Ultralytics' trainer", "eager", "reduce-overhead", "max-autotune"
# Each figure is the time with the first option over the time with the second.
DEFAULTS = "defaults"
OPTIONS = {
    "The gain of capture": ("capture=false", DEFAULTS),
    "The gain of tuning": (DEFAULTS, "tune=true"),
    "The cost of determinism": (DEFAULTS, "deterministic=false"),
}
HOST_STEP, HOST_PEER = "The host's processor, Berth", "The host's processor, PyTorch in bfloat16"
LEAST_AMX_SPEED = 2
MOST_MEMORY = 0.4


@dataclass(frozen=True)
class Case:
    """A training step, which is a part of its own."""

    title: str
    model: str
    imgsz: int
    batch: int
    least_speed: float | None = None
    most_ms: float | None = None
    # What version 0.1.0 reserved.
    most_mib: int | None = None

    @property
    def peers(self) -> tuple[str, ...]:
        return (TRAINER, EAGER, GRAPHS, AUTOTUNE) if self.model.startswith("yolo") else (EAGER, GRAPHS, AUTOTUNE)

    def name(self, side: str) -> str:
        return f"{self.title}, batch {self.batch}, {side}"

    def settings(self, host: Host, steps: int) -> list[str]:
        imgsz, batch, steps = (64, self.batch // 8, 2) if host.rehearsal else (self.imgsz, self.batch, steps)
        return [f"--model={self.model}", f"--imgsz={imgsz}", f"--batch={batch}", f"--steps={steps}"]

    def bench(self, host: Host, *options: str, steps: int = 200, cache: str = "timed") -> Command:
        return host.berth("bench", *self.settings(host, steps), *options, cache=cache)

    def peer(self, host: Host, script: str, *options: str, cache: str = "timed") -> Command:
        device = f"--device={'cpu' if host.rehearsal else 'cuda:0'}"
        return host.peer(script, *self.settings(host, 60), device, *options, cache=cache)

    def peer_step(self, host: Host, *options: str, cache: str = "timed") -> Command:
        precision = [] if host.rehearsal else ["--bf16"]
        return self.peer(host, "peer_step.py", "--channels-last", *precision, *options, cache=cache)

    def timed(self, host: Host) -> Step:
        return Step(self.name(BERTH), self.bench(host, steps=50), seconds=3)

    def alone(self, host: Host) -> Iterator[Step]:
        yield self.timed(host)
        yield host.traced(self.name("timeline"), f"{self.model}_{self.batch}", self.bench(host, steps=3))

    def compiled(self, host: Host, mode: str) -> Iterator[Step]:
        command = self.peer_step(host, f"--compile={mode}", cache=f"{self.model}-{self.batch}-{mode}")
        # The timed process then finds its kernels compiled, and has cuDNN try its own on an idle card.
        name = self.name(f"compiling for {mode}")
        yield Step(name, replace(command, words=(*command.words, "--steps=1")), lane=name, read=no_report)
        yield Step(self.name(mode), command, seconds=35, after=name)

    def __call__(self, host: Host) -> Iterator[Step]:
        yield self.timed(host)
        yield Step(self.name(EAGER), self.peer_step(host), seconds=20)
        yield from self.compiled(host, GRAPHS)
        if TRAINER in self.peers:
            yield Step(self.name(TRAINER), self.peer(host, "peer_trainer_step.py"), seconds=20)


CASES = {
    "yolov8n_16": Case("YOLOv8n", "yolov8n", 640, 16, least_speed=5, most_ms=4, most_mib=662),
    "yolov8n_64": Case("YOLOv8n", "yolov8n", 640, 64, least_speed=3.5, most_ms=12.5, most_mib=2496),
    "yolov8l_16": Case("YOLOv8l", "yolov8l", 640, 16, least_speed=2.6, most_ms=22, most_mib=3664),
    "yolo11n_16": Case("YOLO11n", "yolo11n", 640, 16, least_speed=4),
    "yolo26n_16": Case("YOLO26n", "yolo26n", 640, 16, least_speed=4),
    "ssd_16": Case("SSD-MobileNetV2", "ssd-mobilenetv2", 300, 16, most_ms=3, most_mib=550),
}
HEADLINE = CASES["yolov8n_16"]


def detectors(host: Host) -> Iterator[Step]:
    for case in CASES.values():
        yield from case.alone(host)


def max_autotune(host: Host) -> Iterator[Step]:
    yield from HEADLINE(host)
    yield from (replace(step, optional=True) for step in HEADLINE.compiled(host, AUTOTUNE))


def options(host: Host) -> Iterator[Step]:
    for option in dict.fromkeys(itertools.chain(*OPTIONS.values())):
        words = [] if option == DEFAULTS else [option]
        yield Step(HEADLINE.name(option), HEADLINE.bench(host, *words, cache=option))


def amx(host: Host) -> Iterator[Step]:
    settings = [*replace(HEADLINE, batch=8).settings(host, 5), f"--threads={len(os.sched_getaffinity(0))}"]
    ours = host.program(host.bin / "berth", "bench", *settings, "device=cpu", "--json", needs_card=False)
    theirs = host.peer("peer_step.py", *settings, "--channels-last", "--bf16")
    has_amx = host.rehearsal or "amx_bf16" in Path("/proc/cpuinfo").read_text()
    for name, command in ((HOST_STEP, ours), (HOST_PEER, theirs)):
        yield Step(name, command if has_amx else replace(command, obstacle="the processor has no AMX"))


def profile(host: Host) -> Iterator[Step]:
    folder = [f"project={host.out.parent}", f"name={host.out.stem}-profile"]
    yield Step(HEADLINE.name("profile"), HEADLINE.bench(host, "profile=true", *folder, steps=10), seconds=5)


def micro(host: Host) -> Iterator[Step]:
    length = "--benchmark_list_tests=true" if host.rehearsal else "--benchmark_min_time=0.05"
    for program in sorted(host.bin.glob("*_bench")):
        needs_gpu = program.name.startswith("gpu_")
        # The first takes a data set and commands of its own.
        if program.name == "dataset_bench" or (needs_gpu and host.rehearsal):
            continue
        command = host.program(program, "--benchmark_format=json", length, needs_card=needs_gpu)
        if program.name == "loader_bench":
            command = with_data(replace(command, words=(program, BCCD / "data.yaml", *command.words[1:])))
        step = Step(program.name, command, seconds=30, optional=True)
        yield replace(step, read=no_report) if host.rehearsal else step


def milliseconds(outcome: Outcome) -> float:
    return float(1000 * outcome.report["batch"] / outcome.report["images_per_s"])


def mebibytes(outcome: Outcome) -> float:
    return float(outcome.report["peak_reserved_bytes"] / (1 << 20))


def against_baseline(
    outcomes: Outcomes, case: Case, show: Callable[[Outcome], str], judge: Callable[[Outcome, Outcome], Row], row: Row
) -> Row:
    """Judges Berth's step by the fastest peer's. If a peer but max-autotune is lacking, a success does not count."""
    sides = {side: outcomes[case.name(side)] for side in (BERTH, *case.peers)}
    shown = {side: f"{side} {show(outcome)}" for side, outcome in sides.items() if outcome.passed}
    if BERTH not in shown or len(shown) == 1:
        return row.lacks("; ".join([*shown.values(), trouble(sides)]))
    baseline = min((side for side in shown if side != BERTH), key=lambda side: milliseconds(sides[side]))
    shown[baseline] += " (the baseline)"
    row = judge(sides[BERTH], sides[baseline])
    row.note = "; ".join(shown.values()) + (f". The baseline lacks {trouble(sides)}" if trouble(sides) else "")
    if row.verdict == MET and sides.keys() - shown.keys() - {AUTOTUNE}:
        row.verdict = NOT_MEASURED
    return row


def speed_row(outcomes: Outcomes, case: Case) -> Row:
    row = Row(case.name("speed"), f"At least {case.least_speed:g}x" if case.least_speed else "")

    def judge(ours: Outcome, theirs: Outcome) -> Row:
        ratio = milliseconds(theirs) / milliseconds(ours)
        return row.judge(f"{ratio:.2f}x", ratio >= (case.least_speed or 0))

    return against_baseline(outcomes, case, lambda outcome: f"{milliseconds(outcome):.2f} ms", judge, row)


def reserved_row(outcomes: Outcomes, case: Case) -> Row:
    row = Row(case.name("memory against PyTorch's"), f"At most {MOST_MEMORY}x")

    def judge(ours: Outcome, theirs: Outcome) -> Row:
        ratio = mebibytes(ours) / mebibytes(theirs)
        return row.judge(f"{ratio:.2f}x", ratio <= MOST_MEMORY)

    return against_baseline(outcomes, case, lambda outcome: f"{mebibytes(outcome):,.0f} MiB", judge, row)


def own_memory_row(outcomes: Outcomes, case: Case) -> Row:
    row = Row(case.name("memory"), f"At most {case.most_mib:,} MiB" if case.most_mib else "")
    outcome = outcomes[case.name(BERTH)]
    if note := trouble({BERTH: outcome}):
        return row.lacks(note)
    return row.judge(f"{mebibytes(outcome):,.0f} MiB", round(mebibytes(outcome)) <= (case.most_mib or 0))


def step_row(outcomes: Outcomes, case: Case) -> Row:
    row = Row(case.name("a step"), f"At most {case.most_ms:g} ms" if case.most_ms else "")
    outcome = outcomes[case.name(BERTH)]
    if note := trouble({BERTH: outcome}):
        return row.lacks(note)
    note = f"In {outcome.report['dtype']}, {'' if outcome.report['graph'] else 'not '}replayed as a graph"
    return row.judge(f"{milliseconds(outcome):.2f} ms", milliseconds(outcome) <= (case.most_ms or 0), note)


def option_row(outcomes: Outcomes, figure: str) -> Row:
    row = Row(figure)
    sides = {option: outcomes[HEADLINE.name(option)] for option in OPTIONS[figure]}
    if note := trouble(sides):
        return row.lacks(note)
    first, second = map(milliseconds, sides.values())
    times = "; ".join(f"{option} {milliseconds(outcome):.2f} ms" for option, outcome in sides.items())
    return row.judge(f"{first / second:.2f}x", True, HEADLINE.name(times))


def amx_row(outcomes: Outcomes) -> Row:
    row = Row("YOLOv8n on the host's processor, against PyTorch in bfloat16", f"At least {LEAST_AMX_SPEED}x")
    if note := trouble_in(outcomes, HOST_STEP, HOST_PEER):
        return row.lacks(note)
    ours, theirs = (milliseconds(outcomes[name]) for name in (HOST_STEP, HOST_PEER))
    note = f"Berth {ours:.0f} ms in {outcomes[HOST_STEP].report['dtype']}; PyTorch {theirs:.0f} ms"
    return row.judge(f"{theirs / ours:.2f}x", theirs / ours >= LEAST_AMX_SPEED, note)


def rows(outcomes: Outcomes) -> Iterator[Row]:
    for case in CASES.values():
        for row in (step_row, speed_row, own_memory_row, reserved_row):
            yield row(outcomes, case)
    for figure in OPTIONS:
        yield option_row(outcomes, figure)
    yield amx_row(outcomes)
