"""torchvision's Faster R-CNN as two networks with no data-dependent shape, so that TensorRT can batch them.

N counts images, K proposals, C classes with the background, and A anchors per position.
"""

from typing import Any

import torch
import torchvision
from torch import nn

LEVELS = range(5)  # strides 4 to 64
POOLED_LEVELS = range(4)  # the coarsest level only proposes
_MIN_BOX_SIDE = 1e-2


class Backbone(nn.Module):
    """Returns the pooled levels' features, then every level's scores [N,A,H,W], then its deltas [N,4A,H,W]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.backbone, self.rpn_head = model.backbone, model.rpn.head

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = list(self.backbone(images).values())
        scores, deltas = self.rpn_head(features)
        return (*features[: len(POOLED_LEVELS)], *scores, *deltas)


class BoxHead(nn.Module):
    """Returns `scores` [N,K,C] and `boxes` [N,K,4C], clipped to `im_shape`."""

    def __init__(self, model: nn.Module, proposals: int) -> None:
        super().__init__()
        heads = model.roi_heads
        self.head, self.predictor, self.coder = heads.box_head, heads.box_predictor, heads.box_coder
        self.pooled_size, self.sampling_ratio = heads.box_roi_pool.output_size[0], heads.box_roi_pool.sampling_ratio
        self.canonical_side = heads.box_roi_pool.canonical_scale
        self.canonical_stride = 2**heads.box_roi_pool.canonical_level
        self.proposals, self.classes = proposals, heads.box_predictor.cls_score.out_features

    def forward(
        self, rois: torch.Tensor, im_shape: torch.Tensor, *features: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits, deltas = self.predictor(self.head(self._pool(rois, features)))
        scores = logits.softmax(-1).reshape(-1, self.proposals, self.classes)
        low, high = self._decode(rois, deltas.reshape(-1, self.proposals, self.classes, 4))
        limit = torch.cat([im_shape[:, 1:2], im_shape[:, 0:1]], -1)[:, None, None]
        low, high = torch.minimum(low.relu(), limit), torch.minimum(high.relu(), limit)
        # torchvision drops tiny boxes before NMS, and `box_with_nms_limit` has no size filter.
        scores = scores * ((high - low).amin(-1) >= _MIN_BOX_SIDE).float()
        return scores, torch.cat([low, high], -1).reshape(-1, self.proposals, 4 * self.classes)

    def _pool(self, rois: torch.Tensor, features: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Pool every RoI on every level and then choose, since a level's share of the RoIs depends on the data."""
        image_ids = torch.arange(rois.shape[0])[:, None].expand(-1, self.proposals).reshape(-1)
        rois = rois.reshape(-1, 4)
        sizes = rois[:, 2:] - rois[:, :2]
        sides = (sizes[:, :1] * sizes[:, 1:]).sqrt()[:, :, None, None]
        pooled = None
        for level, feature in enumerate(features):
            stride = 4 * 2**level
            aligned = _RoiAlign.apply(feature, rois, image_ids, 1 / stride, self.pooled_size, self.sampling_ratio)
            # torchvision's level is floor(canonical level + log2(side / canonical side) + 1e-6).
            smallest_side = self.canonical_side * stride / self.canonical_stride * 2**-1e-6
            pooled = aligned if pooled is None else torch.where(sides >= smallest_side, aligned, pooled)
        return pooled

    def _decode(self, rois: torch.Tensor, deltas: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        deltas = deltas / torch.tensor(self.coder.weights)
        sizes = rois[:, :, None, 2:] - rois[:, :, None, :2]
        centres = deltas[..., :2] * sizes + (rois[:, :, None, :2] + 0.5 * sizes)
        halves = 0.5 * (deltas[..., 2:].clamp(max=self.coder.bbox_xform_clip).exp() * sizes)
        return centres - halves, centres + halves


class _RoiAlign(torch.autograd.Function):
    """Exports as ONNX's node alone, with integer image ids. torchvision's export takes them from a float column."""

    @staticmethod
    def forward(
        _: Any, feature: torch.Tensor, rois: torch.Tensor, image_ids: torch.Tensor, scale: float, size: int, ratio: int
    ) -> torch.Tensor:
        return torchvision.ops.roi_align(feature, torch.cat([image_ids[:, None], rois], 1), size, scale, ratio)

    @staticmethod
    def symbolic(graph: Any, feature: Any, rois: Any, image_ids: Any, scale: float, size: int, ratio: int) -> Any:
        return graph.op(
            "RoiAlign",
            feature,
            rois,
            image_ids,
            coordinate_transformation_mode_s="output_half_pixel",
            mode_s="avg",
            output_height_i=size,
            output_width_i=size,
            sampling_ratio_i=ratio,  # TensorRT 10 and ONNX disagree on the default
            spatial_scale_f=scale,
        )
