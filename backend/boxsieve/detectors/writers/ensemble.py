"""A pipeline as two ensembles, and a model for each step."""

from boxsieve.configs.ensemble_queues import fit_cuda_pool
from boxsieve.detectors.pipeline import PREPROCESS, GraphStep, Pipeline, tensors_of
from boxsieve.detectors.runtimes.base import Runtime
from boxsieve.detectors.writers.step_configs import Config, served_tensors, step_configs
from boxsieve.detectors.writers.wiring import Wiring, photo_and_tensor_models, photo_wiring
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.canvas_config import IMAGES, input_canvas_parameters
from boxsieve.steps.full_photos import FULL_PIXELS
from boxsieve.steps.model_config import CLASS_NAMES
from boxsieve.steps.photo_by_photo import DIMS, PHOTO_BY_PHOTO
from boxsieve.steps.pixel_tensors import PIXEL_TENSORS, PIXELS, PLACEMENT


def configs(pipeline: Pipeline, name: str, runtime: Runtime, revision: int) -> list[Config]:
    models, wiring = step_configs(pipeline, name, runtime, revision), photo_wiring(pipeline)
    if pipeline.class_names is not None:  # for the classes that a request names
        models[pipeline.detection_step]["parameters"][CLASS_NAMES] = list(pipeline.class_names)
    if pipeline.canvas.dtype != "uint8":
        _hand_over_pixels(pipeline.canvas, models, wiring, runtime)
    if pipeline.canvas.follows_photo and pipeline.max_batch_size > 1 and not runtime.on_gpu:
        _hand_over_dims(pipeline, models, wiring)
    graphs = [step for step in pipeline.steps if isinstance(step, GraphStep)]
    largest_dims = {models[step.name]["name"]: step.largest_outputs or {} for step in graphs}
    canvas = pipeline.canvas
    largest_dims[models[PREPROCESS]["name"]] = {IMAGES: canvas.shape_at(*canvas.largest_size)}
    return fit_cuda_pool([*photo_and_tensor_models(pipeline, name, models, wiring), *models.values()], largest_dims)


def graph_folders(step: GraphStep, name: str, _: list[Config]) -> list[str]:
    return [f"{name}_{step.name}/1"]


def _hand_over_pixels(canvas: Canvas, models: dict[str, Config], wiring: Wiring, runtime: Runtime) -> None:
    """Edit an ensemble so that a photo leaves its first process as uint8 pixels, and not as a float canvas."""
    # A plan has one input type, and the tensor model's is float: so normalise before it, on its GPU.
    if runtime.on_gpu:
        models[PREPROCESS]["instance_group"] = [models[PREPROCESS]["instance_group"][0] | {"kind": "KIND_GPU"}]
        return
    pixels = served_tensors(PIXEL_TENSORS)
    models[PREPROCESS]["output"] += pixels
    for step, sources in wiring.items():
        if sources.get(IMAGES) == f"{PREPROCESS}.{IMAGES}":
            wiring[step] = {key: x for key, x in sources.items() if key != IMAGES} | tensors_of(
                PREPROCESS, PIXELS, PLACEMENT
            )
            model = models[step]
            model["input"] = [
                each | {"optional": each["name"] in (IMAGES, PIXELS, PLACEMENT) or None}
                for each in model["input"] + pixels
            ]
            model["parameters"] |= input_canvas_parameters(canvas)


def _hand_over_dims(pipeline: Pipeline, models: dict[str, Config], wiring: Wiring) -> None:
    """Edit an ensemble so that a request's photos may differ in size. Triton's own TensorRT backend has no such way."""
    networks = [step.name for step in pipeline.steps if isinstance(step, GraphStep) and not step.attachment]
    free = {
        f"{step}.{each['name']}": (step, each)
        for step in (PREPROCESS, *networks)
        for each in models[step]["output"]
        if -1 in each["dims"]
    }
    free.pop(f"{PREPROCESS}.{FULL_PIXELS}", None)  # its sizes travel with it already
    for reader, sources in wiring.items():
        for key, source in [each for each in sources.items() if each[1] in free]:
            writer, tensor = free[source]
            dims = {
                "name": tensor["name"] + DIMS,
                "data_type": "TYPE_INT32",
                "dims": [len(tensor["dims"])],
            }
            if dims not in models[writer]["output"]:
                models[writer]["output"].append(dims)
            models[reader]["input"].append(dims | {"name": key + DIMS, "optional": True})
            sources[key + DIMS] = source + DIMS
            for step in (reader, writer):
                models[step]["parameters"] = {**models[step]["parameters"], PHOTO_BY_PHOTO: True}
