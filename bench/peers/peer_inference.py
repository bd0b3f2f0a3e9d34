"""Time YOLOv8n from pixels to boxes in Berth and in its peers, in turns, and print Markdown tables.

Images: `inference_bench` beside ONNX Runtime, with OpenCV's resizing and NMS. Both take a BGR image of 720x720 pixels.
Video: `berth predict` beside Ultralytics, on H.264 of 1280x720 pixels, with and without saving the drawn video.
Each figure is the median over the rounds. Needs ultralytics, onnx, onnxruntime and FFmpeg. Run with YOLO_OFFLINE=true.
"""

import argparse
import io
import json
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel

WARM_UP_FRAMES = 10


def onnx_session(side: int, threads: int) -> onnxruntime.InferenceSession:
    """A random network with 80 classes, with batch norm folded."""
    model = DetectionModel("yolov8n.yaml", nc=80, verbose=False).eval().fuse(verbose=False)
    model.model[-1].export = True
    file = io.BytesIO()
    torch.onnx.export(model, (torch.rand(1, 3, side, side),), file, input_names=["images"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])


def onnx_input(image: Any, side: int) -> dict[str, Any]:
    planes = cv2.resize(image, (side, side)).transpose(2, 0, 1)[None, ::-1]
    return {"images": np.multiply(planes, np.float32(1 / 255), order="C")}


def onnx_boxes(session: onnxruntime.InferenceSession, image: Any, side: int) -> Any:
    output = session.run(None, onnx_input(image, side))[0][0]
    likely = output[:, output[4:].max(axis=0) > 0.25]
    boxes = np.concatenate([likely[:2] - likely[2:4] / 2, likely[2:4]]).T
    kept = cv2.dnn.NMSBoxesBatched(boxes, likely[4:].max(axis=0), likely[4:].argmax(axis=0), 0.25, 0.7)
    return boxes[list(kept)] * (len(image) / side)


def milliseconds(call: Callable[[], Any]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=14)[3:]) * 1000


def berth_milliseconds(programs: Path, side: int) -> float:
    time.sleep(0.2)  # ONNX Runtime's threads spin for a while after a run.
    command = [str(programs / "inference_bench"), f"--benchmark_filter=/{side}/", "--benchmark_format=json"]
    runs = json.loads(subprocess.check_output(command))["benchmarks"]
    return float(next(run["real_time"] for run in runs if run["aggregate_name"] == "median"))


def compare_images(programs: Path, threads: int, rounds: int) -> None:
    print("| Size | Berth, ms | ONNX Runtime, ms | Speed | Its network alone, ms |\n|---|---|---|---|---|")
    image = np.random.default_rng(0).integers(0, 256, (720, 720, 3), dtype=np.uint8)
    for side in (320, 640):
        session = onnx_session(side, threads)
        times = [
            (
                berth_milliseconds(programs, side),
                milliseconds(partial(onnx_boxes, session, image, side)),
                milliseconds(partial(session.run, None, onnx_input(image, side))),
            )
            for _ in range(rounds)
        ]
        berth, peer, network = map(statistics.median, zip(*times, strict=True))
        print(f"| {side} | {berth:.1f} | {peer:.1f} | {peer / berth:.2f}x | {network:.1f} |", flush=True)


def frames_per_second(results: Iterable[Any]) -> float:
    times = [time.perf_counter() for _ in results][WARM_UP_FRAMES:]
    return (len(times) - 1) / (times[-1] - times[0])


def berth_frames_per_second(programs: Path, arguments: list[str]) -> float:
    command = [str(programs / "berth"), "predict", "imgsz=640", "device=cpu", "--json", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as berth:
        assert berth.stdout is not None
        speed = frames_per_second(line for line in berth.stdout if '"frame"' in line)
    assert berth.returncode == 0, command
    return speed


def compare_video(programs: Path, threads: int, rounds: int, frames: int, folder: Path) -> None:
    video, weights = folder / "clip.mp4", folder / "yolov8n.pt"
    making = f"ffmpeg -v error -f lavfi -i testsrc2=size=1280x720:rate=30 -frames:v {frames} -preset veryfast"
    subprocess.run([*making.split(), "-pix_fmt", "yuv420p", str(video)], check=True)
    torch.save({"model": DetectionModel("yolov8n.yaml", nc=80, verbose=False), "train_args": {}}, weights)
    model = YOLO(weights)
    model.predict(np.zeros((720, 1280, 3), np.uint8), imgsz=640, device="cpu", verbose=False)
    own_threads = torch.get_num_threads()  # Ultralytics has just left one core out.

    def peer_frames_per_second(count: int, save: bool) -> float:
        torch.set_num_threads(count)
        options = {"imgsz": 640, "device": "cpu", "verbose": False, "save": save, "project": folder}
        return frames_per_second(model.predict(video, stream=True, **options))

    print(f"| `save` | Berth, frames/s | Ultralytics, {threads} threads | Speed | Its own {own_threads} | Speed |")
    print("|---|---|---|---|---|---|")
    for save in (False, True):
        arguments = [f"source={video}", f"model={weights}", f"save={save}", f"project={folder}"]
        speeds = [
            (
                berth_frames_per_second(programs, arguments),
                peer_frames_per_second(threads, save),
                peer_frames_per_second(own_threads, save),
            )
            for _ in range(rounds)
        ]
        berth, *peers = map(statistics.median, zip(*speeds, strict=True))
        cells = " | ".join(f"{peer:.1f} | {berth / peer:.2f}x" for peer in peers)
        print(f"| {save} | {berth:.1f} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=Path("build/release/bin"), help="where Berth's are")
    parser.add_argument("--threads", type=int, default=2, help="the peers'; Berth takes every core that it may use")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=90)
    parser.add_argument("--only", choices=["images", "video"])
    options = parser.parse_args()
    if options.only != "video":
        compare_images(options.programs, options.threads, options.rounds)
    if options.only != "images":
        print()
        with tempfile.TemporaryDirectory() as folder:
            compare_video(options.programs, options.threads, options.rounds, options.frames, Path(folder))


if __name__ == "__main__":
    main()
