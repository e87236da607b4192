"""A trained two-stage detector: MTCNN's first two nets, chained by `generate_proposals` and `box_with_nms_limit`."""

import functools

import numpy as np
import pytest
import torch
from skimage.data import astronaut
from torch.nn.functional import interpolate

import boxsieve
from tests.ops.reference.geometry import upright_iou

facenet = pytest.importorskip("facenet_pytorch", reason="pip install --no-deps facenet-pytorch==2.6.0")


def _deltas(offsets):
    """MTCNN moves each corner by a share of the box's size. Axis 1 holds the four offsets."""
    near, far = offsets[:, :2], offsets[:, 2:]
    return torch.cat([(near + far) / 2, torch.log(1 + far - near)], 1).numpy()


@torch.no_grad()
def _detect(device, photo):
    image, proposals = (torch.from_numpy(photo.copy()).permute(2, 0, 1)[None] - 127.5) / 128, []
    size, (proposer, refiner) = np.float32([photo.shape[:2]]), _nets()
    for side in (128, 90, 64, 45, 32):
        offsets, probabilities = proposer(interpolate(image, (side, side), mode="area"))
        scale, head = len(photo) / side, (probabilities[:, 1:].numpy(), _deltas(offsets))
        anchor, options = (
            np.float32([[0, 0, 12, 12]]) * scale,
            {"anchor_strides": (2 * scale,) * 2, "post_nms_top_n": 8},
        )
        proposals.append(device.run(boxsieve.generate_proposals, *head, size, anchor, min_size=12, **options).rpn_rois)

    rois = np.concatenate(proposals).round()
    crops = [interpolate(image[..., y1:y2, x1:x2], (24, 24), mode="area") for x1, y1, x2, y2 in rois.astype(int)]
    offsets, probabilities = refiner(torch.cat(crops))
    boxes = device.run(boxsieve.bbox_transform, rois, _deltas(offsets), np.c_[size, 1], legacy_plus_one=False).box_out
    options = {"score_thresh": 0.9, "cls_agnostic_bbox_reg": True, "legacy_plus_one": False}
    return device.run(boxsieve.box_with_nms_limit, probabilities.numpy(), boxes, **options)


@functools.cache
def _nets():
    return facenet.PNet(), facenet.RNet()


@functools.cache
def _face_by_all_three_nets():
    return np.float32(facenet.MTCNN(min_face_size=60, select_largest=False).detect(astronaut())[0][0])


def test_it_finds_the_astronaut_s_face(device):
    found = _detect(device, astronaut())
    assert found.classes.tolist() == [1]
    assert found.scores[0] > 0.99
    assert upright_iou(_face_by_all_three_nets(), found.boxes)[0] > 0.7
