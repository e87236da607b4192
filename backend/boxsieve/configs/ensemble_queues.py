"""Keeping the tensors between an ensemble's steps within Triton's CUDA pool.

Triton 2.51 has no limit on an ensemble's requests in flight. But each of them is in some step's queue or in a batch
that the step runs, and there it holds what earlier steps wrote for this step and later ones.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from boxsieve.steps.model_config import CUDA_POOL_PARAMETER

Config = dict[str, Any]
LargestDims = Mapping[str, Mapping[str, Sequence[int]]]

QUEUE_BYTES = 256 << 20  # what one step's queue may hold, if that leaves it room for its clients
_MOST_IN_FLIGHT = 32  # of `boxsieve detect`, which keeps up to two batches in flight
_SHORTEST_QUEUE = 17  # where the compose file's perf_analyzer sweep ends
_GRANULE_BYTES = 512  # the pool hands out multiples of this


class _PoolBytes(NamedTuple):
    """What one image takes of the pool at one step."""

    waiting: int = 0  # from its arrival in the queue: what earlier steps wrote for this step and later ones
    running: int = 0  # more, in a batch: the step's outputs, and the copy that the Python backend makes of its inputs


def fit_cuda_pool(configs: Sequence[Config], largest_dims: LargestDims | None = None) -> list[Config]:
    """Return an export's configs with shorter queues for the steps that hold much GPU memory.

    Each step that holds any gets the parameter `cuda_pool_mb`: the most that it holds, in requests of one image, with
    its queue full and all its instances running full batches. The launcher adds these up.

    `largest_dims` gives the dims of outputs with free sizes, by model and output. Without them, such an output counts
    as much as the step's inputs, which bounds an operator's. An ensemble must list its steps in the order they run in.
    """
    models = {config["name"]: config for config in configs}
    held: dict[str, _PoolBytes] = {}
    for ensemble in (config for config in configs if "ensemble_scheduling" in config):
        for name, here in _bytes_by_step(ensemble, models, largest_dims or {}):
            elsewhere = held.get(name, _PoolBytes())  # ensembles share steps
            held[name] = _PoolBytes(max(here.waiting, elsewhere.waiting), max(here.running, elsewhere.running))
    return [_fitted(config, held.get(config["name"], _PoolBytes())) for config in configs]


def _bytes_by_step(
    ensemble: Config, models: Mapping[str, Config], largest_dims: LargestDims
) -> Iterator[tuple[str, _PoolBytes]]:
    """Any step may be a Python model: a Triton without a TensorRT backend runs plans as such."""
    steps, sizes = ensemble["ensemble_scheduling"]["step"], dict[str, int]()
    for index, step in enumerate(steps):
        name = step["model_name"]
        needed = {tensor for later in steps[index:] for tensor in later["input_map"].values()}
        needed |= {tensor["name"] for tensor in ensemble["output"]}
        input_bytes = sum(sizes.get(tensor, 0) for tensor in step["input_map"].values())
        outputs = _pooled_outputs(models[name], largest_dims.get(name, {}), input_bytes)
        waiting = sum(size for tensor, size in sizes.items() if tensor in needed)
        yield name, _PoolBytes(waiting, running=input_bytes + sum(outputs.values()))
        sizes |= {tensor: outputs.get(output, 0) for output, tensor in step["output_map"].items()}


def _pooled_outputs(model: Config, largest_dims: Mapping[str, Sequence[int]], if_free: int) -> dict[str, int]:
    if all(group.get("kind") == "KIND_CPU" for group in model["instance_group"]):
        return {}
    sizes = {}
    for output in model["output"]:
        if bits := re.search(r"\d+", output["data_type"].replace("BOOL", "8")):  # strings stay on the host
            dims = largest_dims.get(output["name"], output["dims"])
            size = if_free if -1 in dims else math.prod(dims) * int(bits[0]) // 8
            sizes[output["name"]] = math.ceil(size / _GRANULE_BYTES) * _GRANULE_BYTES
    return sizes


def _fitted(model: Config, held: _PoolBytes) -> Config:
    if not any(held):
        return model
    batch_size, batching = max(model["max_batch_size"], 1), model["dynamic_batching"]
    # All of a client's requests can reach one queue at once.
    shortest = max(min(2 * batch_size, _MOST_IN_FLIGHT), _SHORTEST_QUEUE)
    policy = batching["default_queue_policy"]
    queue_size = min(policy["max_queue_size"], max(QUEUE_BYTES // max(held.waiting, 1), shortest))
    running = batch_size * sum(group["count"] for group in model["instance_group"])
    most_bytes = (queue_size + running) * held.waiting + running * held.running
    return model | {
        "dynamic_batching": batching | {"default_queue_policy": policy | {"max_queue_size": queue_size}},
        "parameters": model.get("parameters", {}) | {CUDA_POOL_PARAMETER: math.ceil(most_bytes / 2**20)},
    }
