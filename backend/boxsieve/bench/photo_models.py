"""The models and photos of the whole-request benchmark. The network is a YOLO head that costs nothing."""

import io
import shutil
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import onnx
from PIL import Image

from boxsieve.bench import inputs
from boxsieve.configs.config_text import write_model
from boxsieve.configs.scheduling import INSTANCES
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.export import export
from boxsieve.detectors.graphs import NodeList, Tensor
from boxsieve.detectors.options import Options
from boxsieve.steps.photos import decode_photo, open_photo

FUSED, ENSEMBLE, BY_HAND, SERVED_BASELINE = "fused", "ensemble", "by_hand", "served_baseline"
SIDE, _GREY, _FULL_HD = 640, (114, 114, 114), (1920, 1080)
OPTIONS = Options(num_classes=80, score_threshold=0.25, iou_threshold=0.45, max_detections=300)


def photo_sets(paths: Sequence[Path]) -> dict[str, list[bytes]]:
    """Return the photos as they are, and enlarged to 1080p. Without any, take scikit-image's as JPEG."""
    if paths:
        given = [path.read_bytes() for path in paths]
    else:
        samples = import_extra("skimage.data", "bench")
        given = [_as_jpeg(Image.fromarray(load())) for load in (samples.astronaut, samples.coffee, samples.chelsea)]
    try:
        names = list(map(str, paths)) or ["a sample"] * len(given)
        photos = [decode_photo(open_photo(io.BytesIO(x), name), name) for x, name in zip(given, names, strict=True)]
    except ValueError as error:
        raise BoxsieveError(f"--photos: {error}") from error
    return {"photos": given, "1080p": [_as_jpeg(photo.resize(_FULL_HD)) for photo in photos]}


def prepare_in_process(encoded: bytes) -> tuple[np.ndarray, float, tuple[int, int], tuple[int, int]]:
    """The baseline: OpenCV's decode, resize and border, then NumPy's float32 planes.

    Also returns the scale, the left and top borders, and the photo's width and height.
    """
    photo = np.asarray(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR))
    size, scale = (photo.shape[1], photo.shape[0]), SIDE / max(photo.shape[:2])
    width, height = (max(round(side * scale), 1) for side in size)
    if (width, height) != size:
        photo = cv2.resize(photo, (width, height), interpolation=cv2.INTER_LINEAR)
    left, top = (SIDE - width) // 2, (SIDE - height) // 2
    canvas = cv2.copyMakeBorder(
        photo, top, SIDE - height - top, left, SIDE - width - left, cv2.BORDER_CONSTANT, value=_GREY
    )
    planes = np.ascontiguousarray(canvas[..., ::-1].transpose(2, 0, 1), np.float32)
    planes /= 255
    return planes[None], scale, (left, top), size


def write_free_head(path: Path) -> Path:
    """Write a graph from [N,3,640,640] to the `dense` workload's [N,84,8400], whatever the pixels."""
    nodes, prediction = NodeList("free"), inputs.dense_yolo(1, 0)["prediction"]
    pixel = nodes.add("Slice", "images", *map(nodes.integers, ([0, 0, 0], [1, 1, 1], [1, 2, 3])))
    zero, values = (
        nodes.add("Constant", value=onnx.numpy_helper.from_array(x)) for x in (np.zeros((), np.float32), prediction)
    )
    nodes.add(
        "Add", nodes.add("Mul", nodes.add("Reshape", pixel, nodes.integers([-1, 1, 1])), zero), values, output="output0"
    )
    ends = (
        Tensor("images", prediction.dtype, (3, SIDE, SIDE)),
        Tensor("output0", prediction.dtype, prediction.shape[1:]),
    )
    graph = onnx.helper.make_graph(nodes.nodes, "free_head", [ends[0].declaration()], [ends[1].declaration()])
    onnx.save(onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]), path)
    return path


def write_repositories(folder: Path) -> list[Path]:
    """Export the head in both forms, and beside them write the model that people write by hand, and the baseline."""
    head = write_free_head(folder / "head.onnx")
    for name in (FUSED, ENSEMBLE):
        export(str(head), folder / name, OPTIONS, name=name, fuse=name == FUSED)
    rows = OPTIONS.max_detections
    outputs = {"num_detections": ("INT32", [1]), "detection_boxes": ("FP32", [rows, 4])}
    outputs |= {"detection_scores": ("FP32", [rows]), "detection_classes": ("INT32", [rows])}
    config = {
        "name": BY_HAND,
        "backend": "python",
        "max_batch_size": 1,
        "input": [{"name": "image", "data_type": "TYPE_STRING", "dims": [1]}],
        "output": [{"name": name, "data_type": f"TYPE_{kind}", "dims": dims} for name, (kind, dims) in outputs.items()],
        "instance_group": [{"count": INSTANCES, "kind": "KIND_CPU"}],
    }
    version = write_model(folder / BY_HAND, config) / "1"
    shutil.copy(Path(__file__).with_name("by_hand_model.py"), version / "model.py")
    shutil.copy(head, version)
    baseline = write_model(folder / BY_HAND, config | {"name": SERVED_BASELINE, "parameters": {"job": "prepare"}})
    shutil.copy(Path(__file__).with_name("baseline_model.py"), baseline / "1" / "model.py")
    return [folder / name for name in (FUSED, ENSEMBLE, BY_HAND)]


def _as_jpeg(photo: Image.Image) -> bytes:
    photo.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
