"""Graphs with the inputs, NMS nodes and outputs that toolkits give them, around a tiny seeded network."""

import warnings

import torch
from torch import nn

from tests.detectors.tiny_detectors import HEIGHT, WIDTH, TinyHead, corners

PIXELS = torch.zeros(1, 3, HEIGHT, WIDTH)
PAIR = TinyHead(lambda centres, sizes, logits, _: (corners(centres, sizes), logits.sigmoid()))
SCORE, IOU = 0.7, 0.3
TARGET_SIZES = {"orig_target_sizes": torch.tensor([[288, 128]])}


class _Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def save_with_inputs(forward, path, inputs, outputs=("output0",), *, dynamic=True, opset=17):
    axes = {name: {0: "batch"} for name in inputs if dynamic}
    names = {"input_names": [*inputs], "output_names": [*outputs], "dynamic_axes": axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(_Function(forward), (*inputs.values(),), path, dynamo=False, opset_version=opset, **names)
    return path


class _OnnxNms(torch.autograd.Function):
    """While tracing, it picks any three boxes."""

    @staticmethod
    def forward(_, boxes, scores, per_class, centred):
        return torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 2]])

    @staticmethod
    def symbolic(graph, boxes, scores, per_class, centred):
        limits = [graph.op("Constant", value_t=torch.tensor([each])) for each in (per_class, IOU, SCORE)]
        selected = graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=centred)
        return selected.setType(boxes.type().with_dtype(torch.int64).with_sizes([None, 3]))


def picks(boxes, scores, per_class=100, centred=0):
    """Return the image, class and row of each detection. `scores` is [N,R,C]."""
    selected = _OnnxNms.apply(boxes, scores.transpose(1, 2), per_class, centred)
    return selected[:, 0], selected[:, 1], selected[:, 2]


def flat_rows(boxes, scores, picked):
    """As YOLO-NAS: image, corners, score and class."""
    image, label, row = picked
    single = [each[:, None].to(boxes.dtype) for each in (image, scores[image, row, label], label)]
    return torch.cat([single[0], boxes[image, row], *single[1:]], 1)


def nas_flat(pixels, limit=100):
    boxes, scores = PAIR(pixels)
    return flat_rows(boxes, scores, picks(boxes, scores, limit))[:limit]


def nas_batch(pixels, limit=100):
    """For two images: a count, then boxes, scores and classes that are padded with -1."""
    boxes, scores = PAIR(pixels)
    rows = flat_rows(boxes, scores, picks(boxes, scores, limit))
    own = [rows[rows[:, 0] == image][:, 1:] for image in range(2)]
    padded = torch.stack([torch.cat([each, torch.full((limit, 6), -1.0)])[:limit] for each in own])
    counts = (rows[None, :, 0] == torch.arange(2.0)[:, None]).sum(1, keepdim=True).clamp_max(limit)
    return counts, padded[..., :4], padded[..., 4], padded[..., 5].long()


def paddle(pixels, scale_factor, keep=12, plus_one=False):
    """As Paddle2ONNX writes multiclass_nms, for one image: rows of class, score and corners, and their count."""
    boxes, scores = PAIR(pixels)
    boxes = boxes / scale_factor.flip(1).repeat(1, 2)[:, None]
    compared = torch.cat([boxes[..., :2], boxes[..., 2:] + 1], 2) if plus_one else boxes
    _, label, row = picks(compared, scores, 1000)
    found = scores.transpose(1, 2).reshape(-1)[label * boxes.shape[1] + row]
    count = torch.cat([torch._shape_as_tensor(found), torch.tensor([keep])]).min()
    best = found.topk(count).indices
    rows = torch.cat([label[best].float().view(1, -1, 1), found[best].view(1, -1, 1), boxes[:, row[best]]], 2)[0]
    return rows, torch._shape_as_tensor(rows)[:1].int()


def yolov7(pixels, apart=640):
    """One class for each box, and boxes moved apart by it: rows of image, corners, class and score."""
    boxes, scores = PAIR(pixels)
    best, labels = scores.max(2, keepdim=True)
    image, _, row = picks(boxes + labels.float() * apart, best)
    return torch.cat([image[:, None].float(), boxes[image, row], labels[image, row].float(), best[image, row]], 1)


class _BatchedNms(torch.autograd.Function):
    @staticmethod
    def forward(_, boxes, scores, attributes):
        rows = torch.zeros(len(boxes), attributes["keep_topk_i"], dtype=torch.int32)
        return torch.zeros(*rows.shape, 5), rows, rows.clone()

    @staticmethod
    def symbolic(graph, boxes, scores, attributes):
        return graph.op("mmdeploy::TRTBatchedNMS", boxes, scores, outputs=3, **attributes)


def mmdeploy(pixels, topk=5000, background=-1):
    boxes, scores = PAIR(pixels)
    attributes = {"num_classes_i": 3, "background_label_id_i": background, "topk_i": topk, "keep_topk_i": 40}
    attributes |= {"iou_threshold_f": IOU, "score_threshold_f": SCORE, "return_index_i": 1}
    return _BatchedNms.apply(boxes[:, :, None], scores, attributes | {"is_normalized_i": 0, "clip_boxes_i": 0})


def rt_detr(pixels, orig_target_sizes):
    """As its authors' post-processor: the best 20 pairs of a box and a class, in the photo's pixels."""
    boxes, scores = PAIR(pixels)
    boxes = boxes / torch.tensor([WIDTH, HEIGHT] * 2) * orig_target_sizes.repeat(1, 2)[:, None]
    best, places = scores.flatten(1).topk(20)
    return places - places // 3 * 3, boxes.gather(1, (places // 3)[..., None].repeat(1, 1, 4)), best
