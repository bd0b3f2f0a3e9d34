"""Writes map.txt: random labels and detections, with crowds and tied scores, and pycocotools' scores for them.

Rows are `label IMAGE CLASS X0 Y0 X1 Y1 CROWD`, `found IMAGE CLASS X0 Y0 X1 Y1 SCORE` and
`score MAX_DET CLASS MAP50 MAP75 MAP50_95 SMALL MEDIUM LARGE BEST_F1`. Class -1 is the mean, and a score of -1 is that of
a size with no label. The F1 comes from pycocotools' matches at IoU 0.5.
"""

import random
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

IMAGES = 15
CLASSES = 5  # Class 3 is never found, and class 4 has no label.
Row = tuple[int, int, int, int, int, int, float]


def generate() -> tuple[list[Row], list[Row]]:
    rng = random.Random(0)
    labels: list[Row] = []
    found: list[Row] = []
    for image in range(IMAGES):
        for _ in range(image):
            crowd = rng.random() < 0.15
            kind, x, y = rng.randrange(4), rng.randrange(40), rng.randrange(40)
            width, height = (rng.choice([10, 16, 24, 30]) * (2 if crowd else 1) for _ in range(2))
            labels.append((image, kind, x, y, x + width, y + height, int(crowd)))
            for _ in range(rng.randrange(4) if kind != 3 else 0):
                x0, y0, x1, y1 = (edge + rng.choice([-3, -1, 0, 0, 0, 1, 2]) for edge in labels[-1][2:6])
                found.append((image, kind, x0, y0, x1, y1, rng.randrange(5, 20) / 20))
        for _ in range(4):
            x, y = rng.randrange(60), rng.randrange(60)
            found.append((image, rng.choice([0, 1, 2, 4]), x, y, x + 15, y + 15, rng.randrange(1, 12) / 20))
    return enlarged(labels), enlarged(found)


def enlarged(rows: list[Row]) -> list[Row]:
    """Gives the boxes all three sizes, with some exactly on the limits of 32x32 and 96x96."""
    return [(i, kind, x0 << i % 3, y0 << i % 3, x1 << i % 3, y1 << i % 3, end) for i, kind, x0, y0, x1, y1, end in rows]


def as_coco(rows: list[Row], last: str) -> list[dict[str, object]]:
    return [
        {"id": i + 1, "image_id": image, "category_id": kind, "bbox": [x0, y0, x1 - x0, y1 - y0], last: end}
        | {"area": (x1 - x0) * (y1 - y0)}
        for i, (image, kind, x0, y0, x1, y1, end) in enumerate(rows)
    ]


def f1_by_conf(evaluation: Any, kind: int) -> Any:
    all_sizes = evaluation.params.areaRng[0]
    images = [
        each for each in evaluation.evalImgs if each and each["category_id"] == kind and each["aRng"] == all_sizes
    ]
    counts = np.concatenate([each["dtIgnore"][0] for each in images]) == 0
    scores = np.concatenate([each["dtScores"] for each in images])[counts]
    right = np.concatenate([each["dtMatches"][0] for each in images])[counts] > 0
    boxes = sum((each["gtIgnore"] == 0).sum() for each in images)
    kept = scores > np.arange(1001)[:, None] / 1000
    return 2 * (kept & right).sum(1) / (kept.sum(1) + boxes)


def main() -> None:
    labels, found = generate()
    lines = [" ".join(map(str, (tag, *row))) for tag, rows in [("label", labels), ("found", found)] for row in rows]
    truth = COCO()
    truth.dataset = {
        "images": [{"id": i} for i in range(IMAGES)],
        "categories": [{"id": i} for i in range(CLASSES)],
        "annotations": as_coco(labels, "iscrowd"),
    }
    truth.createIndex()
    for max_det in (2, 300):
        evaluation = COCOeval(truth, truth.loadRes(as_coco(found, "score")), "bbox")
        evaluation.params.maxDets = [max_det]
        evaluation.evaluate()
        evaluation.accumulate()
        precision = evaluation.eval["precision"][..., 0]  # By IoU, recall, class and size.
        f1 = np.array([f1_by_conf(evaluation, kind) for kind in range(4)])
        for kind in range(-1, 4):
            kinds = slice(4) if kind < 0 else slice(kind, kind + 1)
            own = precision[:, :, kinds]
            parts = [own[0, ..., 0], own[5, ..., 0], *(own[..., size] for size in range(4))]
            scores = [part[part > -1].mean() if (part > -1).any() else -1 for part in parts] + [f1[kinds].mean(0).max()]
            lines.append(f"score {max_det} {kind} " + " ".join(f"{score:.12f}" for score in scores))
    (Path(__file__).parent / "map.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
