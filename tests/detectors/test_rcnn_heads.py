"""Mask R-CNN and Keypoint R-CNN, end to end."""

import contextlib
import functools
import json

import numpy as np
import onnxruntime
import pycocotools.mask
import pytest
import torch
import torchvision
from torchvision.models import detection

from boxsieve.detectors import keypoint_rcnn, mask_rcnn
from boxsieve.detectors.sources.source import Source
from boxsieve.launcher.server import Server
from boxsieve.repository.revisions import read_recipes
from boxsieve.tensorrt.build import build_plans
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, export, run
from tests.detectors.samples import (
    as_request,
    assert_same_detections,
    channels_first,
    detections_of,
    encode,
    photo,
    scaled,
)
from tests.detectors.seeded_torchvision import FEW_PROPOSALS, as_detections, seeded_rcnn, torchvision_result
from tests.detectors.test_real_plans import check_plan, without_roi_align_unless_on_a_gpu
from tests.serving.live import Client

CANVAS, LIMIT, POINTS = (128, 160), 6, 5
PHOTOS, SIZES = [photo("coffee"), photo("astronaut", 104, 208)], [(160, 107), (64, 128)]
REQUEST = as_request(*map(encode, PHOTOS))
DETECTORS = {
    "masks": (mask_rcnn, detection.maskrcnn_resnet50_fpn, {}),
    "masks_v2": (mask_rcnn, detection.maskrcnn_resnet50_fpn_v2, {}),
    "keypoints": (keypoint_rcnn, detection.keypointrcnn_resnet50_fpn, {"num_keypoints": POINTS}),
}
SERVED = {"masks": [], "masks_v2": ["--fuse"], "keypoints": ["--fuse"]}


def with_centred_logits(model):
    """Otherwise one class has all the best scores, and its masks fill their boxes."""

    def centre(layer, _, logits):
        layer.bias -= logits.transpose(0, 1).flatten(1).mean(1)

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            if name.endswith(("cls_score", "mask_fcn_logits")):
                hooks.enter_context(layer.register_forward_hook(centre))
        torchvision_result(model, scaled(PHOTOS[0], *SIZES[0]), CANVAS)
    return model


@pytest.fixture(scope="module")
def models():
    return {
        name: with_centred_logits(seeded_rcnn(4, build, box_detections_per_img=LIMIT, **FEW_PROPOSALS, **sizes))
        for name, (_, build, sizes) in DETECTORS.items()
    }


@pytest.fixture(scope="module")
def exporter(models, tmp_path_factory):
    """Each detector is traced once for all its forms."""

    @functools.cache
    def traced(name):
        weights = tmp_path_factory.mktemp("weights") / "weights.pth"
        torch.save(models[name].state_dict(), weights)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                torchvision.models, "get_model", functools.partial(torchvision.models.get_model, **FEW_PROPOSALS)
            )
            return DETECTORS[name][0].pipeline(Source(size=CANVAS, max_detections=LIMIT, weights=weights))

    def exported(name, *flags):
        module, pipeline = DETECTORS[name][0], traced(name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "pipeline", lambda _: pipeline)
            out = tmp_path_factory.mktemp(name) / "models"
            return export(module.__name__.rpartition(".")[2], out, "--name", name, *flags)

    return exported


@pytest.fixture(scope="module")
def repositories(exporter):
    return {name: exporter(name, *flags) for name, flags in SERVED.items()}


@pytest.fixture(scope="module")
def server(repositories):
    with Server(list(repositories.values()), models=[*SERVED, "masks_tensor"]) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as client:
        yield client


@pytest.fixture(scope="module")
def expected(models):
    return {
        name: [
            torchvision_result(model, scaled(x, *size), CANVAS, x.size) for x, size in zip(PHOTOS, SIZES, strict=True)
        ]
        for name, model in models.items()
    }


def assert_torchvisions(answer, results):
    for row, (image, result) in enumerate(zip(PHOTOS, results, strict=True)):
        count = len(result["scores"])
        if count:
            assert_same_detections(detections_of(answer, row), as_detections(result), box_tolerance=0.05)
        assert answer["num_detections"][row] == count
        if "masks" in result:
            for counts, probabilities in zip(answer["detection_masks"][row], result["masks"][:, 0], strict=False):
                mask = pycocotools.mask.decode({"size": image.size[::-1], "counts": counts})
                assert 0 < (probabilities > 0.5).sum() < 0.9 * (probabilities > 0).sum()
                assert (np.abs(probabilities - 0.5)[mask != (probabilities > 0.5)] < 2e-3).all()
            assert not any(answer["detection_masks"][row, count:])
        else:
            np.testing.assert_allclose(answer["detection_keypoints"][row, :count], result["keypoints"], atol=0.05)
            peaks = answer["detection_keypoint_scores"][row, :count]
            np.testing.assert_allclose(peaks, result["keypoints_scores"], atol=5e-3)
            assert not answer["detection_keypoints"][row, count:].any()


