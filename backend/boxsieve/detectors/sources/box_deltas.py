"""torchvision's `BoxCoder` and its clipping, in operations that keep the batch axis free."""

from typing import Any

import torch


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
