"""From ONNX graphs to TensorRT plans, with the Python package.

Networks are strongly typed, the only kind in TensorRT 11 and TensorRT-RTX, so a plan's precision is its graph's.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import link_or_copy
from boxsieve.tensorrt.driver import has_gpu
from boxsieve.tensorrt.library import import_tensorrt, is_rtx, name_and_version, started_logger
from boxsieve.tensorrt.recipes import GRAPH_FILE, PLAN_FILE, PlanRecipe
from boxsieve.tensorrt.script import build_script

__all__ = ["GRAPH_FILE", "PLAN_FILE", "PlanRecipe", "build_plans", "build_script", "import_tensorrt", "parsed"]


def build_plans(repository: Path, recipes: Sequence[PlanRecipe]) -> None:
    """Each plan takes the place of an earlier one in one step."""
    tensorrt = import_tensorrt()
    for recipe in recipes:
        plan, path = _build(tensorrt, repository, recipe), repository / recipe.folder / PLAN_FILE
        with _replacing(path) as new:
            new.write_bytes(plan)
        for folder in recipe.copies:
            with _replacing(repository / folder / PLAN_FILE) as new:
                link_or_copy(path, new)


@contextlib.contextmanager
def parsed(tensorrt: ModuleType, repository: Path, folder: str) -> Iterator[tuple[Any, Any]]:
    """Yield a builder and the network of a folder's graph. The parser owns the weights, so build inside the block."""
    logger = started_logger(tensorrt)
    try:
        builder = tensorrt.Builder(logger)
    except (TypeError, RuntimeError) as error:  # the bindings raise TypeError when CUDA does not start
        raise BoxsieveError(
            f"{name_and_version(tensorrt)} cannot start ({error}): without a GPU here, export with --no-build"
        ) from error
    graph = repository / folder / GRAPH_FILE
    if not graph.is_file():
        raise BoxsieveError(f"{graph} is missing: export the detector again")
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        causes = "; ".join(" ".join(str(parser.get_error(index)).split()) for index in range(parser.num_errors))
        if "RoiAlign" in causes and not has_gpu():  # the parser itself says that a plugin is missing
            causes = f"RoiAlign builds only with a GPU, so export with --no-build and build on one ({causes})"
        raise BoxsieveError(
            f"{name_and_version(tensorrt)} cannot read {folder}/{GRAPH_FILE}: {causes or 'see its log above'}"
        )
    yield builder, network


def _build(tensorrt: ModuleType, repository: Path, recipe: PlanRecipe) -> Any:
    with parsed(tensorrt, repository, recipe.folder) as (builder, network):
        config = builder.create_builder_config()
        if is_rtx(tensorrt) and has_gpu():  # its default needs no GPU, but leaves out Turing
            config.num_compute_capabilities = 1
            config.set_compute_capability(tensorrt.ComputeCapability.CURRENT, 0)
        if recipe.dynamic_inputs:
            profile = builder.create_optimization_profile()
            for name in recipe.dynamic_inputs:
                profile.set_shape(name, *recipe.profile(name))
            config.add_optimization_profile(profile)
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BoxsieveError(
            f"{name_and_version(tensorrt)} cannot build {recipe.folder}/{PLAN_FILE}: its log above gives the cause"
        )
    return plan


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        yield new
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
