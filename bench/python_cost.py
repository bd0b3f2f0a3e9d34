"""Times the Python package beside the same work without it, in turns. Run it with a Python that has the package.

python bench/python_cost.py WEIGHTS DATA --bench build/portable/bin/inference_bench
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from berth import YOLO


def compare(title: str, rounds: int, in_python: Callable[[], float], without: Callable[[], float]) -> None:
    ours, theirs = zip(*((in_python(), without()) for _ in range(rounds)), strict=True)
    ratio = statistics.median(ours) / statistics.median(theirs)
    spans = [f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in (ours, theirs)]
    print(f"{title}: {spans[0]} from Python, {spans[1]} without, {ratio - 1:+.1%}")


def compare_prediction(weights: str, bench: str, imgsz: int, rounds: int) -> None:
    model = YOLO(weights, verbose=False)
    frame = np.random.default_rng(0).integers(0, 256, (720, 720, 3), np.uint8)

    def in_python() -> float:
        times = []
        for _ in range(40):
            started = time.perf_counter()
            _ = model(frame, imgsz=imgsz)[0].boxes.xyxy
            times.append(1000 * (time.perf_counter() - started))
        return statistics.median(times)

    def in_cpp() -> float:
        words = [bench, f"--benchmark_filter=yolov8n/{imgsz}/", "--benchmark_format=json"]
        output = subprocess.check_output(words, env={**os.environ, "BERTH_BENCH_WEIGHTS": weights})
        rows = json.loads(output)["benchmarks"]
        return float(next(row["real_time"] for row in rows if row["aggregate_name"] == "median"))

    compare(f"Predicting at {imgsz} pixels, ms", rounds, in_python, in_cpp)


def compare_training(options: dict[str, Any], rounds: int) -> None:
    def in_python() -> float:
        return float(YOLO("yolov8n", verbose=False).train(**options).report["seconds"])

    def by_command() -> float:
        words = [sys.executable, "-m", "berth", "train", "--json", *(f"{key}={each}" for key, each in options.items())]
        return float(json.loads(subprocess.check_output(words, stderr=subprocess.DEVNULL))["seconds"])

    compare("Training, s", rounds, in_python, by_command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="of a YOLOv8n, to predict with")
    parser.add_argument("data", help="a data set, to train on for one epoch at 160 pixels")
    parser.add_argument("--bench", default="build/portable/bin/inference_bench")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for imgsz in (320, 640):
        compare_prediction(arguments.weights, arguments.bench, imgsz, arguments.rounds)
    with tempfile.TemporaryDirectory() as project:
        options = {"data": arguments.data, "epochs": 1, "imgsz": 160, "plots": False, "project": project}
        compare_training(options, arguments.rounds)


if __name__ == "__main__":
    main()
