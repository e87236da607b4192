"""From ONNX graphs to TensorRT plans, with the Python package.

Networks are strongly typed, the only kind in TensorRT 11 and TensorRT-RTX, so a plan's precision is its graph's.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from boxsieve.core import compile_cache
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import link_or_copy, replacing
from boxsieve.tensorrt.driver import has_gpu
from boxsieve.tensorrt.library import import_tensorrt, is_rtx, name_and_version, started_logger
from boxsieve.tensorrt.recipes import CHECKSUM_FILE, GRAPH_FILE, PLAN_FILE, PlanRecipe

_TIMINGS = "tensorrt-timings"


def build_plans(repository: Path, recipes: Sequence[PlanRecipe]) -> None:
    for recipe in recipes:
        write_plan(repository, recipe, built_plan(repository, recipe))


def write_plan(repository: Path, recipe: PlanRecipe, plan: memoryview) -> None:
    """It takes the place of an earlier one in one step."""
    path = repository / recipe.folder / PLAN_FILE
    for each in (repository / folder / PLAN_FILE for folder in recipe.folders):
        if each.is_symlink():  # what it leads to is the user's
            each.unlink()
    with replacing(path) as new:
        new.write_bytes(plan)
    with replacing(path.with_name(CHECKSUM_FILE)) as new:
        new.write_text(f"{hashlib.sha256(plan).hexdigest()}  -\n", encoding="ascii")  # as sha256sum prints it
    for folder in recipe.copies:
        (repository / folder).mkdir(parents=True, exist_ok=True)
        with replacing(repository / folder / PLAN_FILE) as new:
            new.unlink(missing_ok=True)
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


def built_plan(repository: Path, recipe: PlanRecipe) -> memoryview:
    tensorrt = import_tensorrt()
    with parsed(tensorrt, repository, recipe.folder) as (builder, network):
        config = builder.create_builder_config()
        if is_rtx(tensorrt) and has_gpu():  # its default needs no GPU, but leaves out Turing
            config.num_compute_capabilities = 1
            config.set_compute_capability(tensorrt.ComputeCapability.CURRENT, 0)
        if dynamic := [each for each in map(network.get_input, range(network.num_inputs)) if -1 in each.shape]:
            profile = builder.create_optimization_profile()
            for each in dynamic:
                one_image = [(1, *tuple(each.shape)[1:])] * 3  # as trtexec takes a batch axis that it has no range for
                shapes = recipe.profile(each.name) if each.name in recipe.dynamic_inputs else one_image
                profile.set_shape(each.name, *shapes)
            config.add_optimization_profile(profile)
        # TensorRT-RTX times no kernels while it builds, and ignores a cache.
        with contextlib.nullcontext() if is_rtx(tensorrt) else _remembering_timings(tensorrt, config):
            plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BoxsieveError(
            f"{name_and_version(tensorrt)} cannot build {recipe.folder}/{PLAN_FILE}: its log above gives the cause"
        )
    return memoryview(plan)


@contextlib.contextmanager
def _remembering_timings(tensorrt: ModuleType, config: Any) -> Iterator[None]:
    """Most of a build is spent timing kernels. The timings hold for the same layers with other weights."""
    library = name_and_version(tensorrt)
    timings = config.create_timing_cache(compile_cache.recall(_TIMINGS, library) or b"")
    if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):  # they are another card's
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, ignore_mismatch=False)
    yield
    compile_cache.remember(_TIMINGS, library, bytes(timings.serialize()))
