"""What ensembles need and their stored configs may lack, be they of an earlier release, edited, or the user's own."""

from collections.abc import Mapping

from boxsieve.launcher.repositories import ConfigMessage
from boxsieve.steps.model_config import ATTACHED, CLASS_NAMES, ONWARD, REVISION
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
    for ensemble in configs.values():
        _describe_as_its_detector(ensemble, configs)


def _describe_as_its_detector(ensemble: ConfigMessage, configs: Mapping[str, ConfigMessage]) -> None:
    """Clients label an answer by the config of its revision. A copy that the user made would stay behind."""
    steps = ensemble.ensemble_scheduling.step
    step = next((each for each in steps if each.output_map.get(REVISION) == REVISION), None)
    if step is None or (detector := configs.get(step.model_name)) is None:
        return
    _describe_as_its_detector(detector, {name: each for name, each in configs.items() if each is not detector})
    inherited = [REVISION]
    if step.output_map.get("detection_classes") == "detection_classes":
        inherited += [name for name in (CLASS_NAMES, ATTACHED) if name not in ensemble.parameters]
    for name in inherited:
        if name in detector.parameters:
            ensemble.parameters[name].CopyFrom(detector.parameters[name])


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
