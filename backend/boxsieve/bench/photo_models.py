"""The photos, their baseline and the models of the benchmarks of whole requests."""

import io
import shutil
from collections.abc import Sequence
from dataclasses import replace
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
from boxsieve.photos.reading import decode_photo, open_photo

FUSED, ENSEMBLE, BY_HAND = SERVED_FORMS = "fused", "ensemble", "by_hand"
SCORE_THRESHOLD, IOU_THRESHOLD, MAX_DETECTIONS = 0.25, 0.45, 300
OPTIONS = Options(
    num_classes=80, score_threshold=SCORE_THRESHOLD, iou_threshold=IOU_THRESHOLD, max_detections=MAX_DETECTIONS
)
SIDE, _GREY = 640, (114, 114, 114)
_FULL_HD = (1920, 1080)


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


def write_free_head_models(folder: Path) -> list[Path]:
    return _write_contenders(folder, write_free_head(folder / "head.onnx"), OPTIONS, "Yolo")


def write_yolox_models(folder: Path, graph: Path) -> list[Path]:
    return _write_contenders(folder, graph, replace(OPTIONS, num_classes=None, layout="yolox"), "Yolox")


def write_yolox_for_ultralytics(graph: Path, path: Path) -> Path:
    """Give the network Ultralytics' ends, RGB from 0 to 1 and a decoded [1,4+C,B], so that `predict` runs it."""
    model, before, after = onnx.load(graph), NodeList("to_yolox"), NodeList("from_yolox")
    (images,), (rows,) = model.graph.input, model.graph.output
    _, height, width = Tensor.declared_by(images).dims
    count, columns = Tensor.declared_by(rows).dims
    before.add(
        "Mul", before.add("Gather", "rgb", before.integers([2, 1, 0]), axis=1), before.floats(255), output=images.name
    )
    cells = yolox_cells(height, width)
    centres = after.add("Add", after.columns(rows.name, 0, 2), after.floats(cells[:, :2]))
    boxes = after.add("Concat", centres, after.add("Exp", after.columns(rows.name, 2, 4)), axis=2)
    scores = after.add("Mul", after.columns(rows.name, 4, 5), after.columns(rows.name, 5, columns))
    decoded = after.add("Concat", after.add("Mul", boxes, after.floats(cells[:, 2:])), scores, axis=2)
    after.add("Transpose", decoded, perm=[0, 2, 1], output="output0")
    ends = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in {"rgb": (1, 3, height, width), "output0": (1, columns - 1, count)}.items()
    ]
    nodes = [*before.nodes, *model.graph.node, *after.nodes]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "yolox", ends[0], ends[1], model.graph.initializer))
    names = {index: str(index) for index in range(columns - 5)}
    metadata = {"task": "detect", "stride": 32, "batch": 1, "imgsz": [height, width], "names": names}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def yolox_cells(height: int, width: int) -> np.ndarray:
    """Return each row's x, y and stride."""
    cells = [(x, y, stride) for stride in (8, 16, 32) for y, x in np.ndindex(height // stride, width // stride)]
    return np.array(cells, np.float32)


def _write_contenders(folder: Path, graph: Path, options: Options, recipe: str) -> list[Path]:
    """Export the graph in both forms, and serve `recipe`, a class of `by_hand`, beside them."""
    for name in (FUSED, ENSEMBLE):
        export(str(graph), folder / name, options, name=name, fuse=name == FUSED)
    _write_by_hand(folder / BY_HAND, graph, recipe)
    return [folder / name for name in SERVED_FORMS]


def _write_by_hand(repository: Path, graph: Path, recipe: str) -> None:
    outputs = {"num_detections": ("INT32", [1]), "detection_boxes": ("FP32", [MAX_DETECTIONS, 4])}
    outputs |= {"detection_scores": ("FP32", [MAX_DETECTIONS]), "detection_classes": ("INT32", [MAX_DETECTIONS])}
    config = {
        "name": BY_HAND,
        "backend": "python",
        "max_batch_size": 1,
        "input": [{"name": "image", "data_type": "TYPE_STRING", "dims": [1]}],
        "output": [{"name": name, "data_type": f"TYPE_{kind}", "dims": dims} for name, (kind, dims) in outputs.items()],
        "instance_group": [{"count": INSTANCES, "kind": "KIND_CPU"}],
        "parameters": {"job": recipe},
    }
    version = write_model(repository, config) / "1"
    shutil.copy(Path(__file__).with_name("peer_model.py"), version / "model.py")
    shutil.copy(graph, version / "network.onnx")


def _as_jpeg(photo: Image.Image) -> bytes:
    photo.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
