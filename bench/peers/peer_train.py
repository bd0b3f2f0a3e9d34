"""Train YOLOv8n from scratch with Ultralytics' defaults on the CPU, and print the wall time.

The twin of `berth train`. Ultralytics writes caches into a data set, so give it a copy. Run with YOLO_OFFLINE=true.
"""

import argparse
import time

import torch
from ultralytics import YOLO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("project")
    for name, default in (("epochs", 50), ("imgsz", 320), ("seed", 0), ("threads", 2)):
        parser.add_argument("--" + name, type=int, default=default)
    settings = vars(parser.parse_args())
    threads = settings.pop("threads")

    start = time.perf_counter()
    model = YOLO("yolov8n.yaml")
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))  # Its default leaves a core idle.
    model.train(**settings, batch=16, device="cpu", pretrained=False, amp=False)
    print(f"{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
