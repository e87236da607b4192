"""Small ONNX graphs shaped like detectors that users bring, each with the right answer.

`python heads.py DIR` writes every graph and a blank photo of the canvas's size. A graph's outputs are the same for
every photo.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

SIZE = 320
ROWS = sum((SIZE // stride) ** 2 for stride in (8, 16, 32))
CLASSES = 3
# x1, y1, x2, y2, score, class. The second overlaps the first by 0.82, the fourth overlaps the third by 0.6.
OBJECTS = np.float32(
    [
        [40, 40, 140, 140, 0.9, 0],
        [50, 40, 150, 140, 0.8, 0],
        [180, 200, 260, 280, 0.7, 2],
        [200, 200, 280, 280, 0.6, 2],
        [20, 220, 60, 300, 0.5, 1],
    ]
)
ALL, KEPT_AT_070, KEPT_AT_045 = OBJECTS, OBJECTS[[0, 2, 3, 4]], OBJECTS[[0, 2, 4]]
THRESHOLDS = "--score-threshold 0.25 --iou-threshold 0.45"
PIXELS = "--resize letterbox --channel-order rgb --pixel-range 1"
ULTRALYTICS = {
    "author": "Ultralytics",
    "task": "detect",
    "stride": "32",
    "imgsz": f"[{SIZE}, {SIZE}]",
    "names": "{0: 'cat', 1: 'dog', 2: 'bird'}",
}


class Case(NamedTuple):
    model: onnx.ModelProto
    flags: str  # of `boxsieve export`
    expected: np.ndarray  # rows as in OBJECTS
    may_refuse: bool = False  # the flags do not say enough, so a clear refusal is right too


def graph(
    outputs: Mapping[str, np.ndarray],
    metadata: Mapping[str, str] | None = None,
    shape: Sequence[int | str] = ("batch", 3, SIZE, SIZE),
) -> onnx.ModelProto:
    """Return a graph that gives `outputs` for each image of its input."""
    constants = {"zero": np.float32(0), "corner": np.int64([0, 0, 0]), "next": np.int64([1, 1, 1])}
    constants["axes"] = np.int64([1, 2, 3])
    nodes = [
        helper.make_node("Slice", ["images", "corner", "next", "axes"], ["pixel"]),
        helper.make_node("Mul", ["pixel", "zero"], ["nothing"]),
    ]
    results = []
    for name, values in outputs.items():
        constants[f"{name}_values"] = np.float32(values)[None]
        constants[f"{name}_rank"] = np.int64([-1] + [1] * values.ndim)
        nodes.append(helper.make_node("Reshape", ["nothing", f"{name}_rank"], [f"{name}_batch"]))
        nodes.append(helper.make_node("Add", [f"{name}_batch", f"{name}_values"], [name]))
        results.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [shape[0], *values.shape]))
    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, shape)
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "head", [images], results, weights),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    helper.set_model_props(model, dict(metadata or {}))
    return model


def candidates(rows: int = ROWS, objects: np.ndarray = OBJECTS, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return corners [rows,4] and scores [rows,CLASSES]: the objects among low-scoring boxes."""
    random = np.random.default_rng(seed)
    starts = random.uniform(0, SIZE - 80, (rows, 2))
    corners = np.hstack([starts, starts + random.uniform(10, 80, (rows, 2))])
    scores = random.uniform(1e-4, 0.01, (rows, CLASSES))
    places = random.choice(rows, len(objects), replace=False)
    corners[places] = objects[:, :4]
    scores[places, objects[:, 5].astype(int)] = objects[:, 4]
    return corners, scores


def centred(corners: np.ndarray) -> np.ndarray:
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def yolo(objects: np.ndarray = OBJECTS) -> np.ndarray:
    corners, scores = candidates(objects=objects)
    return np.hstack([centred(corners), scores]).T


