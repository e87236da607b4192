"""The photo benchmark's baseline, apart from torch so that a model can run it alone."""

import cv2
import numpy as np

SIDE, _GREY = 640, (114, 114, 114)


def prepare_in_process(encoded: bytes) -> tuple[np.ndarray, float, tuple[int, int], tuple[int, int]]:
    """The baseline: OpenCV's decode, resize and border, then NumPy's float32 planes.

    Also returns the scale, the left and top borders, and the photo's width and height.
    """
    photo = np.asarray(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR))
    size, scale = (photo.shape[1], photo.shape[0]), SIDE / max(photo.shape[:2])
    width, height = (max(round(side * scale), 1) for side in size)
    if (width, height) != size:
        photo = cv2.resize(photo, (width, height), interpolation=cv2.INTER_LINEAR)
    left, top = (SIDE - width) // 2, (SIDE - height) // 2
    canvas = cv2.copyMakeBorder(
        photo, top, SIDE - height - top, left, SIDE - width - left, cv2.BORDER_CONSTANT, value=_GREY
    )
    planes = np.ascontiguousarray(canvas[..., ::-1].transpose(2, 0, 1), np.float32)
    planes /= 255
    return planes[None], scale, (left, top), size
