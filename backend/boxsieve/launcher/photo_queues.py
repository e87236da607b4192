"""A bound on the bytes of the photos that wait. Triton counts only requests, so each counts as the largest photo."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from boxsieve.launcher.repositories import ConfigMessage
from boxsieve.photos.limits import PhotoLimits

_SHARE_OF_MEMORY = 8  # one in so many bytes may wait in a queue
_LEAST_BYTES = 2 << 30  # at the default limit, the 32 requests that `boxsieve detect` keeps in flight
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def bound_photo_queues(configs: Mapping[str, ConfigMessage], memory_bytes: int) -> None:
    """An ensemble holds a request's photo until its last step has run, so the bound is for all its steps' queues."""
    budget = max(memory_bytes // _SHARE_OF_MEMORY, _LEAST_BYTES)
    for config in configs.values():
        steps = [configs[each.model_name] for each in config.ensemble_scheduling.step if each.model_name in configs]
        if largest := max(map(_largest_photo, (config, *steps))):
            for model in (config, *steps):
                policy = model.dynamic_batching.default_queue_policy
                if policy.max_queue_size:  # 0 is a user's wish for no bound
                    policy.max_queue_size = min(policy.max_queue_size, max(budget // largest, 1))


def usable_memory() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # another version of cgroups, or a limit of "max"
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def _largest_photo(config: ConfigMessage) -> int:
    """In bytes, or 0 for a model that reads no photos."""
    given = {name: each.string_value for name, each in config.parameters.items()}
    if config.backend != "boxsieve" or "preprocess" not in (given.get("operator"), given.get("preprocess.operator")):
        return 0
    try:
        return max(int(json.loads(given.get("preprocess.limit_photo_bytes") or given["limit_photo_bytes"])), 0)
    except (KeyError, ValueError, TypeError, OverflowError):  # the model itself refuses a bad value, and names it
        return PhotoLimits().photo_bytes
