"""An R-CNN's boxes from two networks with no data-dependent shape, so that TensorRT can batch them.

N counts images, K proposals, C classes with the background, and A anchors per position.
"""

import torch
from torch import nn

from boxsieve.detectors.sources.torchvision_ops import clipped_corners, pool_rois

STRIDES = (4, 8, 16, 32, 64)
LEVELS = range(len(STRIDES))
POOLED_LEVELS = range(4)  # the coarsest level only proposes
_MIN_BOX_SIDE = 1e-2


class Backbone(nn.Module):
    """Returns the pooled levels' features, then every level's scores [N,A,H,W], then its deltas [N,4A,H,W]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.backbone, self.rpn_head = model.backbone, model.rpn.head
        corners = model.rpn.anchor_generator.cell_anchors[-1]
        per_pixel = torch.cat([1 / (corners[:, 2:] - corners[:, :2]), torch.zeros(len(corners), 2)], 1)
        # [4A,1,1] each: the change in the coarsest level's deltas that moves a box one pixel down, and to the right.
        self.down, self.right = ((per_pixel * torch.eye(4)[axis]).view(-1, 1, 1) for axis in (1, 0))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = list(self.backbone(images).values())
        scores, deltas = self.rpn_head(features)
        return (*features[: len(POOLED_LEVELS)], *scores, *deltas[:-1], self._with_stride_of_64(deltas[-1], images))

    def _with_stride_of_64(self, deltas: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        """torchvision spaces anchors by the image's side over the level's, such as 800 // 13 = 61.

        The proposals' strides are fixed, so the deltas make up the difference.
        """
        down, right = (
            (torch.arange(deltas.shape[axis]) * (images.shape[axis] // deltas.shape[axis] - STRIDES[-1])).float()
            for axis in (2, 3)
        )
        return deltas + (self.down * down[:, None] + self.right * right)


class BoxHead(nn.Module):
    """Returns `scores` [N,K,C] and `boxes` [N,K,4C], clipped to `im_shape`."""

    def __init__(self, model: nn.Module, proposals: int) -> None:
        super().__init__()
        heads = model.roi_heads
        self.head, self.predictor, self.coder = heads.box_head, heads.box_predictor, heads.box_coder
        self.pooler = heads.box_roi_pool
        self.proposals, self.classes = proposals, heads.box_predictor.cls_score.out_features

    def forward(
        self, rois: torch.Tensor, im_shape: torch.Tensor, *features: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits, deltas = self.predictor(self.head(pool_rois(self.pooler, rois, features)))
        scores = logits.softmax(-1).reshape(-1, self.proposals, self.classes)
        deltas = deltas.reshape(-1, self.proposals, self.classes, 4)
        low, high = clipped_corners(self.coder, rois[:, :, None], deltas, im_shape[:, None, None])
        # torchvision drops tiny boxes before NMS, and `box_with_nms_limit` has no size filter.
        scores = scores * ((high - low).amin(-1) >= _MIN_BOX_SIDE).float()
        return scores, torch.cat([low, high], -1).reshape(-1, self.proposals, 4 * self.classes)
