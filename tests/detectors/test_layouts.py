"""What export concludes from a graph's shapes, its metadata and the flags, and when it asks instead."""

import json

import numpy as np
import onnx
import pytest

from tests.detectors.repositories import AS_YOLO, export, parameters_of, read_configs, run
from tests.detectors.tiny_detectors import TinyHead, save, save_constant_graph, yolo_columns, yolo_values

THREE = {"names": {0: "a", 1: "b", 2: "c"}}
ONE = {"names": {0: "person"}}


def columns(channels, boxes=50):
    return {"output0": yolo_values(1, channels, boxes, axis=1)}


def rows(channels, boxes=50):
    return {"output0": yolo_values(1, boxes, channels, axis=2)}


def pair(*score_dims, boxes=(50, 4)):
    return {"b": np.full((1, *boxes), 20), "s": np.full((1, *score_dims), 0.5)}


UNDERSTOOD = {
    "detection": (columns(7), THREE | {"task": "detect"}, "", {"nc": "3", "objectness": "false"}),
    "pose": (columns(56), ONE | {"task": "pose", "kpt_shape": [17, 3]}, "", {"nc": "1"}),
    "declared extras": (columns(9), {}, "--num-classes 3 --extra-channels 2", {"nc": "3"}),
    "YOLOv5 with one class": (rows(6), ONE | {"stride": 32}, "", {"nc": "1", "objectness": "true"}),
    "one class by flag": (rows(6), {}, "--num-classes 1 --layout yolo-objectness", {"objectness": "true"}),
    "YOLOv5 with masks": (rows(12) | {"protos": np.zeros((1, 4, 8, 8))}, THREE, "", {"nc": "3", "objectness": "true"}),
    "rows without objectness": (rows(7), THREE, "", {"nc": "3", "objectness": "false"}),
    "objectness, channels first": (columns(8), THREE, "--layout yolo-objectness", {"objectness": "true"}),
    "YOLOX": (rows(8, boxes=21), {}, "--layout yolox", {"nc": "3", "conf_thres": "0.01", "iou_thres": "0.65"}),
    "both fit, one chosen": (columns(7, boxes=8), THREE, "--layout yolo", {"objectness": "false"}),
    "centre and size": (pair(50, 3), {}, "--box-format cxcywh", {"operator": "efficient_nms", "box_coding": "1"}),
    "boxes per class": (pair(50, 3, boxes=(50, 3, 4)), {}, "--box-format xyxy", {"box_coding": "0"}),
    "four classes": (pair(50, 4), {}, "--box-format xyxy --boxes-output b", {"operator": "efficient_nms"}),
}
ASKED = {
    "no class count": (columns(7), {}, "", "give --class-names or --num-classes"),
    "keypoints that are no count": (columns(9), THREE | {"kpt_shape": ["x"]}, "", "kpt_shape is ['x']"),
    "undeclared extras": (columns(9), THREE, "", "--extra-channels"),
    "an angle channel": (columns(8), {}, "--num-classes 3", "3 classes and 0 extra channels do not fit"),
    "oriented": (columns(8), THREE | {"task": "obb"}, "--extra-channels 2", "its task is 'obb'"),
    "NMS-free": (rows(6, boxes=300), ONE | {"end2end": True, "stride": 32}, "", "its head needs no NMS"),
    "NMS-free, or one class": (rows(6, boxes=300), {}, "--num-classes 1", "pass --layout yolo-objectness"),
    "NMS-free without metadata": (rows(6, boxes=300), {}, "--num-classes 80", "80 classes and 0 extra channels"),
    "YOLOv5 with a class too many": (rows(7), THREE | {"stride": 32}, "", "objectness and 2 classes"),
    "three anchors, a class too many": (rows(7, boxes=63), THREE, "", "objectness and 2 classes"),
    "two classes, or finished": (rows(6), {}, "--num-classes 2", "for the second --layout rows"),
    "two heads": (columns(7) | {"aux": columns(7)["output0"]}, THREE, "", "'output0' and 'aux' are several heads"),
    "YOLOX of another size": (rows(8), {}, "--layout yolox", "has 21 rows, for strides 8, 16 and 32, not 50"),
    "YOLOX with other classes": (rows(9, boxes=21), THREE, "--layout yolox", "YOLOX with 9 channels has 4"),
    "rows without class ids": (rows(6), {}, "--layout rows", "its last column is not a class id"),
    "rows of more classes": ({"output0": np.full((1, 50, 6), 3)}, THREE, "--layout rows", "gives the class id 3"),
    "a softmax of one class": (pair(50, 1), {}, "--box-format xyxy --score-format softmax", "is always 1"),
    "both fit": (columns(7, boxes=8), THREE, "", "choose one with --layout"),
    "a wrong class count": (columns(7), THREE, "--num-classes 5", "5 classes and 0 extra channels"),
    "extras as classes": ({"output0": np.full((1, 9, 50), 20)}, {}, "--num-classes 5", "check the class count"),
    "fractions": ({"output0": np.full((1, 7, 50), 0.5)}, THREE, "", "pass --box-units"),
    "no box format": (pair(50, 3), {}, "", "with --box-format"),
    "four classes": (pair(50, 4), {}, "--box-format xyxy", "with --boxes-output"),
    "square scores": (pair(50, 50), {}, "--box-format xyxy", "pass --layout boxes-scores"),
    "logits": (pair(50, 3) | {"s": np.full((1, 50, 3), -4)}, {}, "--box-format xyxy", "with --score-format"),
    "finished detections": (pair(50) | {"labels": np.zeros((1, 50))}, {}, "", "do not fit any layout"),
    "undecoded grids": ({f"p{n}": np.zeros((1, 255, n, n)) for n in (2, 4)}, THREE, "", "do not fit any layout"),
}


