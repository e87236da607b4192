"""Ultralytics' files, exported without flags, against its own `predict` on real photos."""

import importlib

import numpy as np
import onnx
import pytest
import torch
from pycocotools import mask as coco
from tritonclient.utils import InferenceServerException

from boxsieve import yolo_nms
from boxsieve.launcher.server import Server
from boxsieve.repository.revisions import read_recipes
from boxsieve.steps.plan_step import PlanStep
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, export, parameters_of, read_configs, run
from tests.detectors.samples import as_request, encode
from tests.detectors.seeded_ultralytics import FAMILIES, PHOTOS, SIZE
from tests.detectors.tiny_detectors import save, save_constant_graph, yolo_values
from tests.serving.live import Client

ENSEMBLES = ["segment", "obb"]  # the others are served fused, since each step of an ensemble costs two processes


@pytest.fixture(scope="module")
def predict(ultralytics, ultralytics_file):
    def predict(name, **settings):
        model = ultralytics.YOLO(ultralytics_file(name))
        settings |= {"retina_masks": True, "imgsz": SIZE, "device": "cpu", "verbose": False}
        return [model.predict(each, **settings)[0] for each in PHOTOS]

    return predict


@pytest.fixture(scope="module")
def client(ultralytics_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("served") / "models"
    for name in FAMILIES:
        assert run("export", ultralytics_file(name), "--out", out, *([] if name in ENSEMBLES else ["--fuse"])) == 0
    with Server([out], models=list(FAMILIES)) as server, Client(server.grpc_url) as client:
        yield client


def assert_same_as_predict(ask, results, at_least=20):
    assert sum(map(len, results)) >= at_least
    for photo, result in zip(PHOTOS, results, strict=True):
        answer = ask(as_request(encode(photo)))
        count = answer.pop("num_detections").item()
        found = {name.removeprefix("detection_"): rows[0, :count] for name, rows in answer.items()}
        expected = (result.boxes if result.obb is None else result.obb).numpy()

        assert found["classes"].tolist() == expected.cls.tolist()
        np.testing.assert_allclose(found["scores"], expected.conf, atol=1e-3)
        np.testing.assert_allclose(found["boxes"], expected.xyxy, atol=0.1)
        assert ("corners" in found, "keypoints" in found) == (result.obb is not None, result.keypoints is not None)
        if result.obb is not None:
            np.testing.assert_allclose(found["corners"], expected.xyxyxyxy, atol=0.1)
        if result.keypoints is not None:
            np.testing.assert_allclose(found["keypoints"][..., :2], result.keypoints.xy, atol=0.1)
            np.testing.assert_allclose(found["keypoints"][..., 2], result.keypoints.conf, atol=1e-3)
        if result.masks is not None and count:
            masks = [{"size": photo.size[::-1], "counts": each} for each in found["masks"]]
            theirs = coco.encode(np.asfortranarray(result.masks.data.numpy().transpose(1, 2, 0)))
            assert coco.iou(masks, theirs, [0] * count).diagonal().min() >= 0.97


@pytest.mark.parametrize("name", FAMILIES)
def test_triton_answers_as_predict_does(name, client, predict):
    assert_same_as_predict(lambda request: client.ask(name, request), predict(name))


@pytest.mark.parametrize("name", ["segment", "free_detect", "nms_obb"])
def test_an_answer_does_not_depend_on_the_other_photos_of_its_request(name, client):
    together = client.ask(name, as_request(*map(encode, PHOTOS)))

    for row, photo in enumerate(PHOTOS):
        for key, alone in client.ask(name, as_request(encode(photo))).items():
            np.testing.assert_array_equal(together[key][row : row + 1, *map(slice, alone.shape[1:])], alone, key)
    with pytest.raises(InferenceServerException, match=r"image\[1\]: not a photo"):
        client.ask(name, as_request(encode(PHOTOS[0]), b"?"))


def test_size_gives_one_canvas(ultralytics_file, predict, tmp_path):
    flags = "--fuse", "--size", "{}x{}".format(*SIZE)
    server = EmulatedServer(export(ultralytics_file("segment"), tmp_path / "models", *flags))

    assert_same_as_predict(lambda request: server.ask("segment", request), predict("segment", rect=False))


def test_a_plan_runs_photos_of_one_size_together(ultralytics_file, gpu, tmp_path, monkeypatch):
    out = export(ultralytics_file("nms_detect"), tmp_path / "models", "--fuse", *FOR_TENSORRT)
    server, shapes, run_plan = EmulatedServer(out), [], PlanStep._run
    server.ask("nms_detect", as_request(encode(PHOTOS[0])))

    def watched(step, batch):
        shapes.append([each["images"].shape[2:] for each in batch])
        return run_plan(step, batch)

    monkeypatch.setattr(PlanStep, "_run", watched)
    server.ask("nms_detect", as_request(*(encode(PHOTOS[index]) for index in (0, 1, 3))))

    assert shapes == [[(96, 128), (96, 128)], [(96, 64)]]
    assert read_recipes(out)[0].dynamic_inputs["images"][::2] == [(3, 32, 32), (3, *SIZE)]


@pytest.mark.parametrize("name", FAMILIES)
def test_so_does_an_ensemble_on_the_emulated_gpu(name, ultralytics_file, predict, gpu, tmp_path):
    server = EmulatedServer(export(ultralytics_file(name), tmp_path / "models", *FOR_TENSORRT))

    assert_same_as_predict(lambda request: server.ask(name, request), predict(name))
    assert "pack_outputs" in {each.kernel for each in gpu.launches}


@pytest.mark.parametrize("name", ["detect", "obb", "free_pose", "rtdetr"])
def test_a_requests_thresholds_are_those_of_predict(name, client, predict):
    """Without NMS, both ignore the IoU threshold."""
    parameters = {"score_threshold": 0.1, "iou_threshold": 0.3, "max_detections": 25}

    expected = predict(name, conf=0.1, iou=0.3, max_det=25)

    assert_same_as_predict(lambda request: client.ask(name, request, parameters), expected)


@pytest.mark.parametrize(
    ("name", "flags", "settings"),
    [
        ("detect", "--agnostic --classes 0 79", {"agnostic_nms": True, "classes": [0, 79]}),
        ("obb", "--agnostic", {"agnostic_nms": True}),
        ("free_segment", "--classes 1", {"classes": [1]}),
        ("rtdetr", "--classes 1 79", {"classes": [1, 79]}),
        ("nms_detect", "--classes 0 1 --score-threshold 0.5", {"classes": [0, 1], "conf": 0.5}),
    ],
)
def test_flags_are_those_of_predict(name, flags, settings, ultralytics_file, predict, tmp_path):
    server = EmulatedServer(export(ultralytics_file(name), tmp_path / "models", "--fuse", *flags.split()))
    expected = predict(name, **settings)

    assert sum(map(len, expected)) < sum(map(len, predict(name)))
    assert_same_as_predict(lambda request: server.ask(name, request), expected, at_least=5)


def test_the_photos_reach_the_rules_that_set_families_apart(predict):
    assert sum(map(len, predict("detect", iou=0.45))) < sum(map(len, predict("detect")))
    assert all(len(result) for name in FAMILIES for result in predict(name))
    assert min(result.boxes.xyxy.min() for result in predict("rtdetr") if len(result)) < -1  # it does not clip


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nms_detect", {"conf_thres": "0.4", "iou_thres": "0.5", "max_det": "300", "agnostic": None}),
        ("nms_segment", {"conf_thres": "0.25", "iou_thres": "0.7", "agnostic": "true"}),
        ("nms_pose", {"max_det": "12"}),
        ("nms_obb", {"iou_thres": "0.7", "rotated": "true", "agnostic": None}),
    ],
)
def test_the_graphs_own_nms_gives_the_defaults(name, expected, ultralytics_file, tmp_path):
    """Whatever the order of its nodes: a simplifier interleaves those of a batch's images."""
    model, depths = onnx.load(ultralytics_file(name)), {}
    for node in model.graph.node:
        depths |= dict.fromkeys(node.output, 1 + max((depths.get(each, 0) for each in node.input), default=0))
    model.graph.node.sort(key=lambda node: depths[node.output[0]])
    onnx.save(model, tmp_path / "sorted.onnx")

    parameters = parameters_of(read_configs(export(tmp_path / "sorted.onnx", tmp_path / "models"))["sorted_nms"])

    assert {key: parameters.get(key) for key in expected} == expected


