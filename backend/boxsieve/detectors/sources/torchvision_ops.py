"""torchvision's box decoding and RoI pooling, in operations that keep the batch axis free."""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from torch import nn


def clipped_corners(
    coder: Any, anchors: torch.Tensor, deltas: torch.Tensor, im_shape: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the top left corners and the bottom right ones. The three tensors broadcast but for their last axis."""
    deltas = deltas / torch.tensor(coder.weights)
    sizes = anchors[..., 2:] - anchors[..., :2]
    centres = deltas[..., :2] * sizes + (anchors[..., :2] + 0.5 * sizes)
    halves = 0.5 * (deltas[..., 2:].clamp(max=coder.bbox_xform_clip).exp() * sizes)
    limit = torch.cat([im_shape[..., 1:], im_shape[..., :1]], -1)
    return torch.minimum((centres - halves).relu(), limit), torch.minimum((centres + halves).relu(), limit)


def pool_rois(pooler: nn.Module, rois: torch.Tensor, features: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return [N*K,channels,side,side] for `rois` [N,K,4], from `features` at strides of 4 and up.

    Every RoI is pooled on every level and one is chosen, since a level's share of the RoIs depends on the data.
    """
    image_ids = torch.arange(rois.shape[0])[:, None].expand(-1, rois.shape[1]).reshape(-1)
    rois = rois.reshape(-1, 4)
    sizes = rois[:, 2:] - rois[:, :2]
    sides = (sizes[:, :1] * sizes[:, 1:]).sqrt()[:, :, None, None]
    pooled = None
    for level, feature in enumerate(features):
        stride = 4 * 2**level
        aligned = _RoiAlign.apply(feature, rois, image_ids, 1 / stride, pooler.output_size[0], pooler.sampling_ratio)
        # torchvision's level is floor(canonical level + log2(side / canonical side) + 1e-6).
        smallest_side = pooler.canonical_scale * stride / 2**pooler.canonical_level * 2**-1e-6
        pooled = aligned if pooled is None else torch.where(sides >= smallest_side, aligned, pooled)
    return pooled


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
