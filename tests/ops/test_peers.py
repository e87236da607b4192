"""Seeded comparisons with the installed torchvision and ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from onnx import TensorProto, helper
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import AnchorGenerator, RegionProposalNetwork, concat_box_prediction_layers

import boxsieve
from tests.ops.cases import clustered_boxes
from tests.ops.reference.geometry import corners


def test_an_empty_list_of_boxes_keeps_nothing_as_in_torchvision(device):
    nothing = torch.tensor([])
    expected = torchvision.ops.batched_nms(nothing, nothing, nothing, 0.5).numpy()

    kept = device.run(boxsieve.batched_nms, nothing.numpy(), nothing.numpy(), nothing.numpy(), 0.5)

    np.testing.assert_array_equal(kept, expected, strict=True)


def _scene(seed, count):
    """Odd seeds give small whole numbers, so many IoUs equal a threshold, with empty and swapped boxes."""
    rng = np.random.default_rng(seed)
    boxes = clustered_boxes(rng, count, 8)
    if seed % 2:
        boxes = np.round(boxes / 5) * rng.choice([1, 0, -1], boxes.shape, p=[0.92, 0.04, 0.04])
    return rng, np.float32(boxes)


@pytest.mark.parametrize("threshold", [0.0, 0.2, 0.3, 0.5, 0.6, 0.7])
@pytest.mark.parametrize("seed", range(4))
def test_nms_matches_torchvision(device, seed, threshold):
    rng, boxes = _scene(seed, 900)
    boxes, scores = corners(boxes), np.float32(rng.integers(0, 300, 900))
    expected = torchvision.ops.nms(torch.from_numpy(boxes), torch.from_numpy(scores), threshold)
    np.testing.assert_array_equal(device.run(boxsieve.nms, boxes, scores, threshold), expected.numpy(), strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_batched_nms_matches_torchvision(device, seed):
    rng, boxes = _scene(seed, 1100)  # above 1,000 boxes, torchvision does not shift coordinates
    arrays = corners(boxes), np.float32(rng.permutation(1100)), rng.integers(0, 3, 1100)
    expected = torchvision.ops.batched_nms(*map(torch.from_numpy, arrays), 0.3)
    np.testing.assert_array_equal(device.run(boxsieve.batched_nms, *arrays, 0.3), expected.numpy(), strict=True)


@pytest.mark.parametrize(
    ("seed", "before", "after", "score_thresh"), [(0, 1000, 1000, 0.0), (1, 150, 200, 0.0), (2, 500, 900, 0.6)]
)
def test_fpn_proposals_match_torchvision_s_rpn(device, seed, before, after, score_thresh):
    rng, canvas, sizes = np.random.default_rng(seed), (200, 336), [(200, 300), (150, 336)]
    grids = [(25, 42), (13, 21), (7, 11), (4, 6)]
    ends = np.cumsum([6 * height * width for height, width in grids])
    distinct = rng.permutation(np.linspace(-3, 3, ends[-1], dtype=np.float32))  # torchvision leaves ties unordered
    logits = [part.reshape(2, 3, *grid) for part, grid in zip(np.split(distinct, ends[:-1]), grids, strict=True)]
    deltas = [np.float32(rng.normal(0, 0.4, (2, 12, *grid))) for grid in grids]
    generator = AnchorGenerator(((16,), (32,), (64,), (128,)), ((0.5, 1.0, 2.0),) * 4)
    rpn = RegionProposalNetwork(
        generator, torch.nn.Identity(), 0.7, 0.3, 256, 0.5, {"testing": before}, {"testing": after}, 0.7, score_thresh
    ).eval()
    torch_logits, torch_deltas = ([torch.from_numpy(level) for level in levels] for levels in (logits, deltas))
    anchors = generator(ImageList(torch.empty(2, 3, *canvas), sizes), torch_logits)
    objectness, flat_deltas = concat_box_prediction_layers(torch_logits, torch_deltas)
    decoded = rpn.box_coder.decode(flat_deltas, anchors).view(2, -1, 4)
    boxes, scores = rpn.filter_proposals(decoded, objectness, sizes, [level[0].size for level in logits])

    found = device.run(
        boxsieve.generate_fpn_proposals,
        logits,
        deltas,
        np.float32(sizes),
        [cell.numpy() for cell in generator.cell_anchors],
        anchor_strides=[(canvas[1] // width, canvas[0] // height) for height, width in grids],
        pre_nms_top_n=before,
        post_nms_top_n=after,
        score_thresh=score_thresh,
    )

    assert found.rpn_rois_num.tolist() == [len(each) for each in boxes]
    np.testing.assert_allclose(found.rpn_rois, torch.cat(boxes), rtol=0, atol=2e-4)
    np.testing.assert_allclose(found.rpn_roi_probs[:, 0], torch.cat(scores), rtol=5e-7)


def _onnx_runtime(inputs, center_point_box):
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in inputs.items()}
    graph = helper.make_graph(
        [helper.make_node("NonMaxSuppression", list(inputs), ["selected"], center_point_box=center_point_box)],
        "nms",
        [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in inputs.items()],
        [helper.make_tensor_value_info("selected", TensorProto.INT64, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize("seed", range(12))
def test_onnx_nms_matches_onnx_runtime(device, seed, center_point_box):
    rng, boxes = _scene(seed, 600)
    inputs = {
        "boxes": rng.permutation(boxes if center_point_box else corners(boxes)).reshape(2, 300, 4),
        "scores": np.float32(rng.integers(-20, 80, (2, 3, 300)) / 64),
        "max_output_boxes_per_class": np.int64([rng.choice([7, 100, 2**40])]),
        "iou_threshold": np.float32([rng.choice([0, 0.2, 0.3, 0.5, 0.6])]),
    } | ({"score_threshold": np.float32([0.25])} if seed % 3 else {})
    parameters = {name: array.item() for name, array in inputs.items() if array.ndim == 1}
    found = device.run(boxsieve.onnx_nms, **(inputs | parameters), center_point_box=center_point_box)
    np.testing.assert_array_equal(found, _onnx_runtime(inputs, center_point_box), strict=True)
