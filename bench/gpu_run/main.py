"""Test and time Berth on this machine's GPU beside PyTorch, write a results file, and print a table of verdicts.

Start it with the Python that has PyTorch. It exits with 1 if a step failed or ran out of time, otherwise with 3 if
there is no GPU, and otherwise with 0, whatever the verdicts are.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import checks, library, memory, runs, speed
from .host import BUNDLE, Host
from .steps import FAILED, NOT_RUN, OUT_OF_TIME, Outcome, Outcomes, Runner, Step, excerpt
from .verdict import Row, markdown, merge

VERSION = 3
JOBS = (checks, speed, library, runs, memory)
PARTS: dict[str, Callable[[Host], Iterator[Step]]] = {
    "devices": checks.devices,
    "tests": checks.tests,
    "sanitizer": checks.sanitizer,
    "table_sanitizer": checks.table_sanitizer,
    "bccd": checks.bccd,
    "detectors": speed.detectors,
    "models": library.models,
    "ops": library.ops,
    "model_peers": library.model_peers,
    "other_models": library.other_models,
    **speed.CASES,
    "max_autotune": speed.max_autotune,
    "amx": speed.amx,
    "starts": runs.starts,
    "epochs": runs.epochs,
    "profile": speed.profile,
    "options": speed.options,
    "limit": memory.limit,
    "allocators": memory.allocators,
    "under_torch": memory.under_torch,
    "all_tests": checks.all_tests,
    "micro": speed.micro,
}
# Each fits one command. Only the last three wait for PyTorch to compile.
GROUPS = {
    "check": ["devices", "tests", "bccd"],
    "berth": ["detectors", "models"],
    "sanitize": ["sanitizer", "table_sanitizer"],
    "runs": ["starts", "options", "limit", "allocators", "under_torch", "amx", "epochs"],
    "peers": ["yolov8n_16", "yolo11n_16", "yolo26n_16"],
    "large_peers": ["yolov8n_64", "yolov8l_16", "ssd_16"],
    "library": ["ops", "model_peers"],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    names = ", ".join([*GROUPS, *PARTS])
    parser.add_argument("parts", nargs="*", default=["check", "berth"], help=f"any of {names} (default: check berth)")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("results-%Y%m%d-%H%M%S.json")))
    parser.add_argument("--seconds", type=float, default=470, help="the limit for everything (default: 470)")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu", help="cpu rehearses, at tiny sizes")
    parser.add_argument("--table", nargs="+", type=Path, metavar="RESULTS", help="only print these files' one table")
    args = parser.parse_args()
    if unknown := set(args.parts) - {*GROUPS, *PARTS}:
        parser.error(f"no part is called {', '.join(sorted(unknown))}; there are {names}")
    if not 0 < args.seconds < 1e6:
        parser.error(f"--seconds is {args.seconds:g}, expected above 0 and under a million")
    return args


def tables(files: list[Path]) -> str:
    """One for each card and commit that the results are of. Figures whose parts were not asked for are left out."""
    by_heading: dict[str, list[list[Row]]] = defaultdict(list)
    for file in files:
        try:
            results = json.loads(file.read_text())
            if results["version"] != VERSION:
                raise ValueError(f"its version is {results['version']}, expected {VERSION}")
            outcomes = Outcomes({name: Outcome(**step) for name, step in results["steps"].items()})
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{file} is not a results file that this can read: {error}") from error
        heading = f"Berth {results['commit']} on {results['card']}, beside {results['peers']}."
        if results["rehearsal"]:
            heading = f"**A rehearsal, at tiny sizes and with nothing compiled: its figures mean nothing.** {heading}"
        by_heading[heading].append([row for job in JOBS for row in job.rows(outcomes)])
    return "\n\n".join(
        f"{heading}\n\n{markdown([row for row in merge(rows) if row.note != NOT_RUN.status])}"
        for heading, rows in by_heading.items()
    )


def measure(host: Host, parts: list[str], deadline: float) -> int:
    results: dict[str, Any] = {
        "version": VERSION,
        "commit": json.loads((BUNDLE / "bundle.json").read_text())["commit"],
        "card": host.card,
        "peers": host.peers,
        "rehearsal": host.rehearsal,
        "steps": {},
    }

    def record(step: Step, outcome: Outcome) -> None:
        results["steps"][step.name] = asdict(outcome)
        host.out.write_text(json.dumps(results, indent=1) + "\n")
        print(f"{step.name:<64}{outcome.seconds:5.0f} s  {outcome}", file=sys.stderr)
        if outcome.status == FAILED:
            print(excerpt(outcome.output, 1200).rstrip(), file=sys.stderr)

    print(host.no_card or f"On {host.card}", file=sys.stderr)
    # Several parts time the same step of Berth's, which runs once.
    steps = list({step.name: step for part in parts for step in PARTS[part](host)}.values())
    runner = Runner(BUNDLE, deadline, record)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.stop.set())
    with host.out.open("x") as file:
        json.dump(results, file)
    runner.run(steps)

    print(f"Results are in {host.out}\n", file=sys.stderr)
    print(tables([host.out]))
    for step in steps:
        status = runner.outcomes[step.name].status
        if status == FAILED or (status == OUT_OF_TIME and not step.optional):
            return 1
    return 3 if host.no_card else 0


def main() -> int:
    start = time.monotonic()
    args = parse_arguments()
    parts = list(dict.fromkeys(part for name in args.parts for part in GROUPS.get(name, [name])))
    try:
        if args.table:
            print(tables(args.table))
            return 0
        with tempfile.TemporaryDirectory(prefix="berth-") as scratch:
            host = Host(Path(scratch), args.out.resolve(), rehearsal=args.device == "cpu")
            return measure(host, parts, start + args.seconds)
    except (OSError, ValueError) as error:
        print(f"run: {error}", file=sys.stderr)
        return 2
