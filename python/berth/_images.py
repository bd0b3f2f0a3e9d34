"""Images in memory. Inside the package, each is a uint8 array of height x width x 3, in OpenCV's order: BGR."""

import sys
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from berth.errors import InvalidArgument

Pixels = NDArray[np.uint8]


class PillowImage(Protocol):
    """Stands for PIL.Image.Image in annotations, since Berth does not need Pillow."""

    @property
    def mode(self) -> str: ...

    def convert(self, mode: str, /) -> Any: ...


def is_image(source: object) -> bool:
    if isinstance(source, np.ndarray):
        return True
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(source, pillow.Image)


def to_pixels(image: NDArray[Any] | PillowImage) -> Pixels:
    """Copies an array only if the bytes of a row are not adjacent."""
    if not isinstance(image, np.ndarray):
        if image.mode.startswith(("I", "F")):
            raise InvalidArgument(f"the image has Pillow's mode {image.mode}, expected 8 bits. Give its path instead")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))[..., ::-1]

    channels = image.shape[2] if image.ndim == 3 else 1
    if image.dtype != np.uint8 or image.ndim not in (2, 3) or channels not in (1, 3, 4) or image.size == 0:
        raise InvalidArgument(
            f"the image is {image.dtype} of shape {image.shape}, expected uint8 of shape (height, width, 3) in BGR order, "
            "or with 1 or 4 channels"
        )
    if channels == 1:
        return np.repeat(image.reshape(*image.shape[:2], 1), 3, axis=2)
    row, *within_row = image.strides
    if channels == 3 and within_row in ([3, 1], [3, -1]) and abs(row) >= 3 * image.shape[1]:
        return image
    return image[..., :3].copy()
