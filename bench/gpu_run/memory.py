"""The memory limit as nvidia-smi sees it, and the allocator beside PyTorch's and CUDA's."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .host import BCCD, BUNDLE, Host, query_smi, search_path, with_data, with_variables
from .speed import HEADLINE
from .steps import Command, Outcomes, Step
from .verdict import Row, trouble_in

FRACTION = 0.1
GROWING, AT_ONCE = "A tenth, growing", "A tenth, taken at once"
# About what YOLOv8n holds for an image of 640 pixels in 16 bits, when it recomputes nothing.
MIB_AN_IMAGE = 40
ALLOCATORS, TORCH_ALLOCATOR = "Berth's and CUDA's allocators", "PyTorch's allocator"
LEAST_ALLOCATOR_SPEED = 2
UNDER_TORCH = "PyTorch on its own allocator and on Berth's"


@dataclass
class Reading:
    """In MiB."""

    total: float
    used: float
    # None if the process is not listed, as in a container with its own process ids.
    process: float | None


def read_card(card: str, pid: int) -> Reading:
    processes = query_smi(card, "--query-compute-apps=pid,used_memory")
    own = [float(row[-1]) for row in processes if row[0] == str(pid) and row[-1].isdigit()]
    ((total, used),) = query_smi(card, "--query-gpu=memory.total,memory.used")
    return Reading(float(total), float(used), max(own, default=None))


def read_host(total: int, pid: int) -> Reading:
    resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / (1 << 20)
    return Reading(total, resident, resident)


def summarize(before: Reading, readings: list[Reading]) -> dict[str, Any]:
    own = [reading.process for reading in readings if reading.process is not None]
    seen = own or [reading.used - before.used for reading in readings if reading.used > before.used]
    return {"total_mib": before.total, "peak_mib": max(seen, default=0), "polls": len(seen), "by_process": bool(own)}


def polled(host: Host, name: str, command: Command) -> Step:
    readings: list[Reading] = []

    def poll(pid: int) -> bool:
        readings.append(read_host(host.total_mib, pid) if host.rehearsal else read_card(host.smi_id, pid))
        return False

    def read(_: str) -> dict[str, Any]:
        return summarize(readings[0], readings[1:])

    return Step(name, command, seconds=20, prepare=lambda: poll(os.getpid()), watch=poll, read=read)


def limit(host: Host) -> Iterator[Step]:
    fraction = f"memory_fraction={FRACTION}"
    # A batch that leaves no room under the limit for CUDA itself, unless Berth recomputes.
    batch = int(FRACTION * host.total_mib / MIB_AN_IMAGE)
    yield polled(host, GROWING, replace(HEADLINE, batch=batch).bench(host, fraction, steps=20, cache="limit"))
    # Here the libraries load, and the graphs are built, with the whole limit taken.
    size = ["imgsz=64", "fraction=32"] if host.rehearsal else ["imgsz=640"]
    options = [f"data={BCCD}", *size, "epochs=3", f"project={host.scratch}", "name=limited"]
    yield polled(host, AT_ONCE, with_data(host.berth("train", *options, fraction, "allow_growth=false", cache="limit")))


def allocators(host: Host) -> Iterator[Step]:
    traces = sorted(BUNDLE.glob("data/traces/*.csv"))

    def read_benchmarks(stdout: str) -> dict[str, dict[str, float]]:
        """Nanoseconds an event, by allocator and trace."""
        times: dict[str, dict[str, float]] = {"berth": {}, "rival": {}}
        for result in json.loads(stdout)["benchmarks"]:
            _, trace, heap = result["name"].split("/")
            times["berth" if heap == "berth" else "rival"][trace] = 1e9 * result["per_event"]
        return times

    program, rival = ("allocator_bench", "malloc") if host.rehearsal else ("gpu_allocator_bench", "cudaMallocAsync")
    options = ["--benchmark_format=json", "--benchmark_min_time=0.05", f"--benchmark_filter=^trace/.*/(berth|{rival})$"]
    command = with_data(host.program(host.bin / program, *options, *traces))
    yield Step(ALLOCATORS, command, seconds=8, read=read_benchmarks)
    command = with_data(host.peer("torch_allocator.py", *traces))
    if host.rehearsal:
        command = replace(command, obstacle="it has no form for the CPU")
    yield Step(TORCH_ALLOCATOR, command, seconds=20)


def under_torch(host: Host) -> Iterator[Step]:
    command = host.peer("torch_on_berth.py", f"--fraction={FRACTION}")
    command = with_variables(command, **search_path("LD_LIBRARY_PATH", host.scratch / "lib/system"))
    if host.rehearsal:
        command = replace(command, obstacle="it has no form for the CPU")
    yield Step(UNDER_TORCH, command, seconds=35)


def limit_row(outcomes: Outcomes) -> Row:
    row = Row(f"The process in `nvidia-smi`, with `memory_fraction={FRACTION}`", f"At most {FRACTION:.0%} of the card")
    problem = trouble_in(outcomes, GROWING, AT_ONCE)
    reports = [report for name in (GROWING, AT_ONCE) if (report := outcomes[name].report) and report["polls"]]
    peak = max((report["peak_mib"] / report["total_mib"] for report in reports), default=0)
    if peak <= FRACTION and (problem or len(reports) < 2):
        return row.lacks(problem or "no poll saw any memory in use")
    peaks = " and ".join(f"{report['peak_mib']:,.0f}" for report in reports)
    note = f"{peaks} of {reports[0]['total_mib']:,.0f} MiB, in {sum(report['polls'] for report in reports)} polls"
    if not all(report["by_process"] for report in reports):
        note += ". The process was not listed, so this is the card's use less what it was before"
    return row.judge(f"{peak:.2%}", peak <= FRACTION, note)


def torch_times(report: list[dict[str, Any]]) -> dict[str, float]:
    """For each trace, the faster setting's, less what Python adds."""
    times: dict[str, float] = {}
    for result in report:
        own = result["ns_per_event"] - result["python_call_ns"]
        times[result["trace"]] = min(own, times.get(result["trace"], own))
    return times


