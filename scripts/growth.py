"""Time ten times the boxes, in each of the benchmark's scenes and by each metric, on one CPU thread."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

import boxsieve
from boxsieve.bench.scenes import SCENES

COUNTS = 10_000, 100_000
ROUNDS = 3
SLOW_SECONDS = 0.06  # after a slower call, ten times the boxes would take too long


def upright(rows: np.ndarray, threshold: float, metric: str = "iou") -> Callable[[], object]:
    corners = np.c_[rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]
    return partial(boxsieve.nms, corners, rows[:, 4].copy(), threshold, metric=metric)


def rotated(rows: np.ndarray) -> Callable[[], object]:
    boxes = np.c_[rows[:, :4], rows[:, 5]]
    return partial(boxsieve.nms_rotated, boxes, rows[:, 4].copy(), 0.5, unit="radians", clockwise=True)


def oriented_yolo(rows: np.ndarray) -> Callable[[], object]:
    return partial(boxsieve.yolo_nms, rows.T[None].copy(), conf_thres=0, max_det=len(rows), rotated=True)


METRICS: dict[str, Callable[[np.ndarray], Callable[[], object]]] = {
    "IoU 0.5": partial(upright, threshold=0.5),
    "IoU 0.1": partial(upright, threshold=0.1),
    "IoS 0.5": partial(upright, threshold=0.5, metric="ios"),
    "Rotated 0.5": rotated,
    "ProbIoU 0.45": oriented_yolo,
}


def seconds(run: Callable[[], object]) -> float:
    started = time.process_time()
    run()
    return time.process_time() - started


def table_cell(few: Callable[[], object], many: Callable[[], object]) -> str:
    if (first := seconds(few)) > SLOW_SECONDS:
        return f"{1000 * first:.0f}"
    short, long = np.min([[seconds(few), seconds(many)] for _ in range(ROUNDS)], axis=0)
    return f"{1000 * short:.1f} ({long / short:.0f})"


def table_row(scene: str) -> str:
    rng = np.random.default_rng(0)
    inputs = [np.c_[SCENES[scene](rng, count), rng.normal(0, 0.2, count)].astype(np.float32) for count in COUNTS]
    return f"| {scene} | {' | '.join(table_cell(*map(make_run, inputs)) for make_run in METRICS.values())} |"


if __name__ == "__main__":
    boxsieve.nms(np.ones((1, 4)), np.ones(1), 0.5)  # loads the engine
    print(f"| Scene | {' | '.join(METRICS)} |\n|---|{'---|' * len(METRICS)}")
    for name in SCENES:
        print(table_row(name), flush=True)
