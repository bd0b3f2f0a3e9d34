"""Whether Berth is right on the card: its tests, alone and under compute-sanitizer, and a training run."""

import hashlib
import json
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from .host import BCCD, Host, with_data, with_variables
from .steps import FAILED, Command, Outcome, Outcomes, Step, no_report
from .verdict import Row, trouble, trouble_in

ON_CARD = "*/Gpu:*/GPU"
OP_TABLE, PARITY, STREAMS = "The op table", "The detectors' parity with PyTorch", "The allocator's stream tests"
OWN_KERNELS, TUNING, OTHERS = "Berth's own convolutions", "The test of tuning", "The other tests on the card"
# A case belongs to the first suite that its name matches.
SUITES = {
    OP_TABLE: "OpTable",
    PARITY: "Parity",
    STREAMS: "AllocatorStreams",
    OWN_KERNELS: "OwnKernels",
    TUNING: "Tuning",
    OTHERS: "",
}
PLAIN = "plain"
# Failed API calls are left to the tests, and races inside NVIDIA's kernels to NVIDIA.
TOOLS = {"memcheck": ["--report-api-errors", "no"], "racecheck": ["--kernel-name", "kns=berth"]}
# Racecheck fails inside the libraries' 16-bit kernels, so it runs only the suites and rows that call none of those.
SUITES_OF = {PLAIN: list(SUITES), "memcheck": list(SUITES), "racecheck": [OP_TABLE, PARITY, STREAMS, OWN_KERNELS]}
LIBRARY_ROWS = "conv|matmul|linear|attention|einsum"
# It checked nothing. After the second it may exit with 0.
SANITIZER_FAULTS = ("Device not supported", "terminated before first instrumented API call")
# The least mAP50 and mAP50-95 of 50 epochs on BCCD, which are about 0.05 under what a CPU reaches.
DETECTORS = {
    "yolov8n": (0.78, 0.48),
    "yolo11n": (0.77, 0.46),
    "yolo26n": (0.78, 0.48),
    "ssd-mobilenetv2": (0.71, 0.42),
}


def devices(host: Host) -> Iterator[Step]:
    yield Step("berth devices", host.program(host.bin / "berth", "devices", "--json", needs_card=False), seconds=2)
    yield Step("berth doctor", host.berth("doctor"), seconds=5)
    if not host.rehearsal:
        yield Step("nvidia-smi", Command(("nvidia-smi",), obstacle=host.no_card), seconds=2, read=no_report)


def gtest(name: str, command: Command, file: Path, lane: str) -> Step:
    def read(stdout: str) -> dict[str, Any]:
        report: dict[str, Any] = {"passed": [], "failed": [], "skipped": []}
        for suite in json.loads(file.read_text())["testsuites"]:
            for case in suite["testsuite"]:
                kind = "failed" if "failures" in case else "passed" if case["result"] == "COMPLETED" else "skipped"
                report[kind].append(f"{case['classname']}.{case['name']}")
        report["findings"] = sum(map(int, re.findall(r"^=+ \w+ SUMMARY: (\d+)", stdout, re.MULTILINE)))
        return report

    words = (*command.words, f"--gtest_output=json:{file}")
    return Step(name, replace(command, words=words), lane, read=read)


@cache
def cases_on_card(host: Host) -> dict[str, dict[Path, list[str]]]:
    """By suite and program."""
    wanted = "OpTable.MatchesPyTorch/CpuOneThread:*/CPU" if host.rehearsal else ON_CARD
    cases: dict[str, dict[Path, list[str]]] = {suite: defaultdict(list) for suite in SUITES}
    for program in sorted(host.bin.glob("*_test")):
        try:
            listing = host.ask(program.name, "--gtest_list_tests", f"--gtest_filter={wanted}")
        except subprocess.SubprocessError:
            cases[OTHERS][program].append(wanted)  # Its step then says what is wrong.
            continue
        fixture = ""
        for line in filter(str.strip, listing.splitlines()):
            if line.startswith(" "):
                case = fixture + line.split()[0]
                cases[next(suite for suite, word in SUITES.items() if word in case)][program].append(case)
            else:
                fixture = line.split()[0]
    return cases