def allocator_row(outcomes: Outcomes, rival: str, name: str) -> Row:
    row = Row(f"The allocator's speed, against {rival}", f"At least {LEAST_ALLOCATOR_SPEED}x")
    if note := trouble_in(outcomes, ALLOCATORS, name):
        return row.lacks(note)
    ours = outcomes[ALLOCATORS].report["berth"]
    theirs = torch_times(outcomes[name].report) if name == TORCH_ALLOCATOR else outcomes[name].report["rival"]
    worst = min(ours, key=lambda trace: theirs[trace] / ours[trace])
    ratio = theirs[worst] / ours[worst]
    note = f"The worst of {len(ours)} traces, `{worst}`: {ours[worst]:.1f} against {theirs[worst]:.1f} ns an event"
    return row.judge(f"{ratio:.2f}x", ratio >= LEAST_ALLOCATOR_SPEED, note)


def under_torch_rows(outcomes: Outcomes) -> Iterator[Row]:
    losses = Row("PyTorch's losses on Berth's allocator", "Those on its own")
    speed = Row("PyTorch's speed on Berth's allocator")
    full = Row(f"PyTorch in `nvidia-smi`, filling `memory_fraction={FRACTION}`", f"At most {FRACTION:.0%} of the card")
    moved = Row("PyTorch's large block among small ones", "Fits, and changes none")
    if note := trouble_in(outcomes, UNDER_TORCH):
        yield from (row.lacks(note) for row in (losses, speed, full, moved))
        return
    report = outcomes[UNDER_TORCH].report
    ours, theirs = report["berth"], report["torch"]
    difference = report["loss_difference"]
    yield losses.judge(f"Within {difference:.2g}", difference == 0, f"{len(ours['losses'])} steps, eager and captured")
    note = (
        f"{ours['step_ms']:.2f} against {theirs['step_ms']:.2f} ms a step, and {ours['training_mib']:,.0f} against "
        f"{theirs['training_mib']:,.0f} MiB in `nvidia-smi`"
    )
    yield speed.judge(f"{report['speed']:.2f}x", True, note)
    share, their_share = (side["full_mib"] / side["total_mib"] for side in (ours, theirs))
    yield full.judge(f"{share:.2%}", share <= FRACTION, f"{their_share:.2%} with `set_per_process_memory_fraction`")
    is_whole = ours["large_block_fits"] and ours["blocks_intact"]
    yield moved.judge("Yes" if is_whole else "No", is_whole)


def rows(outcomes: Outcomes) -> Iterator[Row]:
    yield limit_row(outcomes)
    yield allocator_row(outcomes, "PyTorch's", TORCH_ALLOCATOR)
    yield allocator_row(outcomes, "`cudaMallocAsync`", ALLOCATORS)
    yield from under_torch_rows(outcomes)
