"""Graphs that are put together node by node, as Paddle2ONNX and graph surgeons do, around a few known objects."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from PIL import Image

from boxsieve.detectors.graphs import NodeList
from tests.detectors import heads
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import AS_YOLO, export
from tests.detectors.samples import as_request, assert_same_detections, detections_of, encode

PHOTO_SIZE = (640, 480)
FEEDS = {
    "images": np.zeros((1, 3, heads.SIZE, heads.SIZE), np.float32),
    "scale_factor": np.float32([heads.SIZE / np.array(PHOTO_SIZE[::-1])]),
    "im_shape": np.float32([[heads.SIZE] * 2]),
}


def select(nodes, boxes, scores, per_class):
    limits = nodes.integers([per_class]), nodes.floats([0.45]), nodes.floats([0.25])
    return nodes.add("NonMaxSuppression", boxes, scores, *limits)


def paddle(nodes, rows):
    """Its Squeeze has no axes, so it takes at least two detections."""
    add, integers = nodes.add, nodes.integers
    factors = add("Reshape", add("Gather", "scale_factor", integers([1, 0, 1, 0]), axis=1), integers([-1, 1, 4]))
    boxes = add("Div", "boxes", factors)
    selected = select(nodes, boxes, "scores", 1000)
    label, row = (add("Gather", selected, integers([column]), axis=1) for column in (1, 2))
    places = add("Reshape", add("Add", add("Mul", label, integers([rows])), row), integers([-1]))
    scores = add("Gather", add("Reshape", "scores", integers([-1])), places)
    count = add("ReduceMin", add("Concat", add("Shape", scores), integers([100]), axis=0), axes=[0])
    nodes.nodes.append(helper.make_node("TopK", [scores, count], ["unused", "best"]))
    label, row = (add("Gather", add("Squeeze", each), "best") for each in (label, row))
    columns = [
        add("Reshape", x, integers([1, -1, 1])) for x in (nodes.cast(label, np.float32), add("Gather", scores, "best"))
    ]
    table = add("Squeeze", add("Concat", *columns, add("Gather", boxes, row, axis=1), axis=2), integers([0]))
    total = nodes.cast(add("Gather", add("Shape", table), integers([0])), np.int32)
    return [table, total], lambda found, _: (found[:, 2:], found[:, 1], found[:, 0])


def yolo_nas(nodes, _):
    """Its batch format for one image: cut to 20 rows, and padded to them with -1."""
    add, integers = nodes.add, nodes.integers
    selected = add("Slice", select(nodes, "boxes", "scores", 20), integers([0]), integers([20]))
    count = add("Gather", add("Shape", selected), integers([0]))
    boxes = add("GatherND", "boxes", add("Gather", selected, integers([0, 2]), axis=1))
    outputs = [add("Reshape", count, integers([1, 1]))]
    for value, rank in (
        (boxes, 2),
        (add("GatherND", "scores", selected), 1),
        (add("Gather", selected, integers(1), axis=1), 1),
    ):
        pads = add(
            "Concat", integers([0] * rank), add("Sub", integers([20]), count), integers([0] * (rank - 1)), axis=0
        )
        filler = integers(-1) if len(outputs) == 3 else nodes.floats(-1)
        outputs.append(add("Unsqueeze", add("Pad", value, pads, filler), integers([0])))
    scale = np.tile(PHOTO_SIZE, 2) / heads.SIZE
    return outputs, lambda n, *padded: (padded[0][0, : n.item()] * scale, *(x[0, : n.item()] for x in padded[1:]))


@pytest.mark.parametrize(("rows", "classes"), [(5, 3), (50, 1), (heads.ROWS, 80)])
@pytest.mark.parametrize("finish", [paddle, yolo_nas])
def test_the_cut_graph_gives_the_uncut_ones_detections(finish, rows, classes, tmp_path):
    boxes, scores = heads.candidates(rows)
    scores = scores.max(1, keepdims=True) if classes == 1 else np.pad(scores, ((0, 0), (classes - 3, 0)))
    model, nodes = heads.graph({"boxes": boxes, "scores": scores.T}), NodeList("nms")
    outputs, read = finish(nodes, rows)
    model.graph.node.extend(nodes.nodes)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    further = ["im_shape", "scale_factor"] if finish is paddle else []
    model.graph.input.extend(helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["batch", 2]) for x in further)
    onnx.save(model, path := tmp_path / "m.onnx")
    expected = read(*onnxruntime.InferenceSession(path).run(None, {x: FEEDS[x] for x in ("images", *further)}))

    server = EmulatedServer(export(path, tmp_path / "models", *AS_YOLO, "--resize", "stretch"))

    found = detections_of(server.ask("m", as_request(encode(Image.new("RGB", PHOTO_SIZE)))))
    assert len(found[0]) == len(heads.KEPT_AT_045)
    assert_same_detections(found, expected)
