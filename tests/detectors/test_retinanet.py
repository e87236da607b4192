import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import detection

from boxsieve.detectors import retinanet
from boxsieve.launcher.server import Server
from boxsieve.repository.revisions import read_recipes
from tests.detectors.repositories import export, run
from tests.detectors.samples import as_request, assert_same_detections, detections_of, encode, photo, scaled
from tests.detectors.seeded_torchvision import as_detections, seeded_retinanet, torchvision_result
from tests.detectors.test_real_plans import check_plan
from tests.serving.live import Client

CANVAS = 160, 224  # the coarsest grid is 2 x 2, so its strides are 80 and 112
VERSIONS = {"v1": (detection.retinanet_resnet50_fpn, []), "v2": (detection.retinanet_resnet50_fpn_v2, ["--fuse"])}


class PooledPyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.finest, self.halve = nn.Conv2d(3, 256, 8, 8), nn.MaxPool2d(3, 2, 1)

    def forward(self, images):
        levels = {0: self.finest(images)}
        for level in range(4):
            levels[level + 1] = self.halve(levels[level])
        return levels


@pytest.fixture(scope="module")
def models():
    return {name: seeded_retinanet(4, build) for name, (build, _) in VERSIONS.items()}


@pytest.fixture(scope="module")
def client(models, tmp_path_factory):
    folder, repositories = tmp_path_factory.mktemp("retinanet"), []
    for name, (_, flags) in VERSIONS.items():
        torch.save(models[name].state_dict(), folder / "weights.pth")
        flags = [*flags, "--weights", folder / "weights.pth", "--name", name, "--size", "{}x{}".format(*CANVAS)]
        repositories.append(export("retinanet", folder / name, *flags))
    with Server(repositories, models=list(VERSIONS)) as server, Client(server.grpc_url) as client:
        yield client


def expected(model, image, size_on_canvas):
    return as_detections(torchvision_result(model, scaled(image, *size_on_canvas), CANVAS, image.size))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_batch_of_different_photos_gives_torchvisions_detections(version, models, client):
    photos, sizes = [photo("coffee"), photo("astronaut", 104, 208)], [(224, 149), (80, 160)]

    answer = client.ask(version, as_request(*map(encode, photos)))

    for row, (image, size) in enumerate(zip(photos, sizes, strict=True)):
        boxes, scores, classes = expected(models[version], image, size)
        assert (len(scores), len(set(classes))) == (300, 4)
        assert_same_detections(detections_of(answer, row), (boxes, scores, classes), box_tolerance=0.05)
    assert (boxes[:, 0] == boxes[:, 2]).sum() > 1  # torchvision keeps boxes that were clipped to nothing


@pytest.mark.parametrize("version", VERSIONS)
def test_only_each_levels_best_candidates_reach_nms(version, models, client, monkeypatch):
    """Strong suppression leaves room under the limit for any candidate that gets that far."""
    model, image = models[version], photo("astronaut", *CANVAS[::-1])
    monkeypatch.setattr(model, "nms_thresh", 0.02)
    monkeypatch.setattr(model, "score_thresh", 0.02)

    answer = client.ask(version, as_request(encode(image)), {"iou_threshold": "0.02", "score_threshold": "0.02"})

    assert_same_detections(detections_of(answer), expected(model, image, image.size), box_tolerance=0.05)
    monkeypatch.setattr(model, "topk_candidates", 10**6)
    assert np.size(expected(model, image, image.size)[1]) > answer["num_detections"].item()


@pytest.mark.parametrize(("version", "flags"), [("v1", ["--size", "160x224"]), ("v2", ["--fp16"])])
def test_the_plan_builds(version, flags, models, tmp_path, monkeypatch):
    """Other tests build a ResNet, so a few layers stand in for it."""
    monkeypatch.setattr(models[version], "backbone", PooledPyramid())
    monkeypatch.setattr(retinanet, "load_model", lambda *_: (models[version], None))

    out = export("retinanet", tmp_path / "models", "--target", "tensorrt", *flags)

    check_plan(out, *read_recipes(out))


def test_a_checkpoint_of_faster_rcnn_is_refused_by_its_name(tmp_path, capsys):
    torch.save({"roi_heads.box_predictor.cls_score.weight": torch.zeros(3, 1024)}, tmp_path / "other.pth")

    assert run("export", "retinanet", "--weights", tmp_path / "other.pth", "--out", tmp_path / "models") == 1

    assert "other.pth holds a faster_rcnn, not a retinanet: name faster_rcnn" in capsys.readouterr().err
