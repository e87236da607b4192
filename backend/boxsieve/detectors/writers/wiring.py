"""Which tensor goes where in the photo model and its tensor model, in the form of an ensemble's config."""

from collections.abc import Mapping

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.pipeline import PREPROCESS, FinishStep, ModelOutput, Pipeline, tensors_of
from boxsieve.detectors.writers.step_configs import Config
from boxsieve.steps import preprocess
from boxsieve.steps.finish.base import SIZE, TRANSFORM
from boxsieve.steps.model_config import ATTACHED, REVISION

Wiring = dict[str, dict[str, str]]  # each step's sources


def photo_wiring(pipeline: Pipeline) -> Wiring:
    wiring = {PREPROCESS: {preprocess.INPUT: preprocess.INPUT}, **_tensor_model_wiring(pipeline)}
    wiring[pipeline.detection_step] |= tensors_of(PREPROCESS, TRANSFORM, *([SIZE] if pipeline.clips_boxes else []))
    for step in pipeline.steps:
        if isinstance(step, FinishStep):
            wiring[step.name] |= tensors_of(PREPROCESS, TRANSFORM, SIZE)
    return wiring


def photo_and_tensor_models(
    pipeline: Pipeline, name: str, models: Mapping[str, Config], wiring: Wiring
) -> list[Config]:
    """`wiring` is the photo model's."""
    if REVISION in (*pipeline.outputs, *pipeline.tensor_model_outputs, *pipeline.tensor_model_inputs):
        raise BoxsieveError(f"the graph has a tensor called {REVISION}, as an output of every export is: rename it")
    revision = {REVISION: ModelOutput(f"{pipeline.detection_step}.{REVISION}")}
    photo = _joined(name, models, wiring, {preprocess.INPUT: preprocess.INPUT}, {**pipeline.outputs, **revision})
    tensor_model = _joined(
        f"{name}_tensor",
        models,
        _tensor_model_wiring(pipeline),
        pipeline.tensor_model_inputs,
        {**pipeline.tensor_model_outputs, **revision},
    )
    parameters = {REVISION: models[pipeline.detection_step]["parameters"][REVISION]}
    if pipeline.class_names is not None:
        parameters["class_names"] = list(pipeline.class_names)
    attached = {x.name: {"class_names": x.class_names, "for_classes": x.for_classes} for _, x in pipeline.attached}
    return [
        photo | {"parameters": parameters | ({ATTACHED: attached} if attached else {})},
        tensor_model | {"parameters": parameters},
    ]


def _tensor_model_wiring(pipeline: Pipeline) -> Wiring:
    return {step.name: dict(step.sources) for step in pipeline.steps}


def _joined(
    name: str,
    models: Mapping[str, Config],
    wiring: Wiring,
    inputs: Mapping[str, str],
    typed_outputs: Mapping[str, ModelOutput],
) -> Config:
    """Steps and tensors that lead to none of the outputs are left out."""
    outputs = {public: output.source for public, output in typed_outputs.items()}
    tensors = {f"{step}.{each['name']}": each for step, model in models.items() for each in model["output"]}
    for step, sources in wiring.items():  # a client may send any size that the reader takes
        for each in models[step]["input"]:
            if sources.get(each["name"]) in inputs.values():
                tensors[sources[each["name"]]] = {key: each[key] for key in ("name", "data_type", "dims")}
    public_names = {source: public for public, source in (*inputs.items(), *outputs.items())}

    steps, needed = [], set(outputs.values())
    for step, sources in reversed(list(wiring.items())):
        results = tensors_of(step, *(each["name"] for each in models[step]["output"]))
        if output_map := {key: public_names.get(each, each) for key, each in results.items() if each in needed}:
            needed.update(sources.values())
            input_map = {key: public_names.get(each, each) for key, each in sources.items()}
            steps.append(
                {
                    "model_name": models[step]["name"],
                    "model_version": -1,
                    "input_map": input_map,
                    "output_map": output_map,
                }
            )
    return {
        "name": name,
        "platform": "ensemble",
        "max_batch_size": models[PREPROCESS]["max_batch_size"],
        "input": [tensors[source] | {"name": public} for public, source in inputs.items()],
        "output": [tensors[source] | {"name": public} for public, source in outputs.items()],
        "ensemble_scheduling": {"step": steps[::-1]},
    }
