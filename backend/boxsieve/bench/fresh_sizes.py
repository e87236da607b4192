"""`nms` on torch tensors with a new box count at each call, as after a score threshold, beside torchvision."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchvision

import boxsieve
from boxsieve.bench import inputs
from boxsieve.ops import OPERATORS

Nms = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]
BoxList = tuple[torch.Tensor, torch.Tensor]

BANDS = (range(10, 26), range(26, 46), range(90, 111), range(380, 401), range(10, 401))
_IOU_THRESHOLD = 0.5
_SEEDS = 3
_WARM_UP_CALLS = 20


def measure_fresh_sizes(rounds: int) -> list[dict[str, Any]]:
    """Return a row for each band of box counts. Times are the median call's, in milliseconds."""
    return [_measure_band(counts, rounds) for counts in BANDS]


def _measure_band(counts: range, rounds: int) -> dict[str, Any]:
    contenders: dict[str, Nms] = {"boxsieve": boxsieve.nms, "peer": torchvision.ops.nms}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    differing = 0
    images = [inputs.box_list(1, seed, counts.stop) for seed in range(_SEEDS)]
    order = np.random.default_rng(0)
    for candidates in images * rounds:
        warm_up = _best(candidates, counts.stop)
        calls = [_best(candidates, count) for count in order.permutation(counts)]
        # A turn has each count once, and starts from the plans of a program that has met only one other count.
        OPERATORS["nms"].forget_plans()
        answers = [_time_calls(nms, warm_up, calls, times[name]) for name, nms in contenders.items()]
        differing += sum(not torch.equal(ours, theirs) for ours, theirs in zip(*answers, strict=True))
    ours, theirs = (1000 * statistics.median(times[name]) for name in contenders)
    return {
        "input": f"{counts[0]} to {counts[-1]} boxes",
        "operator": "nms",
        "boxsieve_ms": ours,
        "peer": "torchvision",
        "peer_ms": theirs,
        "times_faster": theirs / ours,
        "time_over_peer": ours / theirs,
        "images": len(times["boxsieve"]),
        "differing_images": differing,
    }


def _best(candidates: inputs.Inputs, count: int) -> BoxList:
    rows = np.sort(np.argsort(-candidates["scores"])[:count])
    return torch.from_numpy(candidates["boxes"][rows]), torch.from_numpy(candidates["scores"][rows])


def _time_calls(nms: Nms, warm_up: BoxList, calls: list[BoxList], times: list[float]) -> list[torch.Tensor]:
    """Add each call's seconds to `times`, and return the answers."""
    for _ in range(_WARM_UP_CALLS):
        nms(*warm_up, _IOU_THRESHOLD)
    answers = []
    for boxes, scores in calls:
        start = time.perf_counter()
        answers.append(nms(boxes, scores, _IOU_THRESHOLD))
        times.append(time.perf_counter() - start)
    return answers
