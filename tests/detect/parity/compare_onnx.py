"""Check that ONNX Runtime finds in exported files what `berth predict` finds, and that onnx.checker accepts them.

Images are first brought to the input's size and saved as PNGs, so that both sides see the same pixels. Prints a line of
JSON for each export, and fails unless there are detections and both sides find every one, with its score within 1e-4 and
its corners within 0.01 pixels. In float16, rounding can change which of two similar boxes survives suppression. There,
each of Berth's detections must be among the file's candidates, within 0.005 and 0.25 pixels.
"""

import argparse
import ast
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from PIL import Image

CONF = 0.02
IOU = 0.5
MAX_DET = 300
TOLERANCES = {False: (0.01, 1e-4), True: (0.25, 0.005)}  # Of corners and of scores, without and with half.
VARIANTS: list[dict[str, object]] = [
    {},
    {"dynamic": True},
    {"nms": True, "opset": 11},
    {"nms": True, "dynamic": True, "agnostic_nms": True, "opset": 23},
    {"half": True, "opset": 18},
]
# For YOLO26's head that needs no NMS.
NMS_FREE_VARIANTS: list[dict[str, object]] = [
    {"nms": False, "dynamic": True, "opset": 11},
    {"nms": False, "half": True},
]

Array = Any


def candidates(output: Array, every_class: bool = False) -> Array:
    """From one image's [4 + classes, anchors] to rows of corners, score and class."""
    centres, sizes, scores = output[:2].T, output[2:4].T, output[4:].T
    corners = np.column_stack([centres - sizes / 2, centres + sizes / 2])
    anchors, classes = np.nonzero(scores > CONF) if every_class else (np.arange(len(scores)), scores.argmax(1))
    return np.column_stack([corners[anchors], scores[anchors, classes], classes])


def suppress(rows: Array) -> Array:
    rows = rows[rows[:, 4] > CONF]
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    kept = []
    while len(rows):
        best, rows = rows[0], rows[1:]
        kept.append(best)
        shared = (np.minimum(rows[:, 2:4], best[2:4]) - np.maximum(rows[:, :2], best[:2])).clip(0).prod(1)
        union = (rows[:, 2:4] - rows[:, :2]).prod(1) + (best[2:4] - best[:2]).prod() - shared
        rows = rows[(rows[:, 5] != best[5]) | (shared <= IOU * union)]
    return np.array(kept[:MAX_DET]).reshape(-1, 6)


def differences(rows: Array, others: Array, margin: float) -> list[tuple[float, float]]:
    """For each row that is clearly above the threshold, how far the nearest other of its class is: corners, score."""
    result = []
    lowest = rows[-1, 4] if len(rows) == MAX_DET else 0
    for row in rows[rows[:, 4] > max(CONF, lowest) + margin]:
        gaps = abs(others[others[:, 5] == row[5]] - row)
        pairs = [(float(gap[:4].max()), float(gap[4])) for gap in gaps]
        result.append(min(pairs, key=lambda pair: pair[0] + 100 * pair[1], default=(np.inf, np.inf)))
    return result


class Comparison:
    def __init__(self, program: str, folder: Path) -> None:
        self.program = program
        self.folder = folder

    def berth(self, command: str, **options: object) -> Any:
        words = [f"{key}={value}" for key, value in options.items()]
        line = [self.program, command, *words, f"project={self.folder}", "--json"]
        done = subprocess.run(line, capture_output=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stderr.decode())
        return json.loads(done.stdout)

    def agrees(self, weights: str, source: Path, variant: dict[str, object]) -> bool:
        dynamic, half, nms = variant.get("dynamic", False), bool(variant.get("half")), variant.get("nms")
        limits = {"conf": CONF, "iou": IOU, "max_det": MAX_DET}
        path = self.berth("export", model=weights, format="onnx", **variant, **(limits if nms else {}))["path"]
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        metadata = session.get_modelmeta().custom_metadata_map
        height, width = ast.literal_eval(metadata["imgsz"])
        if dynamic:  # Another size, and another shape unless Berth would stretch that to a square.
            width += 32
            height = width if metadata["resize"] == "stretch" else height

        pictures = Path(path).with_name("pictures")
        pictures.mkdir()
        for file in source.iterdir():
            Image.open(file).convert("RGB").resize((width, height)).save(pictures / f"{file.name}.png")
        options = limits | {key: variant[key] for key in ("nms", "agnostic_nms") if key in variant}
        images = self.berth("predict", model=weights, source=pictures, imgsz=width, amp="false", **options)["images"]
        pixels = np.stack([np.asarray(Image.open(image["path"]), np.float32) for image in images])
        inputs = np.array_split(pixels.transpose(0, 3, 1, 2) / 255, -(-len(images) // (4 if dynamic else 1)))
        outputs = np.concatenate([session.run(["output0"], {"images": batch})[0] for batch in inputs])

        corner_tolerance, score_tolerance = TOLERANCES[half]
        gaps = []
        detections = 0
        for image, output in zip(images, outputs, strict=True):
            ours = np.array([[*box["box"], box["score"], box["class"]] for box in image["boxes"]]).reshape(-1, 6)
            theirs = output if nms is not None else candidates(output, True) if half else suppress(candidates(output))
            theirs[:, :4] = theirs[:, :4].clip(0, [width, height, width, height])
            detections += len(ours)
            gaps += differences(ours, theirs, score_tolerance)
            if nms is not None or not half:
                gaps += differences(theirs, ours, score_tolerance)
        corners, score = np.max(gaps, 0) if gaps else (np.inf, np.inf)
        report = {"model": metadata["description"].split(",")[0], **variant, "detections": detections}
        print(json.dumps(report | {"corner_error": corners, "score_error": score}))
        return bool(corners <= corner_tolerance and score <= score_tolerance)


def variants_of(weights: str) -> list[dict[str, object]]:
    with Path(weights).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return VARIANTS + (NMS_FREE_VARIANTS if header["__metadata__"]["architecture"].startswith("yolo26") else [])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="+", help="safetensors files")
    parser.add_argument("--train", nargs="+", default=[], help="networks to train briefly on --data, and check too")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--source", type=Path, required=True, help="a folder of images")
    parser.add_argument("--berth", default="build/release/bin/berth")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(args.berth, Path(folder))
        recipe = {"data": args.data, "imgsz": 64, "epochs": 8, "nbs": 16, "plots": False}
        files = args.weights + [comparison.berth("train", model=name, **recipe)["weights"] for name in args.train]
        results = [comparison.agrees(file, args.source, each) for file in files for each in variants_of(file)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
