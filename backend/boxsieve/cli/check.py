"""`boxsieve check`: show versions and devices, and compare each GPU's results with the CPU's."""

import argparse
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import boxsieve
from boxsieve.bench import inputs
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.cuda.compiler import load_nvrtc
from boxsieve.cuda.spaces import CudaSpace, device_space
from boxsieve.steps.canvas import Canvas, CanvasPlacement
from boxsieve.steps.finish.mask_edges import CpuTracer, GpuTrace
from boxsieve.steps.finish.mask_taps import photo_taps
from boxsieve.steps.instance_gpu import InstanceGpu
from boxsieve.steps.normalizer import Normalizer, ScaledPhoto
from boxsieve.tensorrt.driver import driver_cuda_version
from boxsieve.tensorrt.library import import_tensorrt, name_and_version

_PACKAGES = ("numpy", "numba", "cupy", "torch", "tensorrt", "tensorrt_rtx", "onnxruntime", "pytriton", "tritonclient")
GPU_ERRORS = (RuntimeError, ImportError, OSError)  # ours and CuPy's, and those of libraries that do not load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no usable GPU")


def run(arguments: argparse.Namespace) -> int:
    print(f"boxsieve {boxsieve.__version__}, Python {platform.python_version()}, {platform.platform()}")
    distributions = importlib.metadata.packages_distributions()
    for package in _PACKAGES:
        found = [f"{name} {importlib.metadata.version(name)}" for name in sorted(set(distributions.get(package, ())))]
        print(f"  {', '.join(found) or f'{package}: not installed'}", flush=True)
    _show_tensorrt()
    _check_cpu()
    try:
        gpus = find_gpus()
    except GPU_ERRORS as error:
        if arguments.require_gpu:
            raise BoxsieveError(f"no usable GPU: {error}") from error
        print(f"No usable GPU, so operators run on the CPU: {error}")
        return 0
    mismatches = 0
    for index, description in enumerate(gpus):
        print(f"GPU {index}: {description}", flush=True)
        space = device_space(index)
        for name, same in _verdicts(space):
            print(f"  {name}: {'same as the CPU' if same else 'DIFFERS from the CPU'}", flush=True)
            mismatches += not same
    if mismatches:
        raise BoxsieveError(f"{mismatches} of the GPU's results differ from the CPU's")
    return 0