def suite_steps(host: Host, tool: str, suites: list[str]) -> Iterator[Step]:
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    prefix = []
    if tool != PLAIN:
        prefix = [sanitizer or "compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *TOOLS[tool]]
        prefix += ["--require-cuda-init", "no"] if host.rehearsal else []
    for suite in suites:
        programs = cases_on_card(host)[suite]
        if not programs:
            yield Step(f"{suite}, {tool}: all", Command((), obstacle="no such test runs on a card"), read=no_report)
        for program, cases in programs.items():
            key = f"{tool}-{program.name}-{SUITES[suite]}"
            command = host.program(*prefix, program, f"--gtest_filter={':'.join(cases)}", cache=key)
            if tool == "racecheck":
                command = with_variables(command, BERTH_TEST_FLOAT32_ROWS=LIBRARY_ROWS)
            if prefix and not sanitizer:
                command = replace(command, obstacle="compute-sanitizer is not installed")
            yield gtest(f"{suite}, {tool}: {program.name}", command, host.scratch / f"{key}.json", lane=key)


def tests(host: Host) -> Iterator[Step]:
    yield from suite_steps(host, PLAIN, list(SUITES))


def sanitizer(host: Host) -> Iterator[Step]:
    for tool in TOOLS:
        yield from suite_steps(host, tool, [suite for suite in SUITES_OF[tool] if suite != OP_TABLE])


def table_sanitizer(host: Host) -> Iterator[Step]:
    for tool in TOOLS:
        yield from suite_steps(host, tool, [OP_TABLE])


def all_tests(host: Host) -> Iterator[Step]:
    programs = sorted(host.bin.glob("*_test"), key=lambda program: (program.name != "nccl_test", program.name))
    for program in programs[:2] if host.rehearsal else programs:
        command = host.program(program, "--gtest_brief=1", f"--gtest_filter=-{ON_CARD}", needs_card=False, cache="all")
        step = gtest(program.name, command, host.scratch / f"{program.name}.json", lane="all_tests")
        yield replace(step, optional=True)


def tensors_digest(checkpoint: Path) -> str:
    """Of the weights, their average and the optimizer's state. The header is left out, as it holds times."""
    content = checkpoint.read_bytes()
    return hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()


def bccd_names(model: str) -> tuple[str, str, str]:
    """Of the unbroken run, the killed one, and its resumption."""
    return f"BCCD, {model}", f"BCCD, {model}, killed", f"BCCD, {model}, resumed"


def bccd_runs(host: Host, model: str) -> Iterator[Step]:
    epochs, *size = (4, "imgsz=64", "fraction=48") if host.rehearsal else (50, "imgsz=320")
    unbroken, killed, resumed = bccd_names(model)
    project = host.scratch / model

    def train(name: str, run: str, *options: str, after: str = "") -> Step:
        def read(stdout: str) -> dict[str, Any]:
            report: dict[str, Any] = json.loads(stdout)
            return report | {"digest": tensors_digest(project / run / "weights/last.safetensors")}

        command = with_data(host.berth("train", *options, cache="bccd"))
        return Step(name, command, lane="bccd", after=after, read=read)

    def epochs_done() -> int:
        table = project / "broken/results.csv"
        return table.read_text().count("\n") - 1 if table.exists() else 0

    options = [f"data={BCCD}", f"model={model}", f"epochs={epochs}", *size, f"project={project}"]
    yield train(unbroken, "unbroken", *options, "name=unbroken")
    doomed = train(killed, "broken", *options, "name=broken", after=unbroken)
    yield replace(doomed, watch=lambda _: epochs_done() >= epochs // 2, read=lambda _: {"epochs": epochs_done()})
    yield train(resumed, "broken", f"resume={project / 'broken'}", after=killed)


def bccd(host: Host) -> Iterator[Step]:
    for model in DETECTORS:
        yield from bccd_runs(host, model)


def suite_row(outcomes: Outcomes, suite: str, tool: str) -> Row:
    row = Row(suite, "Pass") if tool == PLAIN else Row(f"{suite}, under {tool}", "Clean")
    steps: dict[str, Outcome] = {
        name.rpartition(" ")[2]: outcome for name, outcome in outcomes.items() if name.startswith(f"{suite}, {tool}:")
    }
    for message in SANITIZER_FAULTS:
        if any(message in outcome.output for outcome in steps.values()):
            return row.lacks(f"compute-sanitizer says: {message}")
    reports = [outcome.report for outcome in steps.values() if outcome.report]
    passed, failed, skipped = (
        [case for report in reports for case in report[kind]] for kind in ("passed", "failed", "skipped")
    )
    findings = sum(report["findings"] for report in reports)
    value = f"{len(passed)} passed, {len(failed)} failed" + ("" if tool == PLAIN else f", {findings} findings")
    if findings or any(outcome.status == FAILED for outcome in steps.values()):
        return row.judge(value if reports else "", False, ", ".join(failed[:3]) or trouble(steps))
    if note := trouble(steps):
        return row.lacks(note)
    if skipped or not passed:
        return row.lacks(f"{len(passed)} passed, but {len(skipped)} skipped: {', '.join(skipped[:3])}")
    return row.judge(value, True)


def accuracy_row(outcomes: Outcomes, model: str) -> Row:
    name, (least50, least50_95) = bccd_names(model)[0], DETECTORS[model]
    row = Row(f"{name}, mAP50 and mAP50-95", f"At least {least50} and {least50_95}")
    if note := trouble_in(outcomes, name):
        return row.lacks(note)
    map50, map50_95 = (outcomes[name].report[key] for key in ("map50", "map50_95"))
    return row.judge(f"{map50:.3f} and {map50_95:.3f}", map50 >= least50 and map50_95 >= least50_95)


def resume_row(outcomes: Outcomes, model: str) -> Row:
    names = bccd_names(model)
    row = Row(f"{names[0]}, killed and resumed", "Bit-identical")
    if outcomes[names[-1]].status == FAILED:
        return row.judge("", False, trouble_in(outcomes, names[-1]))
    if note := trouble_in(outcomes, *names):
        return row.lacks(note)
    unbroken, killed, resumed = (outcomes[name].report for name in names)
    if killed["epochs"] >= unbroken["epochs"]:
        return row.lacks("the run ended before it could be killed")
    is_same = unbroken["digest"] == resumed["digest"]
    note = f"SIGKILL after {killed['epochs']} of {unbroken['epochs']} epochs; every tensor of the last checkpoint"
    return row.judge("Identical" if is_same else "Different", is_same, note)


def rows(outcomes: Outcomes) -> Iterator[Row]:
    for tool, suites in SUITES_OF.items():
        for suite in suites:
            yield suite_row(outcomes, suite, tool)
    for model in DETECTORS:
        yield accuracy_row(outcomes, model)
        yield resume_row(outcomes, model)
