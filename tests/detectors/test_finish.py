"""The steps that bring keypoints, corners and masks to a photo's pixels, on the CPU and on the emulated GPU."""

import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from pycocotools import mask as coco

from boxsieve.steps.canvas import Canvas
from boxsieve.steps.finish import mask_edges
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig, TensorConfig, parameter_text
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests import emulator
from tests.detectors.emulated_server import GPU

CANVAS = Canvas(64, 96)
GEOMETRY = ("output_transform", "output_size")
MASKS = {"detection_masks": TensorConfig("TYPE_STRING", (-1,))}


def model_for(operator, tensors, outputs, device_id=None, **parameters):
    inputs = {
        name: TensorConfig(f"TYPE_{x.dtype.name.upper().replace('FLOAT', 'FP')}", (-1,) * (x.ndim - 1))
        for name, x in tensors.items()
    }
    outputs = {name: each or inputs[name] for name, each in outputs.items()}
    texts = {name: parameter_text(value) for name, value in {"operator": operator, **parameters}.items()}
    return Model(ModelConfig("finish", texts, inputs, outputs, device_id=device_id), Totals(), print)


def on_gpu(tensors):
    return {name: x if name in GEOMETRY else emulator.upload(x, GPU) for name, x in tensors.items()}


def ask(model, tensors):
    (answer,) = model.execute([Request(tensors, {})])
    if isinstance(answer, Exception):
        raise answer
    return answer


def geometry(*sizes, canvas=CANVAS):
    return {
        "output_transform": np.float32([canvas.transform_to_photo(*size) for size in sizes]),
        "output_size": np.float32([size[::-1] for size in sizes]),
    }


