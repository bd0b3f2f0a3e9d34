"""Time YOLOv8n on one image in ONNX Runtime, with batch norm folded. The twin of `inference_bench`.

Needs ultralytics, onnx and onnxruntime. Run with YOLO_OFFLINE=true.
"""

import argparse
import io
import statistics
import timeit
from functools import partial

import onnxruntime
import torch
from ultralytics.nn.tasks import DetectionModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = parser.parse_args().threads

    model = DetectionModel("yolov8n.yaml", nc=80, verbose=False).eval().fuse(verbose=False)
    model.model[-1].export = True
    for side in (320, 640):
        image = torch.rand(1, 3, side, side)
        file = io.BytesIO()
        torch.onnx.export(model, (image,), file, input_names=["images"], dynamo=False)
        session = onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])
        times = timeit.repeat(partial(session.run, None, {"images": image.numpy()}), number=1, repeat=50)
        print(f"{side} pixels: {statistics.median(times[10:]) * 1000:.1f} ms")


if __name__ == "__main__":
    main()
