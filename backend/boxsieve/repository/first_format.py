"""Repositories of format 1, which have no manifests. Each of their detectors is a revision 1."""

import importlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.core.files import MARKER
from boxsieve.repository.manifest import Manifest
from boxsieve.tensorrt.recipes import GRAPH_FILE, PlanRecipe
from boxsieve.tensorrt.script import BUILD_SCRIPT


def manifests(repository: Path, marker: Mapping[str, Any]) -> list[Manifest]:
    """They leave `plans` to `plan_recipes`, which needs an extra."""
    try:
        detectors = marker.get("detectors")
        if detectors is None:  # from a release that wrote one detector to a folder
            models = [name for name in marker["contents"] if name != BUILD_SCRIPT]
            detectors = {marker["ensemble"]: {"target": marker["target"], "models": models}}
        return [
            Manifest(name, 1, each["target"], f"{name}_preprocess" not in each["models"], each["models"], plans=None)
            for name, each in detectors.items()
        ]
    except (LookupError, TypeError, AttributeError) as error:
        raise BoxsieveError(f"{repository / MARKER} does not list its detectors as export does: restore it") from error


def plan_recipes(repository: Path, models: Sequence[str]) -> list[PlanRecipe]:
    """Return one detector's recipes, as they follow from its configs."""
    recipes: dict[str, PlanRecipe] = {}
    for model in models:
        path = repository / model / "config.pbtxt"
        if not path.is_file() or b"tensorrt" not in path.read_bytes():
            continue
        config = _read_config(path)
        for step, folder, inputs in _plan_steps(model, config):
            if step in recipes:  # the photo model and the tensor model share it
                recipes[step] = recipes[step]._replace(copies=(*recipes[step].copies, folder))
                continue
            # For batches of one, a graph's batch axis may be fixed. If it is not, builders take it as 1.
            dynamic = {name: dims for name, dims in inputs.items() if -1 in dims or config.max_batch_size > 1}
            ranges = {
                name: _size_range(repository, folder, name) if -1 in dims else [dims] * 3
                for name, dims in dynamic.items()
            }
            recipes[step] = PlanRecipe(folder, ranges, config.max_batch_size)
    return list(recipes.values())


def _plan_steps(model: str, config: Any) -> Iterator[tuple[str, str, dict[str, tuple[int, ...]]]]:
    """Yield the name, the folder and the inputs' dims of each step that runs a plan."""
    if config.backend == "tensorrt" or config.platform == "tensorrt_plan":
        yield model, f"{model}/1", {each.name: tuple(each.dims) for each in config.input}
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    for step in json.loads(parameters.get("steps", "[]")):
        if parameters[f"{step}.operator"] == "tensorrt":
            inputs = json.loads(parameters[f"{step}.inputs"])
            yield step, f"{model}/1/{step}", {each["name"]: tuple(each["dims"]) for each in inputs}


def _size_range(repository: Path, folder: str, tensor: str) -> list[tuple[int, ...]]:
    """The one fact that format 1 kept only among trtexec's arguments: the smallest, usual and largest free size."""
    script = repository / BUILD_SCRIPT
    arguments = script.read_text(encoding="utf-8", errors="replace").partition(f"build {folder} ")[2]
    shapes = re.findall(rf"[=,]{re.escape(tensor)}:\d+x([\dx]+)", arguments)[:3]
    if len(shapes) < 3:
        raise BoxsieveError(f"{script} no longer gives the sizes that {folder}/{GRAPH_FILE} takes: restore it")
    return [tuple(map(int, shape.split("x"))) for shape in shapes]


def _read_config(path: Path) -> Any:
    config = import_extra("tritonclient.grpc.model_config_pb2", "client").ModelConfig()
    text_format = importlib.import_module("google.protobuf.text_format")
    try:
        return text_format.Parse(path.read_text(encoding="utf-8", errors="replace"), config, allow_unknown_field=True)
    except text_format.ParseError as error:
        raise BoxsieveError(f"cannot read {path}: {error}") from error
