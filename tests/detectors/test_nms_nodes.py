"""Graphs with ONNX's NonMaxSuppression against ONNX Runtime's run of the uncut file, and with TRTBatchedNMS."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torchvision.ops import nms

from boxsieve.launcher.server import Server
from tests.detectors import toolkit_graphs
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import AS_YOLO, FOR_TENSORRT, export, run
from tests.detectors.samples import (
    as_request,
    assert_same_detections,
    channels_first,
    detections_of,
    encode,
    photo,
    scaled,
)
from tests.detectors.tiny_detectors import HEIGHT, WIDTH
from tests.detectors.toolkit_graphs import (
    IOU,
    PAIR,
    PIXELS,
    SCORE,
    flat_rows,
    mmdeploy,
    nas_batch,
    nas_flat,
    paddle,
    picks,
    save_with_inputs,
    yolov7,
)
from tests.serving.live import Client

SIZE = (144, 128)
PHOTOS = [photo(name, *SIZE) for name in ("coffee", "astronaut")]
TO_PHOTO = np.tile(np.divide(SIZE, (WIDTH, HEIGHT)), 2)
SCALE_FACTOR = torch.tensor([[HEIGHT / SIZE[1], WIDTH / SIZE[0]]])
SIDES = torch.tensor([WIDTH, HEIGHT] * 2)
TO_CENTRES = torch.tensor([[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]])


def after(change, before=lambda boxes: boxes, **node):
    """`change` gets flat rows, and any further input."""

    def forward(pixels, *further):
        boxes, scores = PAIR(pixels)
        boxes = before(boxes)
        return change(flat_rows(boxes, scores, picks(boxes, scores, **node)), *further)

    return forward


def with_boxes(change):
    return lambda rows, *further: torch.cat([rows[:, :1], change(rows[:, 1:5], *further), rows[:, 5:]], 1)


def packed(pixels):
    table = torch.cat(PAIR(pixels), 2)
    image, label, row = picks(table[..., :4], table[..., 4:])
    return flat_rows(table[..., :4], table[..., 4:], (image, label, row))


def in_half(pixels):
    boxes, scores = (each.half() for each in PAIR(pixels))
    return flat_rows(boxes, scores, picks(boxes.float(), scores.float()))


def only_indices(pixels):
    boxes, scores = PAIR(pixels)
    return toolkit_graphs._OnnxNms.apply(boxes, scores.transpose(1, 2), 100, 0), boxes, scores


def from_flat(rows, scale=TO_PHOTO):
    return rows[:, 1:5] * scale, rows[:, 5], rows[:, 6]


def from_batch(counts, *padded):
    boxes, scores, classes = (each[0, : counts[0, 0]] for each in padded)
    return boxes * TO_PHOTO, scores, classes


def from_paddle(rows, _):
    return rows[:, 2:], rows[:, 1], rows[:, 0]


def from_yolov7(rows):
    return rows[:, 1:5] * TO_PHOTO, rows[:, 6], rows[:, 5]


def from_indices(selected, boxes, scores):
    _, label, row = selected.T
    return boxes[0, row] * TO_PHOTO, scores[0, row, label], label


ONE, TWO = {"pixels": PIXELS}, {"pixels": PIXELS.repeat(2, 1, 1, 1)}
SCALED = ONE | {"scale_factor": SCALE_FACTOR}
# Each graph's function, inputs, number of outputs, and how its client reads those.
GRAPHS = {
    "nas_flat": (nas_flat, ONE, 1, from_flat),
    "nas_batch": (nas_batch, TWO, 4, from_batch),
    "paddle": (paddle, SCALED, 2, from_paddle),
    "paddle_plus_one": (partial(paddle, keep=100, plus_one=True), SCALED, 2, from_paddle),
    "yolov7": (yolov7, ONE, 1, from_yolov7),
    "yolov7_agnostic": (partial(yolov7, apart=0), ONE, 1, from_yolov7),
    "few_per_class": (after(lambda rows: rows, per_class=3), ONE, 1, from_flat),
    "classes_from_one": (after(lambda rows: rows + torch.eye(7)[6]), ONE, 1, from_flat),
    "fractions": (after(with_boxes(lambda x: x * SIDES), lambda x: x / SIDES), ONE, 1, from_flat),
    "clipped": (after(with_boxes(lambda x: torch.minimum(x.relu(), SIDES))), ONE, 1, from_flat),
    "centres": (
        after(with_boxes(lambda x: x @ TO_CENTRES.inverse()), lambda x: x @ TO_CENTRES, centred=1),
        *(ONE, 1, from_flat),
    ),
    "scaled_later": (
        after(with_boxes(lambda x, factor: x / factor.flip(1).repeat(1, 2))),
        *(SCALED, 1, partial(from_flat, scale=1)),
    ),
    "packed": (packed, ONE, 1, from_flat),
    "half": (in_half, ONE, 1, from_flat),
    "indices": (only_indices, ONE, 3, from_indices),
}


def write(name, folder):
    forward, inputs, outputs, _ = GRAPHS[name]
    return save_with_inputs(forward, folder / f"{name}.onnx", inputs, "abcd"[:outputs], dynamic=inputs is not TWO)


def pixels_of(image):
    return channels_first(scaled(image, WIDTH, HEIGHT))[None]


def uncut(path, image, thresholds=None):
    """Return the file's own detections in the photo's pixels."""
    model, (_, inputs, _, read) = onnx.load(path), GRAPHS[path.stem]
    if thresholds:
        (node,) = (each for each in model.graph.node if each.op_type == "NonMaxSuppression")
        node.input[3:] = ["iou_threshold", "score_threshold"]
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32([x]), k) for k, x in thresholds.items())
    feeds = {name: each.numpy() for name, each in inputs.items()}
    feeds["pixels"] = pixels_of(image).repeat(len(inputs["pixels"]), 0)
    boxes, scores, classes = read(*onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds))
    return boxes.clip(0, SIZE * 2), scores, classes


@pytest.mark.parametrize("name", GRAPHS)
def test_the_cut_graph_gives_the_uncut_ones_detections(name, tmp_path):
    path = write(name, tmp_path)
    server = EmulatedServer(export(path, tmp_path / "models", *AS_YOLO, "--resize", "stretch"))

    answer = server.ask(name, as_request(*map(encode, PHOTOS)))

    for row, image in enumerate(PHOTOS):
        assert answer["num_detections"][row] >= 6
        assert_same_detections(detections_of(answer, row), uncut(path, image))


def by_the_plugins_rule(image, topk=5000, background=-1):
    """Each class's best `topk` above the threshold, suppressed by torchvision, and then the best 40 of all."""
    (boxes,), (scores,) = PAIR(torch.from_numpy(pixels_of(image)))
    found = []
    for label in {0, 1, 2} - {background}:
        rows = scores[:, label].argsort(descending=True)[:topk]
        rows = rows[scores[rows, label] > SCORE]
        rows = rows[nms(boxes[rows], scores[rows, label], IOU)]
        found += [[*boxes[row], scores[row, label], label, row] for row in rows]
    return np.float32(sorted(found, key=lambda row: -row[4])[:40])