def find_gpus() -> list[str]:
    """Describe each GPU, or raise if there is none."""
    driver, driver_minor = driver_cuda_version()
    cuda = import_extra("cupy", f"cuda{min(driver, 13)}").cuda
    if (needed := cuda.driver.get_build_version() // 1000) > driver:
        raise BoxsieveError(
            f"the NVIDIA driver is too old: it runs CUDA {driver}.{driver_minor}, and this CuPy needs {needed}. "
            "Update it, or install boxsieve's extras that end in cuda12 into a new environment"
        )
    gpus = [cuda.runtime.getDeviceProperties(index) for index in range(cuda.runtime.getDeviceCount())]
    major, minor = load_nvrtc().getVersion()
    return [
        f"{gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}, {gpu['totalGlobalMem'] / 2**30:.0f} GiB, "
        f"driver for CUDA {driver}.{driver_minor}, NVRTC {major}.{minor}"
        for gpu in gpus
    ]


def _show_tensorrt() -> None:
    try:
        print(f"Plans are built and run by {name_and_version(import_tensorrt())}", flush=True)
    except BoxsieveError as error:
        print(f"Plans cannot be built or run: {error}", flush=True)


def _check_cpu() -> None:
    boxes = np.array([[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]], np.float32)
    kept = boxsieve.nms(boxes, np.array([0.9, 0.8, 0.7], np.float32), 0.5).tolist()
    if kept != [0, 2]:
        raise BoxsieveError(f"the CPU engine is wrong: expected it to keep boxes [0, 2], got {kept}")
    print("CPU: works", flush=True)


def _verdicts(space: CudaSpace) -> Iterator[tuple[str, bool]]:
    for name, function, call in _comparisons():
        yield name, _same_on_both(space, function, call)
    canvas, gpu = Canvas(48, 320, mean=(0.4, 0.5, 0.6)), InstanceGpu(space.device.index)
    photo = ScaledPhoto(
        np.random.default_rng(0).integers(256, size=(40, 300, 4), dtype=np.uint8), CanvasPlacement(3, 5, 300, 40)
    )
    (on_cpu,), (on_gpu,) = (Normalizer(canvas, side).normalize([[photo]]) for side in (None, gpu))
    fetched = gpu.fetch_all([on_gpu[:, :1], on_gpu[:, 1:]])
    gpu.device.synchronize()
    yield "photo values", on_cpu.tobytes() == b"".join(each.tobytes() for each in fetched)
    yield "masks", _same_mask_edges(gpu)


def _same_mask_edges(gpu: InstanceGpu) -> bool:
    random = np.random.default_rng(0)
    prototypes, coefficients = (random.standard_normal(shape, np.float32) for shape in ((32, 40, 40), (2, 32)))
    arrays = prototypes, coefficients, np.array([[0, 0, 300, 200], [20.5, 30.5, 170, 90]], np.float32)
    taps = photo_taps((300, 200), (0, 26 / 160), (1, 107 / 160), (40, 40))
    trace = GpuTrace(gpu, [each[None] for each in (*arrays, np.array([2], np.int32))], 0, taps)
    gpu.device.synchronize()
    return all(map(np.array_equal, CpuTracer().edges(arrays, taps, lambda _: None), trace.edges(2, lambda _: None)))


def _comparisons() -> Iterator[tuple[str, Callable[..., Any], dict[str, Any]]]:
    """Between them these calls run every kernel that computes, on the benchmark's inputs."""
    box_head, soft = inputs.roi_head(2, 0), {"soft_nms_enabled": True, "soft_nms_method": "gaussian"}
    rotated = inputs.rotated_list(1, 0)
    rotated_head = {"scores": np.tile(rotated["scores"][:400, None], 3), "boxes": np.tile(rotated["boxes"][:400], 3)}
    turning = {"iou_threshold": 0.5, "unit": "degrees", "clockwise": False}
    crowd = {**inputs.crowd(1, 0), "max_output_boxes_per_class": 30_000, "iou_threshold": 0.5}
    yield "proposals", boxsieve.generate_proposals, {**inputs.rpn(2, 0), "nms_thresh": 0.7}
    yield "adaptive proposals", boxsieve.generate_proposals, {**inputs.rpn(2, 0), "nms_thresh": 0.7, "eta": 0.999}
    yield "pyramid proposals", boxsieve.padded.generate_fpn_proposals, inputs.fpn(2, 0)
    yield "box decoding", boxsieve.bbox_transform, inputs.roi_deltas(2, 0)
    yield "box head", boxsieve.box_with_nms_limit, box_head
    yield "soft-NMS", boxsieve.padded.box_with_nms_limit, {**box_head, **soft}
    yield "dense head", boxsieve.efficient_nms, {**inputs.dense(1, 0), "score_threshold": 0.001}
    yield "YOLO head", boxsieve.yolo_nms, inputs.dense_yolo(1, 0)
    yield "crowd", boxsieve.onnx_nms, crowd
    yield "rotated boxes", boxsieve.nms_rotated, {**rotated, **turning}
    yield "rotated box head", boxsieve.box_with_nms_limit, {**rotated_head, "rotated": True}
    yield "rotated soft-NMS", boxsieve.box_with_nms_limit, {**rotated_head, "rotated": True, **soft}


def _same_on_both(space: CudaSpace, function: Callable[..., Any], call: dict[str, Any]) -> bool:
    def upload(value: Any) -> Any:
        if isinstance(value, list):
            return [upload(level) for level in value]
        return space.adopt(value) if isinstance(value, np.ndarray) else value

    results = function(**call), function(**{name: upload(value) for name, value in call.items()})
    on_cpu, on_gpu = (result if isinstance(result, tuple) else (result,) for result in results)
    return [(array.shape, array.tobytes()) for array in on_cpu] == [
        (array.shape, space.to_numpy(array).tobytes()) for array in on_gpu
    ]
