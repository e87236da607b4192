"""Pasting masks and finding heatmaps' peaks, against torchvision's own functions."""

import tracemalloc

import numpy as np
import pycocotools.mask
import pytest
import torch
from torch.nn.functional import interpolate
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints, paste_masks_in_image

from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals

MASKS, KEYPOINTS = (
    {"detection_masks": ("STRING", [-1])},
    {
        "detection_keypoints": ("FP32", [-1, 4, 3]),
        "detection_keypoint_scores": ("FP32", [-1, 4]),
    },
)


def finish(operator, outputs, boxes, parameters=None, **tensors):
    tensors = {name: np.float32(values)[None] for name, values in (tensors | {"detection_boxes": boxes}).items()}
    tensors["num_detections"] = np.int32([[len(boxes)]])
    inputs = {name: ("INT32" if x.dtype == np.int32 else "FP32", x.shape[1:]) for name, x in tensors.items()}
    fields = {
        side: [{"name": name, "data_type": f"TYPE_{kind}", "dims": list(dims)} for name, (kind, dims) in each.items()]
        for side, each in (("input", inputs), ("output", outputs))
    }
    fields |= {"name": "finish", "max_batch_size": 1, "parameters": {"operator": operator, **(parameters or {})}}
    (answer,) = Model(ModelConfig.from_fields(fields), Totals(), print).execute([Request(tensors, {})])
    if isinstance(answer, Exception):
        raise answer
    return {name: values[0] for name, values in answer.items()}


def random_boxes(random, count, height, width):
    """From under a pixel to the whole photo, with many on its borders."""
    centres = random.random((count, 2)) * (width, height)
    halves = np.exp(random.uniform(np.log(0.1), np.log([width, height]), (count, 2)))
    return np.float32(np.clip(np.hstack([centres - halves, centres + halves]), 0, (width, height) * 2))


def blobs(random, *shape, side):
    coarse = torch.from_numpy(random.standard_normal((*shape, 5, 5), np.float32))
    return interpolate(coarse, size=side, mode="bicubic")


@pytest.mark.parametrize("size", [(97, 131), (1, 40), (40, 1), (9, 9000)])
@pytest.mark.parametrize("noise", [0, 2])
def test_masks_are_those_that_torchvision_pastes(size, noise):
    random = np.random.default_rng(0)
    boxes = random_boxes(random, 60, *size)
    masks = (3 * blobs(random, 60, 1, side=28) + noise * random.standard_normal((60, 1, 28, 28), np.float32)).sigmoid()
    masks[:3], masks[3] = 1, 0
    boxes[0] = 0, 0, *size[::-1]
    pasted = paste_masks_in_image(masks, torch.from_numpy(boxes), size)[:, 0].numpy()

    answer = finish("pasted_masks", MASKS, boxes, box_masks=masks[:, 0], output_size=size)

    for counts, probabilities in zip(answer["detection_masks"], pasted, strict=True):
        mask = pycocotools.mask.decode({"size": size, "counts": counts})
        assert (np.abs(probabilities - 0.5)[mask != (probabilities > 0.5)] < 1e-5).all()
        assert counts == pycocotools.mask.encode(mask)["counts"]


def test_a_mask_on_a_50_megapixel_photo_never_exists_as_pixels():
    size, mask = (6144, 8192), np.zeros((1, 28, 28))
    mask[:, 7:21, 7:21] = 1
    tracemalloc.start()

    answer = finish("pasted_masks", MASKS, [[0, 0, 8192, 6144]], box_masks=mask, output_size=size)

    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10e6
    area = pycocotools.mask.area({"size": size, "counts": answer["detection_masks"][0]})
    assert area == pytest.approx(6144 * 8192 / 4, rel=0.01)


@pytest.mark.parametrize(
    ("box", "parameters", "cause"),
    [([0, 0, 90, 90], {"limit_mask_runs": 100}, "limit_mask_runs"), ([0, 0, 1e9, np.nan], {}, "corners in the photo")],
)
def test_masks_beyond_the_limits_are_refused(box, parameters, cause):
    with pytest.raises(ValueError, match=cause):
        finish("pasted_masks", MASKS, [box], parameters, box_masks=np.ones((1, 28, 28)), output_size=(99, 99))


@pytest.mark.parametrize("noise", [0, 2])
def test_keypoints_are_those_that_torchvision_finds(noise):
    random = np.random.default_rng(0)
    rois = random_boxes(random, 40, 200, 300)
    heatmaps = blobs(random, 40, 4, side=56) + noise * random.standard_normal((40, 4, 56, 56), np.float32)
    points, scores = (each.numpy() for each in heatmaps_to_keypoints(heatmaps, torch.from_numpy(rois)))

    answer = finish("heatmap_keypoints", KEYPOINTS, rois, heatmaps=heatmaps, rois=rois, output_transform=[2, 3, 0, 0])

    found = answer["detection_keypoints"] / (2, 3, 1)
    elsewhere = np.argwhere(np.abs(found - points).max(2) > 1e-3)
    assert len(elsewhere) < 4
    for row, point in elsewhere:  # on a smooth peak, two pixels can be equal but for rounding
        size = np.maximum(rois[row, 2:] - rois[row, :2], 1)
        x, y = ((found[row, point, :2] - rois[row, :2]) / size * np.ceil(size)).astype(int)
        pixels = interpolate(heatmaps[row][None], np.ceil(size)[::-1].astype(int).tolist(), mode="bicubic")
        assert pixels[0, point, y, x] == pytest.approx(scores[row, point], abs=2e-6)
    np.testing.assert_allclose(answer["detection_keypoint_scores"], scores, atol=1e-4)


def test_a_box_larger_than_any_canvas_is_refused():
    with pytest.raises(ValueError, match="rois: expected sides of at most 8,192"):
        finish("heatmap_keypoints", KEYPOINTS, [[0, 0, 1, 1]], heatmaps=np.ones((1, 4, 56, 56)), rois=[[0, 0, 1e9, 9]])