@pytest.mark.parametrize("case", UNDERSTOOD)
def test_understood(case, tmp_path):
    outputs, metadata, flags, expected = UNDERSTOOD[case]
    path = save_constant_graph(tmp_path / "model.onnx", outputs, metadata=metadata)

    configs = read_configs(export(path, tmp_path / "models", *AS_YOLO, *flags.split()))

    assert expected.items() <= parameters_of(configs["model_nms"]).items()


@pytest.mark.parametrize("case", ASKED)
def test_a_doubt_lists_the_outputs_the_forms_and_the_flag(case, tmp_path, capsys):
    outputs, metadata, flags, cause = ASKED[case]
    path = save_constant_graph(tmp_path / "model.onnx", outputs, metadata=metadata)

    assert run("export", path, "--out", tmp_path / "models", *flags.split()) == 1

    first_line, rest = capsys.readouterr().err.split("boxsieve: ")[1].split("\n", 1)
    assert cause in first_line
    assert all(f"'{name}' float32 [N,{','.join(map(str, x.shape[1:]))}]" in rest for name, x in outputs.items())
    assert "[N,4+C+E,B]" in rest
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("input_shape", "flags", "cause"),
    [
        ((1, 3, "h", "w"), "", "choose them with --size"),
        ((1, 3, 32, 32), "--size 64", "--size differs from the graph's own 32x32"),
        ((1, 2, 32, 32), "", "expected one input, [N,3,H,W] or [N,H,W,3]"),
        ((1, 3, 32, 32), "--max-batch-size 4", "batch size is fixed at 1"),
        ((1, 3, 32, 32), "--mean 124 116 104", "add --pixel-range 255"),
        ((1, 3, 32, 32), "--std 1 0 1", "std: expected three positive numbers"),
        ((1, 3, 32, 32), "--box-format xyxy", "--box-format does not apply to a YOLO head"),
        ((1, 3, 32, 32), "--use-output main", "--use-output: expected one of 'output0', got 'main'"),
        ((1, 3, 32, 32), "--classes 0 3", "--classes: expected ids below 3, got 3"),
        ((1, 3, 32, 32), "--no-nms --iou-threshold 0.5", "--iou-threshold does not apply with --no-nms"),
        ((1, 3, 32, 32), "--no-nms --agnostic", "--agnostic does not apply with --no-nms"),
        ((1, 3, 32, 32), "--name ../up", "--name: expected ASCII letters"),
        ((1, 3, "h", "w"), "--size 32 --size-range 16 64", "--size-range needs --target tensorrt"),
        ((1, 3, "h", "w"), "--size 32 --size-range 48 64 --target tensorrt --no-build", "a larger size than 32x32"),
        ((1, 3, 32, 32), "--size-range 16 64 --target tensorrt --no-build", "[1, 3, 32, 32] is dynamic"),
        ((1, 3, 32, 32), "--fp16", "--fp16 needs --target tensorrt"),
    ],
)
def test_flags_that_do_not_fit_are_refused(input_shape, flags, cause, tmp_path, capsys):
    path = save_constant_graph(tmp_path / "model.onnx", columns(7), input_shape=input_shape, metadata=THREE)

    assert run("export", path, "--out", tmp_path / "models", *flags.split()) == 1

    assert cause in capsys.readouterr().err


