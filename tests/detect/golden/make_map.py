"""Writes map.txt: random labels and detections, with crowds and tied scores, and pycocotools' scores for them.

Rows are `label IMAGE CLASS X0 Y0 X1 Y1 CROWD`, `found IMAGE CLASS X0 Y0 X1 Y1 SCORE` and
`score MAX_DET CLASS MAP50 MAP50_95`, where class -1 is the mean.
"""

import random
from pathlib import Path

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

IMAGES = 12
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
            width, height = (rng.choice([10, 20, 30]) * (2 if crowd else 1) for _ in range(2))
            labels.append((image, kind, x, y, x + width, y + height, int(crowd)))
            for _ in range(rng.randrange(4) if kind != 3 else 0):
                x0, y0, x1, y1 = (edge + rng.choice([-3, -1, 0, 0, 0, 1, 2]) for edge in labels[-1][2:6])
                found.append((image, kind, x0, y0, x1, y1, rng.randrange(5, 20) / 20))
        for _ in range(4):
            x, y = rng.randrange(60), rng.randrange(60)
            found.append((image, rng.choice([0, 1, 2, 4]), x, y, x + 15, y + 15, rng.randrange(1, 12) / 20))
    return labels, found


def as_coco(rows: list[Row], last: str) -> list[dict[str, object]]:
    return [
        {"id": i + 1, "image_id": image, "category_id": kind, "bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1, last: end}
        for i, (image, kind, x0, y0, x1, y1, end) in enumerate(rows)
    ]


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
        precision = evaluation.eval["precision"][:, :, :4, 0, 0]
        for kind in range(-1, 4):
            part = precision if kind < 0 else precision[:, :, kind]
            lines.append(f"score {max_det} {kind} {part[0].mean():.12f} {part.mean():.12f}")
    (Path(__file__).parent / "map.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
