"""Turns the sources of `predict` into calls to the C++ predictor, and what that finds into Results."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth import _native
from berth._console import Console, show
from berth._images import PillowImage, Pixels, is_image, to_pixels
from berth._results import Boxes, Results
from berth.errors import InvalidArgument

Source = str | os.PathLike[str] | int | NDArray[Any] | PillowImage

# A list of results keeps the pixels of so many image files. The others are read again if they are asked for.
_KEPT_IMAGES = 32


def _items(source: Any) -> Sequence[Any]:
    if isinstance(source, list | tuple) or (isinstance(source, np.ndarray) and source.ndim == 4):
        return list(source)
    return [source]


def _name(source: object) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, int) and not isinstance(source, bool):
        return str(source)
    raise InvalidArgument(
        f"the source is a {type(source).__name__}, expected a path, a camera's number, a PIL image, a BGR array, or a "
        "list of those"
    )


class Prediction:
    """A loaded model with one set of options. It shares the weights of an `earlier` one if the options allow."""

    def __init__(self, weights: str, settings: dict[str, str], verbose: bool, earlier: "Prediction | None") -> None:
        self.settings = settings
        if "model" in settings or "source" in settings:
            raise InvalidArgument("give the model to YOLO(), and the source as the first argument")
        self._verbose = settings["verbose"] == "true" if "verbose" in settings else verbose
        self._console = Console(self._verbose)
        self._predictor: _native.Predictor = _native.Predictor(
            {**settings, "model": weights}, self._console, None if earlier is None else earlier._predictor
        )

    def all(self, source: Source | Sequence[Source], names: dict[int, str]) -> list[Results]:
        if isinstance(source, np.ndarray) and source.ndim != 4 and not self._predictor.saves:
            return self._of_images([source], 0, names)
        results: list[Results] = []
        for result in self.stream(source, names):
            if len(results) >= _KEPT_IMAGES and result._file is not None:
                result._pixels = result._file
            results.append(result)
        return results

    def stream(self, source: Source | Sequence[Source], names: dict[int, str]) -> Iterator[Results]:
        done = 0
        for in_memory, group in itertools.groupby(_items(source), is_image):
            items = list(group)
            if not in_memory:
                yield from self._of_stream([_name(item) for item in items], names)
            elif self._predictor.saves:
                yield from self._of_stream([to_pixels(item) for item in items], names)
            else:
                yield from self._of_images(items, done, names)
            done += len(items)

    def _of_images(self, images: list[Any], first: int, names: dict[int, str]) -> list[Results]:
        arrays = [to_pixels(image) for image in images]
        found = self._predictor.detect(arrays, self._console)
        return [
            Results(pixels, Boxes(rows, pixels.shape[:2]), names, getattr(image, "filename", "") or f"image{i}.jpg")
            for i, (image, pixels, rows) in enumerate(zip(images, arrays, found, strict=True), first)
        ]

    def _of_stream(self, sources: list[str] | list[Pixels], names: dict[int, str]) -> Iterator[Results]:
        stream = _native.Stream(self._predictor, sources, self._console)
        save_dir = Path(stream.folder).absolute() if stream.folder else None
        try:
            while (found := stream.next(self._console)) is not None:
                path, frame, pixels, rows = found
                result = Results(pixels, Boxes(rows, pixels.shape[:2]), names, path, frame)
                result.save_dir = save_dir
                if frame is None and isinstance(sources[0], str) and os.path.isfile(path):
                    result._file = Path(path).absolute()
                if self._verbose:
                    place = path if frame is None else f"{path}, frame {frame}"
                    show(_native.printable(f"{place}: {result.verbose()}") + "\n", sys.stdout)
                yield result
        finally:
            stream.close(self._console)
        if self._verbose and save_dir is not None:
            show(f"The results are in {stream.folder}\n", sys.stdout)
