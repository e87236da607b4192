"""A seeded head with a row for each cell at strides 8, 16 and 32, as most one-stage detectors have."""

import torch
from torch import nn

from tests.detectors.tiny_detectors import CLASSES, HEIGHT, WIDTH

SIZE = torch.tensor([WIDTH, HEIGHT])


class Pyramid(nn.Module):
    """`finish(head, raw)` arranges the outputs. `raw` is [N,B,5+C]: offsets, log sizes and logits."""

    def __init__(self, finish, strides=(8, 16, 32)):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.levels = nn.ModuleList(nn.Conv2d(3, 5 + CLASSES, stride, stride) for stride in strides)
        cells = torch.tensor([(x, y, s) for s in strides for y in range(HEIGHT // s) for x in range(WIDTH // s)])
        self.finish, self.cells, self.strides = finish, cells[:, :2], cells[:, 2:]
        self.eval().requires_grad_(False)

    def forward(self, images):
        return self.finish(
            self, torch.cat([level(images - 0.5).flatten(2) for level in self.levels], 2).transpose(1, 2)
        )

    def centred(self, raw):
        return torch.cat([raw[..., :2] + self.cells + 0.5, raw[..., 2:4].exp()], 2) * self.strides

    def corners(self, raw):
        centres, sizes = self.centred(raw).chunk(2, 2)
        return torch.cat([centres - sizes / 2, centres + sizes / 2], 2)


def undecoded(_, raw):
    return torch.cat([raw[..., :4], raw[..., 4:].sigmoid()], 2)


def decoded(head, raw):
    return torch.cat([head.centred(raw), raw[..., 4:].sigmoid()], 2)


def best_class_rows(head, raw):
    scores, classes = raw[..., 5:].sigmoid().max(2, keepdim=True)
    return torch.cat([head.corners(raw), scores, classes.float()], 2)
