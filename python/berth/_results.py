"""What a detector found in one image, under Ultralytics' names."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth import _native
from berth._images import Pixels, to_pixels

Rows = int | slice | list[int] | NDArray[Any]


class Array(np.ndarray[Any, np.dtype[np.float32]]):
    """A NumPy array that also takes what scripts do with PyTorch's tensors: `.cpu().numpy()`, and `int(box.cls)`."""

    def cpu(self) -> "Array":
        return self

    def numpy(self) -> NDArray[np.float32]:
        return np.asarray(self)

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if array.ndim == 0 else array.view(Array)

    def __repr__(self) -> str:
        return repr(self.numpy())


class Boxes:
    """The detections in an image, best first. Indexing and iterating give Boxes too."""

    id = None  #: Berth does not track objects.

    def __init__(self, data: NDArray[np.float32], orig_shape: tuple[int, int]) -> None:
        #: A row for each detection: x0, y0, x1, y1, the score and the class.
        self.data = data.reshape(-1, 6).view(Array)
        self.orig_shape = orig_shape

    @property
    def xyxy(self) -> Array:
        """Two corners, in the image's pixels."""
        return self.data[:, :4].view(Array)

    @property
    def xywh(self) -> Array:
        """The centre, the width and the height."""
        low, high = self.data[:, :2], self.data[:, 2:4]
        return np.hstack([(low + high) / 2, high - low]).view(Array)

    @property
    def xyxyn(self) -> Array:
        """As parts of the image's width and height."""
        return self._normalized(self.xyxy)

    @property
    def xywhn(self) -> Array:
        return self._normalized(self.xywh)

    @property
    def conf(self) -> Array:
        return self.data[:, 4].view(Array)

    @property
    def cls(self) -> Array:
        return self.data[:, 5].view(Array)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), 6

    def cpu(self) -> "Boxes":
        return self

    def numpy(self) -> "Boxes":
        return self

    def _normalized(self, boxes: Array) -> Array:
        height, width = self.orig_shape
        return (boxes / np.array([width, height, width, height], np.float32)).view(Array)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: Rows) -> "Boxes":
        return Boxes(self.data[rows], self.orig_shape)

    def __iter__(self) -> Iterator["Boxes"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Boxes({self.data!r})"


class Results:
    """One image or frame, and its detections. Indexing keeps some of them."""

    #: These belong to tasks other than detection.
    masks = keypoints = probs = obb = None

    def __init__(
        self, pixels: Pixels | Path, boxes: Boxes, names: dict[int, str], path: str, frame: int | None = None
    ) -> None:
        self.boxes = boxes
        self.names = names
        self.path = path  #: The file, camera or stream. For an image in memory, such as "image0.jpg".
        self.frame = frame  #: The frame's number in its video, from 0.
        self.orig_shape = boxes.orig_shape  #: The height and the width.
        self.save_dir: Path | None = None  #: The folder that `predict` wrote, if it wrote one.
        self._pixels = pixels  # Or the file that holds them.
        self._file: Path | None = None  # An image file that can be read again.

    def _view(self) -> Pixels:
        if isinstance(self._pixels, Path):
            self._pixels = _native.read_image(os.fspath(self._pixels))
        return self._pixels

    @property
    def orig_img(self) -> Pixels:
        """The image, in BGR order."""
        self._pixels = np.ascontiguousarray(self._view())
        return self._pixels

    @orig_img.setter
    def orig_img(self, pixels: Pixels) -> None:
        self._pixels = to_pixels(pixels)

    def _draw(self, conf: bool, line_width: int | None, img: Pixels | None, labels: bool, boxes: bool) -> Pixels:
        pixels = self._view() if img is None else to_pixels(img)
        names = [self.names.get(number, str(number)) for number in range(max(self.names, default=-1) + 1)]
        detections = np.ascontiguousarray(self.boxes.data, np.float32)
        return _native.draw(pixels, detections, names, line_width, boxes, labels, conf)

    def plot(
        self,
        conf: bool = True,
        line_width: int | None = None,
        *,
        img: Pixels | None = None,
        labels: bool = True,
        boxes: bool = True,
    ) -> Pixels:
        """A new BGR array: the image, or `img`, with the detections drawn on as `berth predict` draws them."""
        return np.ascontiguousarray(self._draw(conf, line_width, img, labels, boxes))

    def save(self, filename: str | os.PathLike[str] | None = None, **style: Any) -> str:
        """Writes `plot(**style)` as a JPEG or a PNG, by default to results_STEM.jpg, and gives the file's name."""
        if filename is None:
            frame = "" if self.frame is None else f"_{self.frame + 1}"
            filename = f"results_{Path(self.path).stem}{frame}.jpg"
        Path(filename).parent.mkdir(parents=True, exist_ok=True)
        _native.write_image(os.fspath(filename), self.plot(**style))
        return os.fspath(filename)

    def show(self, **style: Any) -> None:
        """Shows `plot(**style)` in a notebook's cell, or else in the desktop's viewer. It needs Pillow."""
        from PIL import Image, ImageShow

        ImageShow.show(Image.fromarray(self.plot(**style)[..., ::-1]), self.path)

    def summary(self, normalize: bool = False, decimals: int = 5) -> list[dict[str, Any]]:
        """A dict for each detection, with its "name", "class", "confidence" and "box"."""
        corners = self.boxes.xyxyn if normalize else self.boxes.xyxy
        return [
            {
                "name": self.names[int(number)],
                "class": int(number),
                "confidence": round(score, decimals),
                "box": {key: round(value, decimals) for key, value in zip(("x1", "y1", "x2", "y2"), box, strict=True)},
            }
            for box, score, number in zip(
                corners.tolist(), self.boxes.conf.tolist(), self.boxes.cls.tolist(), strict=True
            )
        ]

    def to_json(self, normalize: bool = False, decimals: int = 5) -> str:
        return json.dumps(self.summary(normalize, decimals))

    def verbose(self) -> str:
        """Such as "2 circle, 1 square"."""
        counts = sorted(Counter(map(int, self.boxes.cls.tolist())).items())
        return ", ".join(f"{count} {self.names[number]}" for number, count in counts) or "nothing"

    def cpu(self) -> "Results":
        return self

    def numpy(self) -> "Results":
        return self

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Rows) -> "Results":
        return Results(self._pixels, self.boxes[rows], self.names, self.path, self.frame)

    def __repr__(self) -> str:
        return f"Results({self.path!r}: {self.verbose()})"
