"""What an export's ensembles need and their stored configs may lack, be they of an earlier release or edited."""

from collections.abc import Mapping

from boxsieve.launcher.repositories import ConfigMessage
from boxsieve.steps.model_config import CLASS_NAMES, ONWARD
from boxsieve.steps.tensors import SERVED


def repair_ensembles(configs: Mapping[str, ConfigMessage]) -> None:
    for name, ensemble in configs.items():
        for step in ensemble.ensemble_scheduling.step:
            model = configs.get(step.model_name)
            # Any other model may serve many ensembles, and clients of its own.
            if model and model.backend == "boxsieve" and step.model_name.startswith(f"{name.removesuffix('_tensor')}_"):
                _part_outputs_from_inputs(ensemble, step, model)
                if CLASS_NAMES in ensemble.parameters and step.model_name.startswith(f"{name}_") and _detects(model):
                    model.parameters[CLASS_NAMES].CopyFrom(ensemble.parameters[CLASS_NAMES])


def _detects(model: ConfigMessage) -> bool:
    """Such a step looks up the names in a request, and clients label its answer by the ensemble's."""
    operator = model.parameters.get("operator")
    is_operator = operator is not None and operator.string_value in SERVED
    return is_operator and any(output.name == "detection_classes" for output in model.output)


def _part_outputs_from_inputs(ensemble: ConfigMessage, step: ConfigMessage, model: ConfigMessage) -> None:
    """Let later steps read a second tensor, where they read one that clients get too. See `ONWARD`."""
    public, declared = {each.name for each in ensemble.output}, {each.name: each for each in model.output}
    for output, tensor in sorted(step.output_map.items()):
        maps = [each.input_map for each in ensemble.ensemble_scheduling.step]
        readers = [(inputs, key) for inputs in maps for key in inputs if inputs[key] == tensor]
        if tensor in public and readers and output in declared:
            step.output_map[output + ONWARD] = tensor + ONWARD
            for inputs, key in readers:
                inputs[key] = tensor + ONWARD
            if output + ONWARD not in declared:
                model.output.append(declared[output])
                model.output[-1].name += ONWARD