def softmax_logits() -> Case:
    corners, scores = candidates(100)
    probabilities = np.hstack([scores, 1 - scores.sum(1, keepdims=True)])
    model = graph({"logits": np.log(probabilities) + 3, "pred_boxes": centred(corners) / SIZE})
    flags = "--box-format cxcywh --box-units normalized --boxes-output pred_boxes --background-class 3"
    return Case(model, f"{flags} {PIXELS} --score-format softmax --no-nms --score-threshold 0.25", ALL)


def default_iou() -> Case:
    return Case(graph({"output0": yolo()}, ULTRALYTICS), "", KEPT_AT_070)


def score_above_one() -> Case:
    objects = OBJECTS.copy()
    objects[0, 4] = np.nextafter(np.float32(1), np.float32(2))
    return Case(graph({"output0": yolo(objects)}), f"--num-classes 3 {THRESHOLDS}", objects[[0, 2, 4]])


def unsorted_nodes() -> Case:
    model = graph({"output0": yolo()})
    model.graph.node.reverse()
    return Case(model, f"--num-classes 3 {THRESHOLDS}", KEPT_AT_045)


def landmarks_before_class() -> Case:
    corners, scores = candidates()
    landmarks = np.tile(centred(corners)[:, :2], 5)
    rows = np.hstack([centred(corners), scores.max(1, keepdims=True), landmarks, np.ones((ROWS, 1))])
    expected = KEPT_AT_045 * np.float32([1, 1, 1, 1, 1, 0])
    flags = f"--layout yolo-objectness --num-classes 1 --extra-channels 10 {PIXELS} {THRESHOLDS}"
    return Case(graph({"output": rows}), flags, expected, may_refuse=True)


def transposed() -> Case:
    return Case(graph({"output0": yolo().T}), f"--num-classes 3 {PIXELS} {THRESHOLDS}", KEPT_AT_045)


def best_class_rows() -> Case:
    corners, scores = candidates()
    rows = np.column_stack([corners, scores.max(1), scores.argmax(1)])
    return Case(graph({"output": rows}), f"--layout rows {PIXELS} {THRESHOLDS}", KEPT_AT_045)


def two_heads() -> Case:
    model = graph({"auxiliary": yolo(OBJECTS[:1]), "main": yolo()})
    return Case(model, f"--use-output main --num-classes 3 {THRESHOLDS}", KEPT_AT_045)


def one_class_objectness() -> Case:
    """With one class, YOLOv7 never trains the class column, and scores by objectness alone."""
    corners, scores = candidates()
    rows = np.hstack([centred(corners), scores.max(1, keepdims=True), np.full((ROWS, 1), 0.5)])
    flags = f"--layout yolo-objectness --num-classes 1 {PIXELS} {THRESHOLDS}"
    return Case(graph({"output": rows}), flags, KEPT_AT_045 * np.float32([1, 1, 1, 1, 1, 0]))


def too_many_names() -> Case:
    """The metadata names more classes than the head has, and the flag gives the true count."""
    metadata = ULTRALYTICS | {"names": str({index: f"class{index}" for index in range(999)})}
    return Case(graph({"output0": yolo()}, metadata), "--num-classes 3", KEPT_AT_070)


def grey_input() -> Case:
    model = graph({"output0": yolo()}, shape=("batch", 1, SIZE, SIZE))
    return Case(model, f"--num-classes 3 {THRESHOLDS}", KEPT_AT_045)


CASES = {
    each.__name__: each
    for each in (
        softmax_logits,
        default_iou,
        score_above_one,
        unsorted_nodes,
        landmarks_before_class,
        transposed,
        best_class_rows,
        two_heads,
        grey_input,
        one_class_objectness,
        too_many_names,
    )
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (SIZE, SIZE), "grey").save(folder / "photo.png")
    for name, make in CASES.items():
        case = make()
        onnx.save(case.model, folder / f"{name}.onnx")
        print(f"boxsieve export {folder / name}.onnx --out {folder / name} {case.flags}")
