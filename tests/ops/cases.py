"""Seeded random calls of every operator: all options, with ties, degenerate boxes and values that are not finite."""

import zlib

import numpy as np

import boxsieve

OPERATOR_NAMES = sorted(boxsieve.padded.__all__)
FORMS = {"exact": boxsieve, "padded": boxsieve.padded}
_IOUS = [0.1, 0.25, 0.3, 1 / 3, 0.5, 0.6, 0.7, 0.9, 1.0]
_LIMITS = [1, 2, 8, 9, 31, 64, 65, 257, 1025]
_FLAG = [False, True]


def random_call(name, seed, rows=None):
    """Return keyword arguments. `rows` is the number of boxes, or of a feature map's cells, per image."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed, rows or 0])
    return getattr(_Calls(rng, int(rng.integers(1, 70)) if rows is None else rows), name)()


def random_oriented_call(seed, rows=None):
    """`yolo_nms` with `rotated`. No box is empty and no threshold 0, where rounding would decide."""
    rng = np.random.default_rng([seed, rows or 0])
    calls = _Calls(rng, int(rng.integers(1, 70)) if rows is None else rows)
    calls.whole = False
    arguments = calls.yolo_nms()
    axis = 2 if arguments.get("objectness") else 1
    angles = np.expand_dims(calls.spoiled(rng.uniform(-4, 4, (calls.images, calls.rows))), axis)
    prediction = np.concatenate([arguments["prediction"], angles], axis)
    return arguments | {"prediction": prediction, "rotated": True, "iou_thres": calls.pick(_IOUS)}


def map_arrays(function, arguments):
    """Apply `function` to every array of a call, those of feature levels included."""

    def visit(value):
        if isinstance(value, list):
            return [visit(each) for each in value]
        return function(value) if isinstance(value, np.ndarray) else value

    return {name: visit(value) for name, value in arguments.items()}


def clustered_boxes(rng, count, per_object=4):
    """Return (cx, cy, w, h) rows, several on each object."""
    objects = count // per_object + 1
    owner = rng.integers(0, objects, count)
    centres = rng.uniform(0, 25 * objects**0.5, (objects, 2))[owner] + rng.normal(0, 2, (count, 2))
    return np.c_[centres, rng.uniform(6, 30, (objects, 2))[owner] * rng.uniform(0.8, 1.2, (count, 2))]


def disjoint_boxes(count):
    x, y = np.divmod(np.arange(count), 80)
    return np.float32(np.c_[x, y, x, y] * 20 + [0, 0, 10, 10])


class _Calls:
    def __init__(self, rng, rows):
        self.rng, self.rows = rng, rows
        self.images = self.pick([1, 2, 3] if rows < 1000 else [1])
        self.classes = self.pick([1, 2, 3, 5, 9] if rows < 200 else [1, 2, 3])
        self.tied, self.whole, self.broken = rng.random(3) < 0.35

    def pick(self, values):
        return values[self.rng.integers(len(values))]

    def options(self, **choices):
        """A value for most keywords. The others keep their defaults."""
        return {name: self.pick(values) for name, values in choices.items() if self.rng.random() < 0.75}

    def spoiled(self, values):
        values = np.array(values, np.float32)
        if self.broken:
            hit = self.rng.random(values.shape) < 0.02
            values[hit] = self.rng.choice([np.nan, -np.nan, np.inf, -np.inf], hit.sum())
        return values

    def scores(self, *shape, low=-0.1, high=1.0):
        values = self.rng.uniform(low, high, shape)
        return self.spoiled(np.round(values * 8) / 8 if self.tied else values)

    def per_class(self, classes):
        return self.rng.choice([0.0, 0.25, 0.5, 0.9], classes).tolist()

    def boxes(self, *shape, centred=False):
        """Whole coordinates put IoUs exactly on thresholds, and come with swapped corners and empty boxes."""
        boxes = clustered_boxes(self.rng, int(np.prod(shape)), 4 * int(np.prod(shape)) // max(self.rows, 1) + 1)
        if self.whole:
            boxes = np.round(boxes / 5)
            boxes[:, 2:] *= self.rng.choice([1, 0, -1], (len(boxes), 2), p=[0.9, 0.05, 0.05])
            boxes[:, :2] += 0 if centred else boxes[:, 2:] % 2 / 2
        if not centred:
            boxes = np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]
        return self.spoiled(boxes).reshape(*shape, 4)

    def rotated_boxes(self, *shape):
        count = int(np.prod(shape))
        angles = self.rng.choice([0, 30, -100, 400], count) + self.rng.normal(0, 8, count)
        boxes = np.c_[clustered_boxes(self.rng, count, 4 * count // max(self.rows, 1) + 1), angles]
        return self.spoiled(boxes).reshape(*shape, 5)

    def labels(self):
        return self.rng.choice([0, 1, -7, 1202, 2**31 - 1], self.rows).astype(self.pick([np.int32, np.int64]))

    def nms(self):
        threshold = self.pick([*_IOUS, 0.0, -0.5, 2.0])
        return {"boxes": self.boxes(self.rows), "scores": self.scores(self.rows), "iou_threshold": threshold}

    def batched_nms(self):
        return self.nms() | {"idxs": self.labels()}

    def nms_rotated(self):
        boxes, unit = self.rotated_boxes(self.rows), self.pick(["degrees", "radians"])
        boxes[:, 4] *= 1 if unit == "degrees" else np.pi / 180
        arguments = {"boxes": boxes, "unit": unit, "clockwise": self.pick(_FLAG)}
        return self.nms() | arguments | self.options(idxs=[self.labels(), None])

    def _class_major(self, centred=False):
        boxes = self.boxes(self.images, self.rows, centred=centred)
        return {"boxes": boxes, "scores": self.scores(self.images, self.classes, self.rows, low=-1.2)}

    def onnx_nms(self):
        options = self.options(iou_threshold=[*_IOUS, 0.0], score_threshold=[-0.5, 0.0, 0.5], center_point_box=[0, 1])
        options["max_output_boxes_per_class"] = self.pick([*_LIMITS, 0, -1, 2**63 - 1])
        return self._class_major(options.get("center_point_box")) | options

    def tvm_all_class_nms(self):
        return self._class_major() | self.options(
            max_output_boxes_per_class=[*_LIMITS, 0],
            iou_threshold=[*_IOUS, 0.0],
            score_threshold=[-2.0, 0.0, 0.5],
            output_format=["onnx", "tensorflow", "tensorflow"],
        )

    def combined_nms(self):
        return {
            "boxes": self.boxes(self.images, self.rows, self.pick([1, self.classes])) / np.float32(64),
            "scores": self.scores(self.images, self.rows, self.classes),
            "max_output_size_per_class": self.pick(_LIMITS),
            "max_total_size": self.pick(_LIMITS),
        } | self.options(iou_threshold=[*_IOUS, 0.0], score_threshold=[0.0, 0.5], pad_per_class=_FLAG, clip_boxes=_FLAG)

    def efficient_nms(self):
        options = self.options(
            score_threshold=[0.0, 0.25, 0.5, 1.0, self.per_class(self.classes), self.per_class(self.classes)],
            iou_threshold=_IOUS,
            max_output_boxes=_LIMITS,
            background_class=[-1, -1, -1, 0, self.classes - 1],
            score_activation=_FLAG,
            box_coding=[0, 1],
            class_agnostic=_FLAG,
            max_output_boxes_per_class=[None, 1, 3, 33],
            pre_top_k=[None, *_LIMITS],
        )
        shape = self.images, self.rows, *self.pick([(), (1,), (self.classes,)])
        boxes = self.boxes(*shape, centred=options.get("box_coding"))
        if self.pick(_FLAG):
            options["anchors"] = self.boxes(self.pick([1, self.images]), self.rows, centred=options.get("box_coding"))
            boxes = self.spoiled(self.rng.normal(0, 0.3, boxes.shape))
        bounds = {"low": -4, "high": 4} if options.get("score_activation") else {}
        return {"boxes": boxes, "scores": self.scores(self.images, self.rows, self.classes, **bounds)} | options

    def yolo_nms(self):
        extras, options = (
            self.pick([0, 0, 1, 7]),
            self.options(
                conf_thres=[0.0, 0.5, self.per_class(self.classes)],
                iou_thres=[*_IOUS, 0.0],
                classes=[None, None, [0], sorted({self.classes // 2, self.classes - 1})],
                agnostic=_FLAG,
                multi_label=_FLAG,
                max_det=_LIMITS,
                objectness=_FLAG,
            ),
        )
        channels = self.scores(self.images, self.rows, options.get("objectness", 0) + self.classes + extras)
        rows = np.concatenate([self.boxes(self.images, self.rows, centred=True), channels], 2)
        prediction = rows if options.get("objectness") else np.ascontiguousarray(rows.transpose(0, 2, 1))
        return {"prediction": prediction, "nc": self.classes if extras else None} | options

    def retinanet_nms(self):
        shape, options = (self.images, self.rows), self.options(rotated=_FLAG)
        boxes = self.boxes(*shape)
        if options.get("rotated"):
            x, y, w, h, angle = np.moveaxis(self.rotated_boxes(*shape), 2, 0)
            length, angle = self.pick([1, self.rng.uniform(0.7, 1.2, shape)]), np.radians(np.nan_to_num(angle) % 360)
            with np.errstate(invalid="ignore"):
                columns = [x - w / 2, y - h / 2, x + w / 2, y + h / 2, length * np.sin(angle), length * np.cos(angle)]
            boxes = np.stack(columns, 2).astype(np.float32)
        return {
            "scores": self.scores(*shape),
            "boxes": boxes.reshape(self.images, -1),
            "classes": self.rng.choice(np.float32([0, 0.75, -0.5, 1, 1.5, 80]), shape),
            "nms_thresh": self.pick(_IOUS),
            "detections_per_im": self.pick(_LIMITS),
        } | options

    def _tvm_rows(self):
        shape = self.images, self.rows
        ids, scores, boxes = self.rng.integers(-1, 3, (*shape, 1)), self.scores(*shape, 1), self.boxes(*shape)
        columns, indices = self.pick(
            [
                ([ids, scores, boxes], {}),
                ([scores, boxes], {"score_index": 0, "coord_start": 1, "id_index": -1}),
                ([boxes, self.scores(*shape, 2), scores, ids], {"coord_start": 0, "score_index": 6, "id_index": 7}),
            ]
        )
        return {"data": np.concatenate(columns, 2).astype(np.float32)} | indices

    def get_valid_counts(self):
        arguments = self._tvm_rows() | self.options(score_threshold=[-1.0, 0.25, 0.5])
        return {name: value for name, value in arguments.items() if name != "coord_start"}

    def _row_counts(self):
        return self.rng.choice(np.int32([0, self.rows // 2, self.rows]), self.images, p=[0.1, 0.3, 0.6])

    def tvm_nms(self):
        indices = np.int32([self.rng.permutation(self.rows) for _ in range(self.images)])
        return (self._tvm_rows() | {"valid_count": self._row_counts(), "indices": indices}) | self.options(
            max_output_size=[*_LIMITS, 0],
            iou_threshold=[*_IOUS, 0.0],
            force_suppress=_FLAG,
            top_k=[*_LIMITS, 0],
            return_indices=[False, False, False, True],
            invalid_to_bottom=_FLAG,
        )

    def box_with_nms_limit(self):
        classes, small = self.classes + 1, self.rows < 100
        options = self.options(
            score_thresh=[-1.0, 0.25, 0.5, self.per_class(classes)],
            nms=[*_IOUS, 0.0],
            detections_per_im=[*_LIMITS, 0, -1],
            soft_nms_enabled=[False, True, True],
            # Among thousands of scores, the rounding of exp or of a rotated IoU would reorder some picks.
            soft_nms_method=["linear", "gaussian", "gaussian"] if small else ["linear"],
            soft_nms_sigma=[0.1, 2.0],
            soft_nms_min_score_thres=[-1.0, 0.0, 0.25],
            rotated=_FLAG if small else [False],
            cls_agnostic_bbox_reg=_FLAG,
            input_boxes_include_bg_cls=_FLAG,
            output_classes_include_bg_cls=_FLAG,
            legacy_plus_one=_FLAG,
        )
        if options.get("soft_nms_enabled") and (options.get("rotated") or options.get("soft_nms_method") == "gaussian"):
            self.tied = False
        per_row = (
            1 if options.get("cls_agnostic_bbox_reg") else classes - (not options.get("input_boxes_include_bg_cls", 1))
        )
        boxes = (self.rotated_boxes if options.get("rotated") else self.boxes)(self.images, self.rows, per_row)
        scores = self.scores(self.images, self.rows, classes)
        boxes = boxes.reshape(self.images, self.rows, per_row * boxes.shape[3])
        if self.pick(_FLAG):
            return {"scores": scores, "boxes": boxes} | options | self.options(num_rois=[self._row_counts()])
        edges = np.sort(self.rng.integers(0, self.images * self.rows + 1, self.images - 1))
        splits = np.diff([0, *edges, self.images * self.rows]).astype(self.pick([np.float32, np.int32]))
        options |= {"batch_splits": splits} if self.images > 1 else {}
        return {"scores": np.concatenate(scores), "boxes": np.concatenate(boxes)} | options

    def _head(self, cells, width=4, stride=8):
        """Return scores, deltas, one cell's anchors, and the anchors of all cells."""
        height = max((each for each in range(1, int(cells**0.5) + 1) if cells % each == 0), default=1)
        grid, count = (height, cells // height), min(self.classes, 3)
        deltas = self.rng.normal(0, 0.25, (self.images, count * width, *grid))
        deltas *= self.rng.choice([1, 30], deltas.shape, p=[0.98, 0.02]) * (not self.whole)
        sizes = self.rng.integers(3, 20, (count, 2))
        base = np.c_[-sizes, sizes] if width == 4 else np.c_[sizes * 0, sizes * 2, self.rng.choice([0.5, 80], count)]
        y, x = np.indices(grid) * stride
        placed = np.stack([x, y, x, y], 2)[:, :, None] + base[:, :4]
        scores = self.scores(self.images, count, *grid, low=-3, high=3)
        return scores, self.spoiled(deltas), np.float32(base), np.float32(placed)

    def _image_sizes(self, scores):
        sizes = self.rng.uniform(0.7, 1.2, (self.images, 2)) * scores.shape[2:] * 8 + 20
        return np.float32(np.round(sizes) if self.whole else sizes)

    def generate_proposals(self):
        scores, deltas, base, placed = self._head(self.rows)
        anchors = self.pick([{"anchors": placed}, {"anchors": placed.reshape(-1, 4)}])
        anchors = self.pick([anchors, {"anchors": base, "anchor_strides": [8, 7.5]}])
        return (
            {"scores": scores, "bbox_deltas": deltas, "im_shape": self._image_sizes(scores)} | anchors
        ) | self.options(
            variances=[np.float32(self.rng.uniform(0.2, 1.5, placed.shape)), np.float32([0.1, 0.1, 0.2, 0.2])],
            pre_nms_top_n=[*_LIMITS, 0, 4097],
            post_nms_top_n=[*_LIMITS, 0],
            nms_thresh=[*_IOUS, 0.0],
            min_size=[0.0, 4.0, 12.0, 12.0, 1e4],
            eta=[0.99, 0.9, 0.3],
            pixel_offset=_FLAG,
        )

    def generate_fpn_proposals(self):
        strides = [8 << level for level in range(self.pick([1, 2, 5]))]
        heads = [self._head(-(-self.rows * 64 // stride**2), stride=stride) for stride in strides]
        scores, deltas, bases, placed = map(list, zip(*heads, strict=True))
        anchors = self.pick([{"anchors": placed}, {"anchors": bases, "anchor_strides": [[s, s - 1] for s in strides]}])
        sizes = self._image_sizes(scores[0])
        return ({"scores": scores, "bbox_deltas": deltas, "im_shape": sizes} | anchors) | self.options(
            pre_nms_top_n=_LIMITS,
            post_nms_top_n=_LIMITS,
            nms_thresh=[*_IOUS, 0.0],
            min_size=[0.0, 4.0, 12.0, 12.0, 1e4],
            score_thresh=[0.2, 0.5, 0.8],
        )

    def _caffe2_options(self):
        bounds = self.pick([{}, {"angle_bound_lo": -180, "angle_bound_hi": 180}, {"angle_bound_lo": -270}])
        return bounds | self.options(angle_bound_on=_FLAG, clip_angle_thresh=[-1.0, 20.0], legacy_plus_one=_FLAG)

    def _scales(self):
        return np.float32(self.rng.choice([0.5, 1.0, 1.3], self.images))

    def caffe2_generate_proposals(self):
        width = self.pick([4, 5] if self.rows < 300 else [4])
        self.whole &= width == 4  # whether a rotated IoU lies exactly on a threshold depends on rounding
        scores, deltas, base, _ = self._head(self.rows, width)
        info = np.c_[self._image_sizes(scores), self._scales()]
        return (
            ({"scores": scores, "bbox_deltas": deltas, "im_info": info, "anchors": base})
            | self._caffe2_options()
            | self.options(
                spatial_scale=[1 / 8, 1 / 4],
                pre_nms_topN=[*_LIMITS, 0],
                post_nms_topN=[*_LIMITS, 0],
                nms_thresh=_IOUS,
                min_size=[0.0 if width == 4 else 0.5, 4.0],
            )
        )

    def bbox_transform(self):
        self.broken = False  # it drops nothing, so there is no rule for what a broken box becomes
        options = self._caffe2_options() | self.options(weights=[[10, 10, 5, 4]], apply_scale=_FLAG, rotated=_FLAG)
        rois = (self.rotated_boxes if options.get("rotated") else self.boxes)(self.images, self.rows)
        shape = self.images, self.rows, self.classes * rois.shape[2]
        deltas = np.float32(self.rng.normal(0, 0.5, shape) * self.rng.choice([1, 10], shape, p=[0.9, 0.1]))
        info = np.c_[np.float32(self.rng.uniform(40, 200, (self.images, 2))), self._scales()]
        if self.pick([False, True, True]):
            rois, deltas = np.concatenate(rois), np.concatenate(deltas)
            if self.images > 1:
                rois = np.c_[np.float32(np.sort(self.rng.integers(0, self.images, len(rois)))), rois]
        return {"rois": rois, "deltas": deltas, "im_info": info} | options
