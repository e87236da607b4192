"""From ONNX graphs to TensorRT plans, with the `tensorrt` package or as a script of `trtexec` commands.

Both ways build strongly typed networks, the only kind in TensorRT 11, so a plan's precision is its graph's.
"""

import importlib
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from boxsieve.core.errors import BoxsieveError

GRAPH_FILE = "model.onnx"
PLAN_FILE = "model.plan"  # the name that Triton's TensorRT backend looks for

_SCRIPT_HEAD = f"""\
#!/bin/sh
# Builds the TensorRT plans that are missing. A plan loads only in the TensorRT version that built it,
# so run this where Triton runs, and delete the plans after an upgrade. Arguments are passed on to trtexec.
set -eu
cd -- "$(dirname -- "$0")"

trtexec=${{TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}}

build() {{
    folder=$1
    shift
    if [ -s "$folder/{PLAN_FILE}" ]; then
        echo "$folder/{PLAN_FILE} is already built"
        return
    fi
    if ! command -v "$trtexec" >/dev/null; then
        echo "trtexec was not found: run this in NVIDIA's Triton image, or set TRTEXEC to its path" >&2
        exit 1
    fi
    # The plan gets its name last, so that an interrupted build is not taken for a finished one.
    "$trtexec" --onnx="$folder/{GRAPH_FILE}" --saveEngine="$folder/{PLAN_FILE}.partial" \\
        --stronglyTyped --skipInference "$@"
    mv -- "$folder/{PLAN_FILE}.partial" "$folder/{PLAN_FILE}"
}}

"""


class PlanRecipe(NamedTuple):
    folder: str  # holds the graph and receives the plan; relative to the model repository
    dynamic_inputs: Mapping[str, Sequence[tuple[int, ...]]]  # the smallest, usual and largest dims of one image
    max_batch_size: int

    def profile(self, name: str) -> list[tuple[int, ...]]:
        """Return an input's smallest, tuned and largest shape. Kernels are tuned for the full batches of peak load."""
        batches = (1, self.max_batch_size, self.max_batch_size)
        return [(batch, *dims) for batch, dims in zip(batches, self.dynamic_inputs[name], strict=True)]


def import_tensorrt() -> ModuleType:
    try:
        tensorrt = importlib.import_module("tensorrt")
    except ImportError as error:
        raise BoxsieveError(
            f"TensorRT cannot be imported ({error}): pip install tensorrt, in the version that your Triton has; "
            "or pass --no-build and run build_plans.sh where Triton runs; or pass --target cpu"
        ) from error
    if int(tensorrt.__version__.split(".")[0]) < 10:
        raise BoxsieveError(f"expected TensorRT 10 or later, found {tensorrt.__version__}")
    return tensorrt


def build_plans(repository: Path, recipes: Sequence[PlanRecipe]) -> None:
    tensorrt = import_tensorrt()
    logger = tensorrt.Logger(tensorrt.Logger.WARNING)
    tensorrt.init_libnvinfer_plugins(logger, "")  # the parser turns RoiAlign into a plugin
    try:
        builder = tensorrt.Builder(logger)
    except (TypeError, RuntimeError) as error:  # the bindings raise TypeError when CUDA does not start
        raise BoxsieveError(f"TensorRT cannot start ({error}): without a GPU here, pass --no-build") from error

    for recipe in recipes:
        folder = repository / recipe.folder
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = tensorrt.OnnxParser(network, logger)
        if not parser.parse_from_file(str(folder / GRAPH_FILE)):
            causes = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise BoxsieveError(f"TensorRT cannot read {recipe.folder}/{GRAPH_FILE}: {causes}")
        config = builder.create_builder_config()
        if recipe.dynamic_inputs:
            profile = builder.create_optimization_profile()
            for name in recipe.dynamic_inputs:
                profile.set_shape(name, *recipe.profile(name))
            config.add_optimization_profile(profile)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise BoxsieveError(f"TensorRT cannot build {recipe.folder}/{PLAN_FILE}: its log above gives the cause")
        (folder / PLAN_FILE).write_bytes(plan)


def build_script(recipes: Sequence[PlanRecipe]) -> str:
    """Return a shell script, for the root of the model repository, that needs only `trtexec`."""
    commands = [" \\\n    ".join([*map(shlex.quote, _script_words(recipe)), '"$@"']) for recipe in recipes]
    return _SCRIPT_HEAD + "".join(f"build {command}\n" for command in commands)


def _script_words(recipe: PlanRecipe) -> list[str]:
    words = [recipe.folder]
    if recipe.dynamic_inputs:
        for index, option in enumerate(("--minShapes", "--optShapes", "--maxShapes")):
            shapes = (f"{name}:{'x'.join(map(str, recipe.profile(name)[index]))}" for name in recipe.dynamic_inputs)
            words.append(f"{option}={','.join(shapes)}")
    return words
