"""Measuring one case: compare the answers, then time every contender in turn."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

import boxsieve
from boxsieve.bench.answers import differing_images
from boxsieve.bench.cases import Case
from boxsieve.bench.inputs import Inputs
from boxsieve.bench.timing import TimedCall, interleaved_milliseconds, kernel_microseconds, replay_milliseconds
from boxsieve.cpu.engine import CPU_ENGINE
from boxsieve.cuda.idle_device import IDLE_DEVICE, idle_array


class Settings(NamedTuple):
    device: str
    seeds: int
    rounds: int


def measure(case: Case, batch: int, settings: Settings) -> dict[str, Any]:
    """Return one row of the report. Times are milliseconds for the whole batch."""
    on_gpu = settings.device == "cuda"
    arrays = [case.make_inputs(batch, seed) for seed in range(settings.seeds)]
    tensors = [_converted(each, lambda array: torch.from_numpy(array).to(settings.device)) for each in arrays]
    own_inputs = tensors if on_gpu else arrays
    ours = [partial(getattr(boxsieve, case.operator), **each, **case.parameters) for each in own_inputs]
    peer = [partial(case.peer.run, **each) for each in (tensors if case.peer.takes_tensors else arrays)]
    contenders: dict[str, list[TimedCall]] = {
        "boxsieve": [*ours],
        "peer": [*peer],
        "floor": [partial(_read_once, _scores(each)) for each in own_inputs],
    }
    if on_gpu:
        contenders = {name: [partial(_and_wait, run) for run in runs] for name, runs in contenders.items()}
    elif batch > 1:
        contenders["all_cores"] = [partial(_on_threads, CPU_ENGINE.threads, run) for run in ours]

    row: dict[str, Any] = {"input": case.name, "operator": case.operator, "batch": batch, "peer": case.peer.name}
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    with _threads(1):
        answers = [(case.read(own()), case.peer.read(other())) for own, other in zip(ours, peer, strict=True)]
        row["images"] = batch * settings.seeds
        row["differing_images"] = sum(len(differing_images(*pair)) for pair in answers)
        row["scratch_mb"] = (_idle_call(case, arrays[0])[1] if on_gpu else CPU_ENGINE.scratch_bytes) / 1e6
        row |= {f"{name}_ms": time for name, time in interleaved_milliseconds(contenders, settings.rounds).items()}
    row["times_faster"] = row["peer_ms"] / row["boxsieve_ms"]
    if on_gpu:
        padded = getattr(boxsieve.padded, case.operator)
        runs = [partial(padded, **each, **case.parameters) for each in tensors]
        row["replay_ms"] = replay_milliseconds(runs)
        row["kernels_us"] = ", ".join(f"{name} {time:.1f}" for name, time in kernel_microseconds(runs[0]).items())
    return row


def measure_launch(case: Case, batch: int, settings: Settings) -> dict[str, Any]:
    """Return what a padded call asks of a GPU, and costs in Python. It needs no GPU."""
    run, scratch_bytes = _idle_call(case, case.make_inputs(batch, 0))
    row = {"input": case.name, "operator": case.operator, "batch": batch, "launches": len(IDLE_DEVICE.launches)}
    python_us = 1000 * interleaved_milliseconds({"python": [run]}, settings.rounds)["python"]
    return row | {"python_us": python_us, "scratch_mb": scratch_bytes / 1e6}


def _idle_call(case: Case, arrays: Inputs) -> tuple[TimedCall, int]:
    run = partial(getattr(boxsieve.padded, case.operator), **_converted(arrays, idle_array), **case.parameters)
    run()
    return run, IDLE_DEVICE.scratch_bytes


def _converted(inputs: Inputs, convert: Callable[[np.ndarray], Any]) -> Inputs:
    return {name: [*map(convert, each)] if isinstance(each, list) else convert(each) for name, each in inputs.items()}


def _scores(inputs: Mapping[str, Any]) -> list[Any]:
    """What the operator cannot avoid reading in full."""
    if "prediction" in inputs:
        return [inputs["prediction"][:, 4:]]
    scores = next(inputs[name] for name in ("scores", "data", "deltas") if name in inputs)
    return scores if isinstance(scores, list) else [scores]


def _read_once(arrays: list[Any]) -> None:
    for array in arrays:
        array.max()


def _and_wait(run: TimedCall) -> None:
    run()
    torch.cuda.synchronize()


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before, CPU_ENGINE.threads = CPU_ENGINE.threads, count
    try:
        yield
    finally:
        CPU_ENGINE.threads = before


def _on_threads(count: int, run: TimedCall) -> None:
    with _threads(count):
        run()