class SmallOrientedBoxes(torch.nn.Module):
    """A head with a crowd of boxes that are a hundredth of the canvas long, as vehicles in aerial photos are."""

    task, names = "obb", ("vehicle",)

    def __init__(self):
        super().__init__()
        low, spread = np.array([[60, 40, 0.8, 0.4, 0.3, 0], [4, 4, 0.4, 0.2, 0.6, 0.5]])[..., None]
        self.head = torch.tensor(low + spread * np.random.default_rng(0).random((1, 6, 250))).float()

    def forward(self, images):
        return self.head + 0 * images.mean()


def test_small_oriented_boxes_are_compared_in_the_units_of_the_graphs_nms(ultralytics, tmp_path):
    settings = ultralytics.cfg.get_cfg(overrides={"format": "onnx", "conf": 0.25})
    head = SmallOrientedBoxes()
    with_nms = importlib.import_module("ultralytics.engine.exporter").NMSModel(head, settings)
    metadata = {"task": "obb", "names": {0: "vehicle"}, "imgsz": list(SIZE), "args": {"nms": True}}
    path = save(with_nms, tmp_path / "small.onnx", batch=1, example=torch.zeros(1, 3, *SIZE), metadata=metadata)
    expected = [ultralytics.YOLO(path).predict(each, device="cpu", verbose=False)[0] for each in PHOTOS]

    server = EmulatedServer(export(path, tmp_path / "models", "--fuse"))

    assert yolo_nms(head.head, iou_thres=0.7, rotated=True).num_detections.item() != len(expected[0])  # in pixels
    assert_same_as_predict(lambda request: server.ask("small", request), expected)


