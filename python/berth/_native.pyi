"""The compiled binding. Each function that takes a console works without the GIL."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth._console import Console
from berth._images import Pixels
from berth._trainer import Trainer

version: str

# Gives the command's text and its JSON object, or None if it needs several ranks.
def run(
    command: str, settings: dict[str, str], console: Console, trainer: Trainer | None
) -> tuple[str, dict[str, Any]] | None: ...
def release_memory(console: Console) -> None: ...

# The name, the default and the meaning of each.
def options(command: str) -> list[tuple[str, str, str]]: ...

# The classes of a weights file, or None for the name of an untrained network.
def inspect(model: str, console: Console) -> list[str] | None: ...
def printable(text: str) -> str: ...

# Detections are rows of x0, y0, x1, y1, the score and the class.
def draw(
    image: Pixels,
    detections: NDArray[np.float32],
    names: list[str],
    line_width: int | None,
    show_boxes: bool,
    show_labels: bool,
    show_conf: bool,
) -> Pixels: ...
def read_image(path: str) -> Pixels: ...
def write_image(path: str, image: Pixels) -> None: ...

class Predictor:
    def __init__(self, settings: dict[str, str], console: Console, earlier: Predictor | None) -> None: ...
    # Whether the options ask for files.
    @property
    def saves(self) -> bool: ...
    def detect(self, images: list[Pixels], console: Console) -> list[NDArray[np.float32]]: ...

class Stream:
    def __init__(self, predictor: Predictor, sources: list[str] | list[Pixels], console: Console) -> None: ...
    @property
    def folder(self) -> str: ...
    # The path, the frame's number, the image and its detections, or None at the end.
    def next(self, console: Console) -> tuple[str, int | None, Pixels, NDArray[np.float32]] | None: ...
    def close(self, console: Console) -> None: ...
