"""What depends on the machine is not stored in a repository. It is set here, in the configs that Triton sees."""

import logging
from collections.abc import Mapping
from itertools import cycle

from boxsieve.core.cores import usable_cores
from boxsieve.launcher import cpu_networks, cuda_pool, photo_queues
from boxsieve.launcher.ensemble_repairs import repair_ensembles
from boxsieve.launcher.repositories import ConfigMessage
from boxsieve.steps.model_config import CUDA_POOL_PARAMETER


def tune(configs: Mapping[str, ConfigMessage]) -> None:
    """Edit in place the configs of all models that one server loads, the user's own among them, by model name."""
    repair_ensembles(configs)
    _keep_pipelines_on_one_card(configs)
    cpu_networks.spread_over_cores(configs, usable_cores(), photo_queues.usable_memory())
    photo_queues.bound_photo_queues(configs, photo_queues.usable_memory())


def _keep_pipelines_on_one_card(configs: Mapping[str, ConfigMessage]) -> None:
    """Triton schedules each step of an ensemble by itself, so a request's tensors would hop between cards."""
    pipelines = [
        steps
        for steps in _gpu_steps_that_share_tensors(configs)
        if len(steps) > 1 and not any(group.gpus for name in steps for group in configs[name].instance_group)
    ]
    if not pipelines or (cards := len(cuda_pool.gpu_sizes_mb())) < 2:
        return
    for steps, card in zip(sorted(pipelines, key=min), cycle(range(cards))):
        for name in steps:
            for group in configs[name].instance_group:
                if group.kind in (group.KIND_AUTO, group.KIND_GPU):
                    group.gpus.append(card)
    if len(pipelines) < cards:
        logging.getLogger(__name__).warning(
            "Each ensemble runs on one GPU, so that its tensors stay there. To use all %d, export with --fuse, "
            "or start a server for each with CUDA_VISIBLE_DEVICES.",
            cards,
        )


def _gpu_steps_that_share_tensors(configs: Mapping[str, ConfigMessage]) -> list[set[str]]:
    """Ensembles that have a step in common count as one."""
    on_gpu = {name for name, config in configs.items() if CUDA_POOL_PARAMETER in config.parameters}
    groups: list[set[str]] = []
    for config in configs.values():
        if steps := on_gpu & {step.model_name for step in config.ensemble_scheduling.step}:
            joined = steps.union(*(group for group in groups if group & steps))
            groups = [group for group in groups if not group & steps] + [joined]
    return groups
