"""Overlaps and greedy NMS. Upright boxes are float32 rows of corners, rotated ones float64 polygons [4,2]."""

import numpy as np

f32 = np.float32


def _upright_intersection(box, others, pixel):
    w, h = (np.minimum(box[i + 2], others[:, i + 2]) - np.maximum(box[i], others[:, i]) + f32(pixel) for i in (0, 1))
    return np.maximum(w, 0) * np.maximum(h, 0)


def ios(box, others, pixel=0):
    return _upright_intersection(box, others, pixel) / np.minimum(_area(box, pixel), _area(others, pixel))


def upright_iou(box, others, pixel=0):
    intersection = _upright_intersection(box, others, pixel)
    return intersection / (_area(box, pixel) + _area(others, pixel) - intersection)


def _area(boxes, pixel):
    return (boxes[..., 2] - boxes[..., 0] + f32(pixel)) * (boxes[..., 3] - boxes[..., 1] + f32(pixel))


def ordered(boxes):
    return np.concatenate([np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1)


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def turned(centres, sizes, sin, cos):
    """Map each corner's offset (x, y) to (x cos - y sin, x sin + y cos)."""
    offsets = sizes.astype(float)[:, None] * [(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)]
    x, y, sin, cos = offsets[..., 0], offsets[..., 1], sin[:, None], cos[:, None]
    return centres[:, None] + np.stack([x * cos - y * sin, x * sin + y * cos], -1)


def polygons(boxes, to_radians=np.pi / 180):
    """From (cx, cy, w, h, counter-clockwise angle)."""
    angle = boxes[:, 4].astype(float) * to_radians
    return turned(boxes[:, :2], boxes[:, 2:4], -np.sin(angle), np.cos(angle))


def _polygon_area(points):
    return abs(sum(x0 * y1 - x1 * y0 for (x0, y0), (x1, y1) in zip(points, points[1:] + points[:1], strict=True))) / 2


def _intersection(points, window):
    for (x0, y0), (x1, y1) in zip(window, window[1:] + window[:1], strict=True):
        sides, inside = [(x1 - x0) * (y - y0) - (y1 - y0) * (x - x0) for x, y in points], []
        for index, (x, y) in enumerate(points):
            if (sides[index - 1] < 0) != (sides[index] < 0):
                (px, py), share = points[index - 1], sides[index - 1] / (sides[index - 1] - sides[index])
                inside.append((px + share * (x - px), py + share * (y - py)))
            if sides[index] >= 0:
                inside.append((x, y))
        points = inside
    return _polygon_area(points)


def _rectangle_area(quads):
    (ux, uy), (vx, vy) = ([quads[..., corner, axis] - quads[..., 0, axis] for axis in (0, 1)] for corner in (1, 3))
    return abs(ux * vy - uy * vx)


def _circle(quads):
    x0, y0, x2, y2 = quads[..., 0, 0], quads[..., 0, 1], quads[..., 2, 0], quads[..., 2, 1]
    return (x0 + x2) / 2, (y0 + y2) / 2, np.sqrt((x2 - x0) ** 2 + (y2 - y0) ** 2) / 2


def polygon_iou(polygon, others):
    area, areas, intersection = _rectangle_area(polygon), _rectangle_area(others), np.zeros(len(others))
    (x, y, radius), (xs, ys, radii) = _circle(polygon), _circle(others)
    for index in np.flatnonzero(((xs - x) ** 2 + (ys - y) ** 2 < (radii + radius) ** 2) & (areas > 0) & (area > 0)):
        intersection[index] = _intersection((others[index] - polygon[0]).tolist(), (polygon - polygon[0]).tolist())
    return (intersection / (area + areas - intersection)).astype(f32)


def iou(box, others, pixel=0):
    return polygon_iou(box, others) if others.ndim == 3 else upright_iou(box, others, pixel)


def _covariances(boxes):
    sin, cos = np.sin(boxes[:, 4]), np.cos(boxes[:, 4])
    turns = np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)
    return turns * (boxes[:, None, 2:4] ** 2 / 12) @ turns.transpose(0, 2, 1)


def prob_iou(box, others):
    """Of (cx, cy, w, h, clockwise radians), in float64. For boxes so large that Ultralytics' epsilons do not count."""
    box, others = box[None].astype(float), others.astype(float)
    own, theirs, offsets = _covariances(box), _covariances(others), (others - box)[:, :2, None]
    mean, det = (own + theirs) / 2, np.linalg.det
    distance = (offsets * np.linalg.solve(mean, offsets)).sum((1, 2)) / 8
    distance += np.log(det(mean) / np.sqrt(det(own) * det(theirs))) / 2
    return 1 - np.sqrt(np.maximum(1 - np.exp(-distance), 0))


def above(threshold):
    return lambda overlap: overlap > f32(threshold)


def above_float64(threshold):
    return lambda overlap: overlap.astype(float) > threshold


def at_least(threshold):
    return lambda overlap: overlap >= f32(threshold)


def not_at_most(threshold):
    return lambda overlap: ~(overlap <= f32(threshold))


def finite(boxes):
    return np.isfinite(boxes).all(tuple(range(1, boxes.ndim)))


def best_first(scores, passing=True, top=None):
    """Indices by descending score, then ascending index."""
    indices = np.flatnonzero(passing & ~np.isnan(scores))
    return indices[np.argsort(-scores[indices], kind="stable")][:top]


def fast(boxes, order, threshold, *, groups=None, limit=None):
    """Return the entries of `order` that no earlier entry overlaps by a ProbIoU above the threshold."""
    kept, order = [], order[finite(boxes[order])]
    for rank, index in enumerate(order):
        better = order[:rank] if groups is None else order[:rank][groups[order[:rank]] == groups[index]]
        if len(kept) != limit and not (prob_iou(boxes[index], boxes[better]) > threshold).any():
            kept.append(index)
    return np.array(kept, int)


def greedy(boxes, order, suppresses, *, groups=None, pixel=0, limit=None, measure=iou):
    """Return the entries of `order` that survive."""
    kept, rest = [], order[finite(boxes[order])]
    while len(rest) and len(kept) != limit:
        best, rest = rest[0], rest[1:]
        kept.append(best)
        rivals = np.arange(len(rest)) if groups is None else np.flatnonzero(groups[rest] == groups[best])
        rest = np.delete(rest, rivals[suppresses(measure(boxes[best], boxes.take(rest[rivals], 0), pixel))])
    return np.array(kept, int)
