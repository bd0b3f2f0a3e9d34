"""Check that Berth finds in images what Ultralytics finds with the same .pt file, directly and through its ONNX export.

For YOLO26 it checks both heads. A .safetensors file is first turned into a .pt by `berth export`. Prints a line of
JSON for each comparison, and fails unless each of Ultralytics' best detections is found, with its score within 0.1%
and its corners within 0.05 pixels. Run with YOLO_OFFLINE=true.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from compare_onnx import Array, Comparison
from PIL import Image
from ultralytics import YOLO

# Low, so that a network that has hardly been trained has detections too.
CONF = 1e-6
BEST = 20


def errors(expected: list[Array], found: list[Array]) -> dict[str, float]:
    gaps = [
        min((float(abs(other - row)[:4].max()), float(abs(other[4] / row[4] - 1))) for other in others)
        for rows, all_others in zip(expected, found, strict=True)
        for row in rows[:BEST]
        for others in [all_others[all_others[:, 5] == row[5]]]
    ]
    return {"detections": len(gaps), "corner_error": max(gaps)[0], "score_error": max(gap[1] for gap in gaps)}


def ultralytics_rows(weights: str, pictures: Path, **options: Any) -> list[Array]:
    results = YOLO(weights, task="detect").predict(str(pictures), conf=CONF, verbose=False, **options)
    return [result.boxes.data.numpy() for result in results]


def agrees(tools: Comparison, weights: str, pictures: Path, imgsz: int) -> bool:
    theirs = weights
    if weights.endswith(".safetensors"):
        theirs = tools.berth("export", model=weights, format="pt")["path"]
    has_two_heads = hasattr(YOLO(theirs).model.model[-1], "one2one_cv2")
    reports = []
    for nms in (None, False) if has_two_heads else (None,):
        expected = ultralytics_rows(theirs, pictures, imgsz=imgsz, nms=nms)
        images = tools.berth("predict", model=weights, source=pictures, imgsz=imgsz, nms=nms, conf=CONF)["images"]
        found = {"berth": [np.array([[*b["box"], b["score"], b["class"]] for b in each["boxes"]]) for each in images]}
        for dynamic in (False, True):
            onnx = tools.berth("export", model=weights, imgsz=imgsz, nms=nms, dynamic=dynamic)["path"]
            found["dynamic onnx" if dynamic else "onnx"] = ultralytics_rows(onnx, pictures, imgsz=imgsz)
        for way, rows in found.items():
            reports.append(errors(expected, rows))
            print(json.dumps({"weights": weights, "nms": nms, "through": way} | reports[-1]))
    return all(report["corner_error"] <= 0.05 and report["score_error"] <= 1e-3 for report in reports)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--source", type=Path, required=True, help="a folder of images, of which four are used")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--berth", default="build/release/bin/berth")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        # At the input's size and without loss, so that both sides see the same pixels.
        pictures = Path(folder) / "pictures"
        pictures.mkdir()
        for file in sorted(args.source.iterdir())[:4]:
            Image.open(file).convert("RGB").resize((args.imgsz, args.imgsz)).save(pictures / f"{file.stem}.png")
        tools = Comparison(args.berth, Path(folder))
        results = [agrees(tools, file, pictures, args.imgsz) for file in args.weights]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