@pytest.mark.parametrize("settings", [{}, {"topk": 5, "background": 1}])
def test_trt_batched_nms_follows_the_plugins_rule_and_the_tensor_model_keeps_its_outputs(settings, gpu, tmp_path):
    path = save_with_inputs(
        partial(mmdeploy, **settings), tmp_path / "mm.onnx", ONE, ["dets", "labels", "rows"], opset=11
    )
    server = EmulatedServer(export(path, tmp_path / "models", *AS_YOLO, "--resize", "stretch", *FOR_TENSORRT))
    expected = by_the_plugins_rule(PHOTOS[0], **settings)

    answer = server.ask("mm_tensor", {"pixels": pixels_of(PHOTOS[0])})

    count = len(expected)
    assert 4 <= count < 40
    np.testing.assert_allclose(answer["dets"][0], np.pad(expected[:, :5], ((0, 40 - count), (0, 0))), atol=1e-3)
    for name, column in (("labels", 5), ("rows", 6)):
        np.testing.assert_array_equal(answer[name][0], [*expected[:, column], *[-1] * (40 - count)])


def test_through_triton_with_the_nodes_thresholds_or_a_requests(tmp_path):
    names, out = ("nas_flat", "nas_batch", "paddle"), tmp_path / "models"
    paths = [write(name, tmp_path) for name in names]
    for path in (*paths, save_with_inputs(mmdeploy, tmp_path / "mm.onnx", ONE, "dlr")):
        export(path, out, *AS_YOLO, "--resize", "stretch", *([] if path.stem == "paddle" else ["--fuse"]))
    request, looser = as_request(encode(PHOTOS[0])), {"iou_threshold": 0.6, "score_threshold": 0.65}
    rule = by_the_plugins_rule(PHOTOS[0])

    with Server([out], models=[*names, "mm"]) as server, Client(server.grpc_url) as client:
        for path in paths:
            assert_same_detections(detections_of(client.ask(path.stem, request)), uncut(path, PHOTOS[0]))
            changed = detections_of(client.ask(path.stem, request, looser))
            assert_same_detections(changed, uncut(path, PHOTOS[0], looser))
        expected = (rule[:, :4] * TO_PHOTO).clip(0, SIZE * 2), rule[:, 4], rule[:, 5]
        assert_same_detections(detections_of(client.ask("mm", request)), expected)


