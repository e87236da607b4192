"""Time the slowest requests that the default limits admit, on one CPU thread.

Each case takes as many boxes as the limits allow, laid out so that no shortcut of the engine applies.
"""

import bisect
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from boxsieve.configs.operator_config import operator_config
from boxsieve.cpu.engine import CPU_ENGINE
from boxsieve.steps.step import Request
from tests.serving.models import build_step

GAUSSIAN = {"soft_nms_enabled": True, "soft_nms_method": "gaussian", "soft_nms_min_score_thres": 0}
STRICT = {"nms": 0.9995}


def apart(rows: int, _: int) -> np.ndarray:
    corner = 20.0 * np.stack(np.divmod(np.arange(rows), 1000), -1)
    return np.concatenate([corner, corner + 10], -1)


def equal(rows: int, _: int) -> np.ndarray:
    return np.tile([0, 0, 10, 10], (rows, 1))


def nested(rows: int, limit: int) -> np.ndarray:
    """Nearly `limit` boxes survive around one centre. The rest are tested against all before one suppresses them."""
    half_side = np.full(rows, 100.0)
    half_side[: limit - 1] *= 1.001 ** np.arange(min(rows, limit - 1))
    return np.stack([-half_side, -half_side, half_side, half_side], -1)


def shifted(rows: int, limit: int) -> np.ndarray:
    """As `nested`, but the survivors have one size, and lie so close that the tree can skip none."""
    place = np.arange(rows)
    place[limit - 1 :] = 0
    corner = 20 - 0.28 * np.stack(np.divmod(place, int(limit**0.5) + 1), -1)
    return np.concatenate([corner, corner + 1000], -1)


def fanned(rows: int, limit: int) -> np.ndarray:
    """As `nested`, but the survivors differ in angle."""
    angle = np.zeros(rows)
    angle[: limit - 1] = np.arange(min(rows, limit - 1)) * 180 / limit
    return np.c_[np.tile([0, 0, 100, 20], (rows, 1)), angle]


# Name: boxes, classes, detections and other parameters of `box_with_nms_limit`.
CASES: dict[str, tuple[Callable[[int, int], np.ndarray], int, int, dict[str, Any]]] = {
    "no overlaps": (apart, 2, 100_000, {}),
    "all equal": (equal, 81, 100, {}),
    "shifted": (shifted, 2, 5000, STRICT),
    "nested, denormal areas": (lambda *sizes: nested(*sizes) * 1e-22, 2, 5000, STRICT | {"legacy_plus_one": False}),
    "soft-NMS": (nested, 81, 100, GAUSSIAN),
    "rotated": (fanned, 2, 1000, STRICT | {"rotated": True}),
    "rotated soft-NMS": (fanned, 81, 100, GAUSSIAN | {"rotated": True}),
}


def measure(make_boxes: Callable[[int, int], np.ndarray], classes: int, limit: int, parameters: dict[str, Any]) -> str:
    parameters = parameters | {"detections_per_im": limit, "cls_agnostic_bbox_reg": True}
    step = build_step(operator_config("worst", "box_with_nms_limit", parameters))
    width = make_boxes(1, limit).shape[1]

    def is_refused(rows: int) -> bool:
        shapes = {"scores": (1, rows, classes), "boxes": (1, rows, width)}
        tensors = {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}
        return isinstance(step.execute([Request(tensors, {})])[0], Exception)

    rows = bisect.bisect(range(2**22), False, key=is_refused) - 1
    scores = np.linspace(1, 0.5, rows, dtype=np.float32)[None, :, None].repeat(classes, 2)
    request = Request({"scores": scores, "boxes": make_boxes(rows, limit).astype(np.float32)[None]}, {})
    started = time.process_time()
    (answer,) = step.execute([request])
    seconds = time.process_time() - started
    timed_out = isinstance(answer, ValueError) and "limit_seconds" in str(answer)
    if isinstance(answer, Exception) and not timed_out:
        raise answer
    scratch = "refused" if timed_out else f"{CPU_ENGINE.scratch_bytes / 1e6:,.0f}"
    return f"{rows:,} x {classes} | {limit:,} | {seconds:.2f} | {scratch}"


if __name__ == "__main__":
    print("| Case | Boxes x classes | Detections | CPU seconds | Scratch MB |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        print(f"| {name} | {measure(*case)} |", flush=True)
