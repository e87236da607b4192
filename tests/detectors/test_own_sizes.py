"""torchvision's detectors with no `--size`, against the unchanged model on each photo alone."""

import functools

import pycocotools.mask
import pytest
import torch
import torchvision
from torchvision.models import detection

from boxsieve.launcher.server import Server
from tests.detectors.repositories import export
from tests.detectors.samples import as_request, assert_same_detections, channels_first, detections_of, encode, photo
from tests.detectors.seeded_torchvision import FEW_PROPOSALS, as_detections, seeded_rcnn, seeded_retinanet
from tests.serving.live import Client

# Slim, so that they cost little, and of the training size, so that no scaler's rounding comes in. Neither short side
# is a multiple of the coarsest level's stride, where torchvision spaces its anchors more closely.
PHOTOS = [photo("coffee", 1333, 150), photo("astronaut", 90, 1333)]
LIMIT = 20


@pytest.fixture(scope="module")
def models():
    rcnn = seeded_rcnn(4, detection.maskrcnn_resnet50_fpn, box_detections_per_img=LIMIT, **FEW_PROPOSALS)
    return {"mask_rcnn": rcnn, "retinanet": seeded_retinanet(4, detection.retinanet_resnet50_fpn)}


@pytest.fixture(scope="module")
def client(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_sizes")
    for name, model in models.items():
        torch.save(model.state_dict(), folder / f"{name}.pth")
    export("retinanet", folder / "models", "--weights", folder / "retinanet.pth", "--fuse")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torchvision.models, "get_model", functools.partial(torchvision.models.get_model, **FEW_PROPOSALS))
        export("mask_rcnn", folder / "models", "--weights", folder / "mask_rcnn.pth", "--max-detections", LIMIT)
    with Server([folder / "models"], models=list(models)) as server, Client(server.grpc_url) as client:
        yield client


@pytest.mark.parametrize("name", ["mask_rcnn", "retinanet"])
def test_each_photo_of_a_request_gets_the_models_answer_for_it_alone(name, models, client):
    answer = client.ask(name, as_request(*map(encode, PHOTOS)))

    for row, image in enumerate(PHOTOS):
        with torch.no_grad():
            (result,) = models[name]([torch.from_numpy(channels_first(image))])
        assert len(result["scores"]) >= 10
        assert_same_detections(detections_of(answer, row), as_detections(result), box_tolerance=0.05)
        for index, probabilities in enumerate(result.get("masks", ())):
            mask = pycocotools.mask.decode({"size": image.size[::-1], "counts": answer["detection_masks"][row, index]})
            assert (mask != (probabilities[0] > 0.5).numpy()).sum() <= 0.01 * mask.sum()


def test_the_coarsest_level_proposes_as_torchvisions_does(models, client):
    """No detection need come from it, so here its anchors score best."""
    model, image = models["mask_rcnn"], PHOTOS[0]
    with torch.no_grad():
        images, _ = model.transform([torch.from_numpy(channels_first(image))])
        features = list(model.backbone(images.tensors).values())
        deltas = model.rpn.head(features)[1][-1][0].view(3, 4, -1).permute(2, 0, 1).reshape(-1, 4)
        anchors = model.rpn.anchor_generator(images, features)[0][-len(deltas) :]
        expected = torchvision.ops.clip_boxes_to_image(model.rpn.box_coder.decode_single(deltas, anchors), (150, 1333))

    maps = client.ask("mask_rcnn_backbone", {"images": images.tensors.numpy()})
    tensors = {key: x for key, x in maps.items() if key.startswith(("scores", "bbox")) and not key.endswith("_dims")}
    tensors |= {"scores_4": tensors["scores_4"] + 1000, "im_shape": torch.tensor([[150.0, 1333]]).numpy()}
    rois = torch.tensor(client.ask("mask_rcnn_proposals", tensors)["rpn_rois"][0, :10])

    assert (rois[:, None] - expected).abs().amax(2).amin(1).max() < 0.01