def test_rows_are_known_without_end2end_in_the_metadata(ultralytics_file, predict, tmp_path):
    model = onnx.load(ultralytics_file("v10"))
    kept = {entry.key: entry.value for entry in model.metadata_props if entry.key not in ("end2end", "head", "args")}
    onnx.helper.set_model_props(model, kept)
    onnx.save(model, tmp_path / "v10.onnx")

    server = EmulatedServer(export(tmp_path / "v10.onnx", tmp_path / "models", "--fuse"))

    assert_same_as_predict(lambda request: server.ask("v10", request), predict("v10"))


ROWS, COLUMNS = np.float32([[[1, 2, 30, 30, 0.9, 1]]]), yolo_values(1, 6, 50, axis=1)
REFUSED = {
    "its task is 'classify'": (np.zeros((1, 2)), {"task": "classify"}, ""),
    "its task is 'depth'": (np.zeros((1, 1, 32, 32)), {"task": "depth"}, ""),
    "one of 2 classes": (ROWS + 1, {"end2end": True}, ""),
    "--iou-threshold does not apply to an Ultralytics head": (ROWS, {"end2end": True}, "--iou-threshold 0.5"),
    "--agnostic does not apply": (ROWS, {"head": "RTDETRDecoder"}, "--agnostic"),
    "export it again without nms=True": (ROWS, {"args": {"nms": True}}, ""),
    "2 classes and 1 extra channels do not fit": (COLUMNS, {"task": "obb"}, ""),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message, tmp_path, capsys):
    output, metadata, flags = REFUSED[message]
    metadata = {"task": "detect", "names": ["a", "b"]} | metadata
    path = save_constant_graph(tmp_path / "model.onnx", {"output0": output}, metadata=metadata)

    assert run("export", path, "--out", tmp_path / "models", *flags.split()) == 1
    assert message in capsys.readouterr().err
