"""The parts of the GPU report, the most telling first."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    name: str
    title: str
    seconds: float  # its time limit
    command: tuple[str, ...]
    modules: tuple[str, ...]  # that it needs, as "a", "a or b" or "a<2"
    proof: str  # a pattern that its output has only if it did its work
    variables: Mapping[str, str] = {}


_ENGINE = ("numpy", "numba", "cupy", "cuda.pathfinder")
_TESTS = (*_ENGINE, "pytest")
_PEERS = ("torch", "torchvision", "onnx", "onnxruntime")
_BENCH = (*_ENGINE, *_PEERS, "cv2", "matplotlib", "tqdm")
_TRITON = ("pytriton", "tritonclient.grpc")
# Under NumPy 2, a BYTES input such as a photo kills a model's process in Triton 2.51.
_PHOTOS = ("numpy<2", "torch", "onnx", "onnxruntime", "PIL", "cv2", "nanoarrow", "skimage", "tqdm")
_EXPORT = ("tensorrt or tensorrt_rtx", "transformers", "timm", "onnxscript", "tritonclient.grpc")
_PASSED = r"\b\d+ passed\b"  # pytest also succeeds when every test skips
_PYTEST = ("python", "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider")
_KERNELS = tuple(f"cuda/test_{name}.py" for name in ("random_jobs", "sizes", "untrusted_values"))
_FIND_GPUS = "import sys; sys.tracebacklimit = 0; from boxsieve.cli.check import find_gpus; print(*find_gpus())"

# It always runs, since without a GPU the others would fail for one reason.
GATE = Part("gpu", "A usable GPU", 60, ("python", "-c", _FIND_GPUS), _ENGINE, r"\bsm_\d+")


def parts(out: Path) -> list[Part]:
    def bench(name: str, *words: str) -> tuple[str, ...]:
        return "boxsieve", "bench", "--device", "cuda", *words, "--json", str(out / f"{name}.json")

    targets = bench("targets", "--groups", "workloads", "--only", "rpn", "roi_head", "dense", "--batch", "1", "8")
    live, plans = (_tests("gpu", f"cuda/test_{name}.py") for name in ("live_triton", "plans_on_a_device"))
    on_hardware = _tests("not emulated", "cuda/test_instance_gpu.py", "cuda/test_on_hardware.py")
    memory = ("python", "-m", "tests.cuda.instance_memory")
    built = _tests("not detr", "detectors/test_real_plans.py")  # DETR's weights are a download
    return [
        Part("hardware", "Hardware", 30, ("nvidia-smi",), (), "Driver Version"),
        Part("check", "Results against the CPU", 180, ("boxsieve", "check", "--require-gpu"), _ENGINE, "same as the"),
        Part("targets", "The operators beside their targets", 180, targets, _BENCH, "Targets on an H100"),
        Part("streams", "Streams, graphs and copies", 120, on_hardware, (*_TESTS, "torch"), _PASSED),
        Part("tensors", "Triton with GPU tensors", 180, live, (*_TESTS, *_TRITON), _PASSED),
        Part(
            "serving",
            "Fused against ensemble, and beside its target",
            420,
            bench("serving", "--serving", "--seconds", "1"),
            (*_ENGINE, *_TRITON, *_PHOTOS, "matplotlib"),
            "Targets on an H100",
        ),
        Part("memory", "GPU memory of one model instance", 120, memory, (*_TESTS, *_TRITON), "at batch 32"),
        Part("kernels", "Random jobs, sizes and untrusted values", 240, _tests("gpu", *_KERNELS), _TESTS, _PASSED),
        Part("plans", "Plans, fused models and ensembles", 420, plans, (*_TESTS, *_TRITON, *_PHOTOS), _PASSED),
        *map(_sanitized, ("memcheck", "racecheck", "initcheck")),
        Part("tensorrt", "Every kind of graph, built and run", 1800, built, (*_TESTS, *_PEERS, *_EXPORT), _PASSED),
        Part("operators", "Every operator's tests", 420, _tests("gpu", "ops"), (*_TESTS, *_PEERS), _PASSED),
        Part("speed", "Speed on every input", 540, bench("bench"), _BENCH, "Every answer equals"),
        Part(
            "triton",
            "The backend's tests",
            540,
            _tests("", "serving"),
            (*_TESTS, *_TRITON, *_PEERS, "numpy<2"),
            _PASSED,
        ),
    ]


def _tests(keywords: str, *paths: str) -> tuple[str, ...]:
    return *_PYTEST, "-k", keywords, *(f"tests/{path}" for path in paths)


def _sanitized(tool: str) -> Part:
    # Libraries probe the driver with calls that may fail, and CuPy raises the errors that matter.
    sanitizer = ("compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no")
    command, variables = (*sanitizer, *_tests("gpu and not more_tiles", *_KERNELS)), {"BOXSIEVE_TEST_WITHOUT_POOL": "1"}
    return Part(tool, f"compute-sanitizer {tool}", 480, command, _TESTS, _PASSED, variables)
