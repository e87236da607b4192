"""How two revisions of a detector fit into one Triton, whose versions of a model must all share one config.

Each model of a revision loads under a private name, such as `yolo_nms@a`, and those of the next revision as `@b`. So
does each ensemble that runs one of them. Every public name is an ensemble over private ones: Triton replaces it in one
step, and a request that has entered it stays within one revision.
"""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from boxsieve.launcher.repositories import ConfigMessage, mentions, read_config, with_their_steps

SLOTS = "ab"  # Triton keeps a record of each name that it has loaded, so names are used again
_MARK = "@"


class ShownModel(NamedTuple):
    files: Path  # a model's folder
    config: ConfigMessage | None = None  # in place of the one there

    @property
    def steps(self) -> list[str]:
        if self.config is None and not mentions(self.files, "ensemble_scheduling"):
            return []
        return [step.model_name for step in (self.config or read_config(self.files)).ensemble_scheduling.step]


def with_private_names(models: Mapping[str, ShownModel], slots: Mapping[str, tuple[str, str]]) -> dict[str, ShownModel]:
    """`slots` gives each model of a revision its detector's name and one of `SLOTS`. Other models may run those."""
    folders, private = {name: model.files for name, model in models.items()}, {}
    for name in models:
        if used := {slots[each] for each in with_their_steps([name], folders) if each in slots}:
            private[name] = name + _MARK + "".join(slot for _, slot in sorted(used))
    shown = dict(models)
    for name, private_name in private.items():
        files, config = models[name]
        config = copy.deepcopy(config or read_config(files, whole=True))
        for step in config.ensemble_scheduling.step:
            step.model_name = private.get(step.model_name, step.model_name)
        public = copy.deepcopy(config) if config.ensemble_scheduling.step else _forwarding(config, private_name)
        public.name, config.name = name, private_name
        shown |= {name: ShownModel(files, public), private_name: ShownModel(files, config)}
        if {each.name for each in config.input} & {each.name for each in config.output}:
            del shown[name]  # an ensemble cannot tell the two apart, so this one serves only as a step
    return shown


def public_name(name: str) -> str:
    return re.sub(rf"{_MARK}[{SLOTS}]+$", "", name)


def _forwarding(config: ConfigMessage, private_name: str) -> ConfigMessage:
    """Return an ensemble that looks to clients as the model does, and has that as its one step."""
    ensemble = type(config)(platform="ensemble", max_batch_size=config.max_batch_size, parameters=config.parameters)
    step = ensemble.ensemble_scheduling.step.add(model_name=private_name, model_version=-1)
    for each in config.input:
        ensemble.input.add(name=each.name, data_type=each.data_type, dims=each.dims, optional=each.optional)
        step.input_map[each.name] = each.name
    for each in config.output:
        ensemble.output.add(name=each.name, data_type=each.data_type, dims=each.dims)
        step.output_map[each.name] = each.name
    return ensemble
