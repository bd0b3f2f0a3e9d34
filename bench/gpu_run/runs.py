"""Whole runs from JPEG files: epochs beside Ultralytics', and a short run's start on an idle and on a busy card."""

import csv
import itertools
import os
import shlex
import shutil
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from .host import BCCD, Host, with_data
from .steps import Command, Outcome, Outcomes, Step, no_report
from .verdict import Row, trouble_in

EPOCHS, EPOCHS_UNCACHED, EPOCHS_PEER = "Epochs, Berth", "Epochs, Berth with cache=false", "Epochs, Ultralytics"
COLD, BESIDE_BUSY = "BCCD with an empty cache", "BCCD beside a busy process"
LEAST_EPOCH_SPEED = 10
MOST_COLD_SECONDS, MOST_FIRST_EPOCH_SECONDS = 5, 2


def epoch_ends(project: Path) -> list[float]:
    with (project / "train/results.csv").open() as table:
        return [float(row["time"]) for row in csv.DictReader(table)]


def starts(host: Host) -> Iterator[Step]:
    size = ["epochs=2", "imgsz=64", "fraction=32"] if host.rehearsal else ["epochs=50", "imgsz=320"]

    def step(name: str, key: str) -> Step:
        project = host.scratch / key
        command = host.berth("train", f"data={BCCD}", "model=yolov8n", *size, f"project={project}", cache=key)
        return Step(name, with_data(command), seconds=15, read=lambda _: {"ends": epoch_ends(project)})

    yield step(COLD, "cold")
    # The neighbour gets four seconds to start, and the run fails if it ends first. The runner kills it afterwards.
    beside = step(BESIDE_BUSY, "busy")
    neighbour = shlex.join(
        map(str, host.berth("bench", *(["imgsz=64"] if host.rehearsal else []), "steps=1000000").words)
    )
    words = ("sh", "-c", f'{neighbour} & sleep 4 && "$@" && kill $!', "sh", *beside.command.words)
    yield replace(beside, command=replace(beside.command, words=words), seconds=25)


def repeat_bccd(folder: Path, sizes: dict[str, int]) -> None:
    """A data set with so many images in each split, which are BCCD's over and over."""
    for split, size in sizes.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for number, image in zip(range(size), itertools.cycle(sorted(BCCD.glob(f"images/{split}/*.jpg")))):
            shutil.copyfile(image, folder / f"images/{split}/{number}.jpg")
            shutil.copyfile(BCCD / f"labels/{split}/{image.stem}.txt", folder / f"labels/{split}/{number}.txt")
    lines = (BCCD / "data.yaml").read_text().splitlines(keepends=True)
    (folder / "data.yaml").write_text("".join(line for line in lines if not line.startswith("test:")))
    os.sync()


def epochs(host: Host) -> Iterator[Step]:
    imgsz, count, train, val = (64, 3, 32, 8) if host.rehearsal else (640, 5, 6400, 800)
    data = host.scratch / "repeated/data.yaml"
    if BCCD.exists() and not host.no_card:
        repeat_bccd(data.parent, {"train": train, "val": val})
    # By default the last ten epochs have no mosaic, and here that would be all of them.
    settings = [f"--imgsz={imgsz}", f"--epochs={count}", "--close_mosaic=0"]

    def step(name: str, command: Command, project: Path, seconds: float) -> Step:
        def read(_: str) -> dict[str, Any]:
            return {"train": train, "val": val, "ends": epoch_ends(project)}

        return Step(name, with_data(command), seconds=seconds, read=read)

    for name, cache in ((EPOCHS, "auto"), (EPOCHS_UNCACHED, "false")):
        project = host.scratch / f"cache-{cache}"
        options = [f"data={data}", "model=yolov8n", f"cache={cache}", f"project={project}", *settings]
        yield step(name, host.berth("train", *options), project, seconds=30)
    # So that the peer's total holds no compiling of Python, and no first reading of its libraries.
    yield Step("Importing Ultralytics", host.peer("peer_train.py", "--help"), lane="epochs", read=no_report)
    project = host.scratch / "peer"
    command = host.peer("peer_train.py", data, project, f"--device={host.device}", *settings)
    yield step(EPOCHS_PEER, command, project, seconds=140)


def steady_seconds(outcome: Outcome) -> float:
    """The median epoch after the first, with its validation and saving."""
    return float(statistics.median(later - end for end, later in itertools.pairwise(outcome.report["ends"])))


def epochs_row(outcomes: Outcomes, row: Row, name: str, seconds: Callable[[Outcome], float]) -> Row:
    if note := trouble_in(outcomes, name, EPOCHS_PEER):
        return row.lacks(note)
    ours, theirs, report = seconds(outcomes[name]), seconds(outcomes[EPOCHS_PEER]), outcomes[name].report
    work = f"{len(report['ends'])} epochs of {report['train']:,} training and {report['val']:,} validation images"
    note = f"Berth {ours:.2f} s; Ultralytics {theirs:.2f} s. {work}"
    return row.judge(f"{theirs / ours:.2f}x", theirs / ours >= LEAST_EPOCH_SPEED, note)


def seconds_row(outcomes: Outcomes, figure: str, name: str, most: float, seconds: Callable[[Outcome], float]) -> Row:
    row = Row(figure, f"At most {most:g} s")
    if note := trouble_in(outcomes, name):
        return row.lacks(note)
    return row.judge(f"{seconds(outcomes[name]):.1f} s", seconds(outcomes[name]) <= most)


def rows(outcomes: Outcomes) -> Iterator[Row]:
    steady = Row("A steady epoch from JPEG files", f"At least {LEAST_EPOCH_SPEED}x")
    yield epochs_row(outcomes, steady, EPOCHS, steady_seconds)
    yield epochs_row(outcomes, Row("The same with `cache=false`"), EPOCHS_UNCACHED, steady_seconds)
    yield epochs_row(outcomes, Row("The whole run, with start-up"), EPOCHS, lambda outcome: outcome.seconds)
    yield seconds_row(outcomes, f"{COLD}, all of it", COLD, MOST_COLD_SECONDS, lambda outcome: outcome.seconds)
    figure = f"{BESIDE_BUSY}, the first epoch"
    yield seconds_row(outcomes, figure, BESIDE_BUSY, MOST_FIRST_EPOCH_SECONDS, lambda run: run.report["ends"][0])