def mask_inputs(*sizes, rows=6, channels=4, canvas=CANVAS):
    """The first box is the whole photo, and the last row is padding."""
    random, images = np.random.default_rng(0), len(sizes)
    corners = np.sort(random.random((images, rows, 2, 2)), axis=2)
    corners[:, 0] = [[0, 0], [1, 1]]
    return geometry(*sizes, canvas=canvas) | {
        "prototypes": random.standard_normal((images, channels, canvas.height // 4, canvas.width // 4), np.float32),
        "coefficients": random.standard_normal((images, rows, channels), np.float32),
        "detection_boxes": np.float32(corners * np.array(sizes)[:, None, None]).reshape(images, rows, 4),
        "num_detections": np.full((images, 1), rows - 1, np.int32),
    }


def masks_model(tensors, device_id=None, outputs=MASKS, canvas=CANVAS, **parameters):
    return model_for("masks", tensors, outputs, device_id, canvas_extent=[canvas.width, canvas.height], **parameters)


def decoded(masks, width, height):
    return coco.decode([{"size": [height, width], "counts": each} for each in masks]).transpose(2, 0, 1)


# Their borders ask for every enlargement of the logits. Some are smaller than the prototypes.
SIZES = [(96, 64), (96, 56), (96, 60), (96, 61), (333, 517), (500, 123), (24, 16), (7, 5), (1, 1), (400, 1), (1, 300)]


@pytest.mark.parametrize("size", SIZES)
def test_masks_are_ultralytics_own_and_equal_on_both_sides(size, ultralytics, gpu):
    tensors = mask_inputs((50, 40), size)
    prototypes, coefficients, boxes = (
        torch.tensor(tensors[x][1]) for x in ("prototypes", "coefficients", "detection_boxes")
    )
    expected = ultralytics.utils.ops.process_mask_native(prototypes, coefficients[:5], boxes[:5], size[::-1]).numpy()
    model = masks_model(tensors, GPU)
    gpu.reset_counts()

    masks = ask(masks_model(tensors), tensors)["detection_masks"]
    gpu_masks = ask(model, on_gpu(tensors))["detection_masks"]

    assert (decoded(masks[1, :5], *size) != expected).sum() <= 2  # a logit may be within rounding of 0
    assert masks[1, 0] == coco.encode(np.asfortranarray(decoded(masks[1, :1], *size)[0]))["counts"]
    assert masks[1, 5] == b""
    assert masks.tolist() == gpu_masks.tolist()
    assert (gpu.waits, [each.kernel for each in gpu.launches]) == (1, ["mask_edges", "mask_edges", "gather_pieces"])


def test_half_prototypes_and_boxes_that_are_no_boxes(gpu):
    tensors = mask_inputs((200, 150))
    tensors["detection_boxes"][0, 1:5] = [
        [np.nan, 0, 9, 9],
        [90, 90, 10, 10],
        [5.2, 0, 5.8, 99],
        [-np.inf, -9, 1e30, 150],
    ]
    tensors["coefficients"][0, 4] = tensors["coefficients"][0, 0]
    halves = tensors | {"prototypes": np.float16(tensors["prototypes"])}
    (expected,) = ask(masks_model(tensors), tensors | {"prototypes": np.float32(halves["prototypes"])})[
        "detection_masks"
    ]

    for answer in ask(masks_model(halves), halves), ask(masks_model(halves, GPU), on_gpu(halves)):
        assert answer["detection_masks"].tolist() == [expected.tolist()]
    assert decoded(expected[:5], 200, 150).any(axis=(1, 2)).tolist() == [True, False, False, False, True]
    assert expected[4] == expected[0]


def test_more_edges_than_usual_cost_one_more_wait(gpu, monkeypatch):
    tensors = mask_inputs((200, 150))
    expected, model = ask(masks_model(tensors), tensors)["detection_masks"].tolist(), masks_model(tensors, GPU)
    monkeypatch.setattr(mask_edges, "USUAL_EDGES", 100)
    gpu.reset_counts()

    assert ask(model, on_gpu(tensors))["detection_masks"].tolist() == expected
    assert gpu.waits == 2
    assert ask(model, tensors)["detection_masks"].tolist() == expected


@pytest.mark.parametrize("place", [dict, on_gpu])
def test_an_empty_mask_takes_its_detection_away(place, gpu):
    tensors = mask_inputs((200, 150)) | {"detection_indices": np.int32([[10, 11, 12, 13, 14, -1]])}
    tensors["detection_boxes"][0, :5], tensors["coefficients"][0, [0, 3]] = [10, 10, 190, 140], 0
    outputs = MASKS | dict.fromkeys(["num_detections", "detection_indices", "detection_boxes"])
    (all_masks,) = ask(masks_model(tensors), tensors)["detection_masks"]

    answer = ask(masks_model(tensors, GPU, outputs, drop_empty=True), place(tensors))

    assert answer["num_detections"].tolist() == [[3]]
    assert answer["detection_indices"].tolist() == [[11, 12, 14, -1, -1, -1]]
    assert answer["detection_masks"].tolist() == [[*all_masks[[1, 2, 4]], b"", b"", b""]]
    assert not answer["detection_boxes"][0, 3:].any()


BAD_MASK_INPUTS = {
    "limit_mask_runs of 3,000": geometry((900, 600)) | {"detection_boxes": np.float32([[[0, 0, 900, 600]] * 6])},
    "num_detections: expected 0 to 6, got 7": {"num_detections": np.int32([[7]])},
    "coefficients: expected shape [1, 6, 4]": {"coefficients": np.zeros((1, 6, 5), np.float32)},
    "prototypes: expected shape": {"prototypes": np.zeros((1, 4, 0, 24), np.float32)},
    "output_size: masks need a photo with sides": {"output_size": np.float32([[1, 1e8]])},
    "output_transform: expected finite numbers": {"output_transform": np.float32([[0, 1, 0, 0]])},
}


@pytest.mark.parametrize("place", [dict, on_gpu])
@pytest.mark.parametrize("message", BAD_MASK_INPUTS)
def test_a_bad_request_is_refused_and_harms_no_other(message, place, gpu):
    good = mask_inputs((48, 32))
    model = masks_model(good, GPU, limit_mask_runs=3000)

    refusal, answer = model.execute([Request(place(each), {}) for each in (good | BAD_MASK_INPUTS[message], good)])

    assert isinstance(refusal, ValueError)
    assert message in str(refusal)
    assert answer["detection_masks"].tolist() == ask(model, good)["detection_masks"].tolist()


def test_masks_of_a_50_megapixel_photo_need_less_memory_than_one_would_as_bits():
    size, canvas = (8660, 5774), Canvas(640, 640)
    tensors = mask_inputs(size, rows=21, channels=32, canvas=canvas)
    tensors["prototypes"][0] = [cv2.resize(each[:6, :6], (160, 160)) for each in tensors["prototypes"][0]]
    model = masks_model(tensors, canvas=canvas)

    tracemalloc.start()
    (masks,) = ask(model, tensors)["detection_masks"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < size[0] * size[1] / 8
    assert 0.2 < coco.area({"size": size[::-1], "counts": masks[0]}) / (size[0] * size[1]) < 0.8


@pytest.mark.parametrize("place", [dict, on_gpu])
def test_keypoints_by_candidate_get_a_confidence_and_the_photos_pixels(place, gpu):
    tensors = geometry((192, 64)) | {
        "keypoints": np.float32([[[[0, 0], [0, 0]], [[10, 20], [-5, 60]], [[48, 32], [96, 48]]]]),
        "detection_indices": np.int32([[2, 1, -1]]),
        "detection_boxes": np.zeros((1, 3, 4), np.float32),
        "num_detections": np.int32([[2]]),
    }
    outputs = {"detection_keypoints": TensorConfig("TYPE_FP32", (3, 2, 3))}

    free, clipped = (
        ask(model_for("keypoints", tensors, outputs, GPU, values_per_point=2, clip=clip), place(tensors))
        for clip in (False, True)
    )

    best, padding = [[96, 32, 1], [192, 64, 1]], [[0, 0, 0]] * 2
    assert free["detection_keypoints"].tolist() == [[best, [[20, 8, 1], [-10, 88, 1]], padding]]
    assert clipped["detection_keypoints"].tolist() == [[best, [[20, 8, 1], [0, 64, 1]], padding]]


def test_corners_are_ultralytics_own_and_the_box_encloses_them(ultralytics):
    oriented = np.float32(np.random.default_rng(0).random((1, 9, 5)) * [500, 500, 90, 90, 7])
    tensors = {"detection_boxes": oriented, "num_detections": np.int32([[8]])}
    outputs = {
        "detection_boxes": TensorConfig("TYPE_FP32", (9, 4)),
        "detection_corners": TensorConfig("TYPE_FP32", (9, 4, 2)),
    }

    answer = ask(model_for("corners", tensors, outputs), tensors)

    expected = ultralytics.utils.ops.xywhr2xyxyxyxy(oriented[0, :8])
    np.testing.assert_allclose(answer["detection_corners"][0, :8], expected, atol=1e-3)
    np.testing.assert_allclose(answer["detection_boxes"][0, :8], np.c_[expected.min(1), expected.max(1)], atol=1e-3)
    assert not answer["detection_corners"][0, 8].any()