def test_an_output_with_the_name_of_a_detection_tensor_is_refused(tmp_path, capsys):
    outputs = columns(7) | {"detection_scores": np.zeros((1, 4, 8, 8))}
    path = save_constant_graph(tmp_path / "model.onnx", outputs, metadata=THREE)

    assert run("export", path, "--out", tmp_path / "out") == 1
    assert "'detection_scores' has the name of one that NMS adds" in capsys.readouterr().err


def test_metadata_gives_the_size_and_the_class_names(tmp_path):
    metadata = {"names": {1: "it's", 0: '"{x}"', 2: "Käfer"}, "imgsz": [48, 64]}
    path = save_constant_graph(
        tmp_path / "my model (1).onnx", columns(7), input_shape=(1, 3, "h", "w"), metadata=metadata
    )

    configs = read_configs(export(path, tmp_path / "models"))

    tensor_model = configs["my_model__1__tensor"]
    assert configs["my_model__1__preprocess"].output[0].dims == [3, 48, 64]
    assert tensor_model.input[0].dims == [3, -1, -1]
    assert json.loads(parameters_of(tensor_model)["class_names"]) == ['"{x}"', "it's", "Käfer"]


def test_a_batch_axis_that_only_looks_dynamic_is_taken_as_one(tmp_path, capsys):
    model = TinyHead(lambda *parts: yolo_columns(*parts).reshape(1, 7, 96))
    path = save(model, tmp_path / "model.onnx", example=model.cells.new_zeros(1, 3, 64, 96), metadata=THREE)

    assert read_configs(export(path, tmp_path / "models"))["model"].max_batch_size == 1
    assert "one image at a time" in capsys.readouterr().err


def test_a_graph_with_another_nms_is_refused(tmp_path, capsys):
    path = save_constant_graph(tmp_path / "model.onnx", pair(3, 50))
    model = onnx.load(path)
    model.graph.node.append(onnx.helper.make_node("NonMaxSuppression", ["b", "s"], ["kept"]))
    onnx.save(model, path)

    assert run("export", path, "--out", tmp_path / "models") == 1

    assert "it has its own NMS (NonMaxSuppression)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "holds no graph"), (b"PK\3\4", "cannot be read as ONNX"), (None, "expected detr, faster_rcnn, ")],
)
def test_another_file_is_refused(content, cause, tmp_path, capsys):
    if content is not None:
        (tmp_path / "best.pt").write_bytes(content)

    assert run("export", tmp_path / "best.pt", "--out", tmp_path / "models") == 1

    assert cause in capsys.readouterr().err
