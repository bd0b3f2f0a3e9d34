"""Scores, under Ultralytics' names."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _score(scores: Mapping[str, Any], key: str) -> float:
    value = scores.get(key)
    return math.nan if value is None else float(value)


class BoxMetrics:
    """COCO-style scores. A score that was not measured is NaN."""

    def __init__(self, report: Mapping[str, Any], class_count: int) -> None:
        #: The means over the classes that have boxes: mAP50-95, mAP50, mAP75, precision and recall.
        self.map = _score(report, "map50_95")
        self.map50 = _score(report, "map50")
        self.map75 = _score(report, "map75")
        self.mp = _score(report, "precision")
        self.mr = _score(report, "recall")

        classes = report.get("classes", [])

        def by_class(key: str) -> NDArray[np.float64]:
            return np.array([_score(scores, key) for scores in classes], np.float64)

        #: The classes that have boxes. The next five arrays are in this order.
        self.ap_class_index: NDArray[np.int64] = np.array([scores["id"] for scores in classes], np.int64)
        self.ap = by_class("map50_95")
        self.ap50 = by_class("map50")
        self.p = by_class("precision")
        self.r = by_class("recall")
        self.f1 = by_class("f1")
        #: mAP50-95 by class number. As in Ultralytics, a class without boxes has the mean.
        self.maps: NDArray[np.float64] = np.full(class_count, self.map)
        self.maps[self.ap_class_index] = self.ap

    def __repr__(self) -> str:
        return f"BoxMetrics(map={self.map:.4f}, map50={self.map50:.4f}, mp={self.mp:.4f}, mr={self.mr:.4f})"


class Metrics:
    """What `train` and `val` return."""

    def __init__(self, report: Mapping[str, Any], names: Mapping[int, str]) -> None:
        #: Everything that the command's --json gives.
        self.report = dict(report)
        self.names = {**names, **{scores["id"]: scores["name"] for scores in report.get("classes", [])}}
        self.box = BoxMetrics(report, max(self.names, default=-1) + 1)
        self.maps = self.box.maps
        #: What decides which epoch is best: mAP50-95.
        self.fitness = self.box.map
        #: The `conf` that gives the best F1.
        self.best_conf = _score(report, "best_conf")
        #: The folder that was written, if any was.
        self.save_dir = Path(report["folder"]).absolute() if "folder" in report else None

    @property
    def results_dict(self) -> dict[str, float]:
        return {
            "metrics/precision(B)": self.box.mp,
            "metrics/recall(B)": self.box.mr,
            "metrics/mAP50(B)": self.box.map50,
            "metrics/mAP50-95(B)": self.box.map,
            "fitness": self.fitness,
        }

    def __repr__(self) -> str:
        return f"Metrics(box={self.box!r})"
