"""Instances, batches and queues for the models that run a network on the CPU, to suit this machine."""

import math
from collections.abc import Mapping

from boxsieve.configs.scheduling import INSTANCES, NETWORK_QUEUE_SIZE
from boxsieve.launcher.repositories import ConfigMessage

_CORES_PER_INSTANCE = 4  # an instance runs several requests at once, but its Python code only one at a time
_MOST_INSTANCES = 8  # of one model
_WAITING_PER_RUNNING = 4  # requests
_BYTES_PER_INSTANCE = 4 << 30  # no instance is added unless the server's memory has this much for each


def spread_over_cores(configs: Mapping[str, ConfigMessage], cores: int, memory_bytes: int) -> None:
    """Only export's defaults are changed. A model with `threads` is its user's to tune."""
    networks = [config for config in configs.values() if _shares_the_cores(config)]
    for config in networks:
        (group,), batching = config.instance_group, config.dynamic_batching
        if group.count == INSTANCES:
            wanted = math.ceil(cores / min(_CORES_PER_INSTANCE, config.max_batch_size))
            affordable = memory_bytes // _BYTES_PER_INSTANCE // len(networks)
            group.count = max(min(wanted, affordable, _MOST_INSTANCES), INSTANCES)
        # A batch is answered when its last request is done, so an instance takes no more than it has cores for.
        own_cores = math.ceil(cores / max(group.count, 1))
        is_default = not (batching.preferred_batch_size or batching.max_queue_delay_microseconds)
        if is_default and own_cores < config.max_batch_size:
            batching.preferred_batch_size.append(own_cores)
        if batching.default_queue_policy.max_queue_size == NETWORK_QUEUE_SIZE:
            running = min(cores, group.count * config.max_batch_size)
            batching.default_queue_policy.max_queue_size = max(NETWORK_QUEUE_SIZE, _WAITING_PER_RUNNING * running)


def _shares_the_cores(config: ConfigMessage) -> bool:
    # In a fused model, a parameter's name starts with its step's.
    given = [(name.rpartition(".")[2], each.string_value) for name, each in config.parameters.items()]
    return (
        config.backend == "boxsieve"
        and ("operator", "onnx") in given
        and all(value == "0" for name, value in given if name == "threads")
        and [group.kind == group.KIND_CPU for group in config.instance_group] == [True]
        and config.max_batch_size > 0
        and config.HasField("dynamic_batching")
    )