def test_a_limit_that_keeps_the_lowest_classes_is_reported(tmp_path, capsys):
    path = save_with_inputs(partial(nas_flat, limit=10), tmp_path / "m.onnx", ONE)

    server = EmulatedServer(export(path, tmp_path / "models", *AS_YOLO))

    assert "Of more than 10 detections the best are served" in capsys.readouterr().err
    assert server.ask("m", as_request(encode(PHOTOS[0])))["num_detections"] == 10


def mmdeploy_doubled(pixels):
    dets, labels, _ = mmdeploy(pixels)
    return torch.cat([dets[..., :4] * 2, dets[..., 4:], labels[..., None]], 2)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (after(lambda rows: rows[rows[:, 5] > 0.7001]), "filters the detections after the node"),
        (after(lambda rows: rows[rows[:, 3] - rows[:, 1] >= 2]), "filters the detections after the node"),
        (after(lambda rows: rows[rows[:, 6] != 1]), "drops or changes some of the detections"),
        (after(lambda rows: rows * (1 - torch.eye(7)[5] / 2)), "changes or drops the scores"),
        (after(lambda rows: rows * (1 + torch.eye(7)[6])), "gives other values than a box, a score and the class"),
        (after(lambda rows: torch.cat([rows, rows[:, 1:3] ** 2], 1)), "gives other values than a box"),
        (after(with_boxes(torch.round)), "changes the boxes after the node"),
        (after(with_boxes(lambda x: x + torch.tensor([-3, -3, 3, 3]))), "returns other boxes than the node compares"),
        (after(with_boxes(lambda x: x.clamp(8))), "drops or changes some of the detections"),
        (after(lambda rows: rows, lambda x: x / SIDES), "pass --box-units normalized"),
        (partial(yolov7, apart=20), "moves the boxes by their label, but by less than the input's size"),
        (mmdeploy_doubled, "changes or drops the boxes or labels of its TRTBatchedNMS node"),
    ],
)
def test_what_changes_the_answer_after_the_node_is_refused(forward, cause, tmp_path, capsys):
    path = save_with_inputs(forward, tmp_path / "m.onnx", ONE)

    assert run("export", path, "--out", tmp_path / "models") == 1
    assert cause in capsys.readouterr().err
