"""Train and run object detectors on shared GPU servers.

from berth import YOLO

model = YOLO("yolo11n.pt")
model.train(data="my_set", epochs=50, memory_fraction=0.4)
print(model.val().box.map50, model("photo.jpg")[0].boxes.xyxy)
"""

from berth import _native, allocator
from berth._commands import Option, options
from berth._devices import Device, devices
from berth._metrics import BoxMetrics, Metrics
from berth._model import YOLO
from berth._results import Array, Boxes, Results
from berth._trainer import Trainer
from berth.errors import BerthError, DeviceError, FileError, InvalidArgument, OutOfMemory

__version__ = _native.version

__all__ = [
    "YOLO",
    "Array",
    "BerthError",
    "BoxMetrics",
    "Boxes",
    "Device",
    "DeviceError",
    "FileError",
    "InvalidArgument",
    "Metrics",
    "Option",
    "OutOfMemory",
    "Results",
    "Trainer",
    "allocator",
    "devices",
    "options",
]