@pytest.mark.parametrize("name", SERVED)
def test_a_batch_of_different_photos_gives_torchvisions_outputs(name, client, expected):
    assert all(len(result["scores"]) == LIMIT for result in expected[name])
    assert len({label for result in expected[name] for label in result["labels"]}) > 1

    assert_torchvisions(client.ask(name, REQUEST), expected[name])


@pytest.mark.parametrize("name", ["masks", "keypoints"])
@pytest.mark.parametrize("passing", [0, 1, 7])
def test_a_requests_threshold_leaves_each_photo_its_own_number_of_rows(name, passing, client, expected):
    scores = sorted([1, *(score for result in expected[name] for score in result["scores"])], reverse=True)
    threshold = (scores[passing] + scores[passing + 1]) / 2

    answer = client.ask(name, REQUEST, {"score_threshold": str(threshold)})

    assert_torchvisions(
        answer, [{key: x[each["scores"] > threshold] for key, x in each.items()} for each in expected[name]]
    )


@pytest.mark.parametrize(("name", "flags"), [("masks", ["--fuse"]), ("keypoints", [])])
def test_the_tensorrt_target_gives_them_too(name, flags, exporter, expected, gpu):
    server = EmulatedServer(exporter(name, *FOR_TENSORRT, *flags))

    assert_torchvisions(server.ask(name, REQUEST), expected[name])


@pytest.mark.parametrize(("name", "precision"), [("masks", []), ("masks_v2", ["--fp16"]), ("keypoints", ["--fp16"])])
def test_the_heads_plan_builds(name, precision, exporter):
    """The two plans before it are Faster R-CNN's."""
    out = exporter(name, *FOR_TENSORRT, *precision)
    _, _, head = read_recipes(out)
    without_roi_align_unless_on_a_gpu(out, head)

    build_plans(out, [head])

    check_plan(out, head)


def test_the_tensor_model_gives_each_mask_within_its_box(models, client):
    model, image = models["masks"], photo("astronaut", *CANVAS[::-1])
    canvas = model.transform.normalize(torch.from_numpy(channels_first(image)))[None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.transform, "postprocess", lambda results, *_: results)
        result = torchvision_result(model, image, CANVAS)

    answer = client.ask("masks_tensor", {"images": canvas.numpy(), "im_shape": np.float32([CANVAS])})

    np.testing.assert_allclose(answer["box_masks"][0], result["masks"][:, 0], atol=2e-3)


def test_the_cpu_runs_a_head_only_on_the_rows_that_hold_detections(repositories, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(repositories["masks"] / "masks_mask_head" / "1" / "model.onnx", options)
    feeds = {
        x.name: np.ones([1, *x.shape[1:]], np.int32 if "int" in x.type else np.float32) for x in session.get_inputs()
    }

    session.run(None, feeds | {"num_detections": np.int32([[2]])})

    events = json.loads((tmp_path / session.end_profiling()).read_text())
    pooled = [x["args"]["output_type_shape"][0]["float"] for x in events if x["args"].get("op_name") == "RoiAlign"]
    assert pooled == [[2, 256, 14, 14]] * 4


@pytest.mark.parametrize(("name", "key"), [("masks", "mask"), ("keypoints", "keypoints")])
def test_detect_prints_them(name, key, server, expected, tmp_path, capsys):
    PHOTOS[0].save(tmp_path / "coffee.png")
    capsys.readouterr()

    assert run("detect", tmp_path, "--model", name, "--url", server.grpc_url, "--json") == 0

    best, result = json.loads(capsys.readouterr().out)["detections"][0][key], expected[name][0]
    if key == "mask":
        assert pycocotools.mask.area(best) == pytest.approx((result["masks"][0] > 0.5).sum(), rel=0.01)
    else:
        np.testing.assert_allclose(best, result["keypoints"][0], atol=0.05)
