"""The ways in which graphs hand a few known objects to an NMS node, and read its results."""

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

from boxsieve.detectors.graphs import NodeList
from boxsieve.repository.revisions import read_recipes
from tests.detectors import heads
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import AS_YOLO, export, run
from tests.detectors.samples import as_request, assert_same_detections, detections_of, encode
from tests.detectors.test_real_plans import check_plan

BOXES, SCORES = heads.candidates(50)
CENTRES, BEST, LABELS = heads.centred(BOXES), SCORES.max(1), SCORES.argmax(1)
PAIR = {"boxes": BOXES, "scores": SCORES.T}


class Ending(NodeList):
    def __init__(self, **tables):
        super().__init__("end")
        self.model = heads.graph(tables, shape=(1, 3, heads.SIZE, heads.SIZE))
        self.model.graph.ClearField("output")

    def turned(self, table):
        return self.add("Transpose", table, perm=[0, 2, 1])

    def part(self, table, start, end, axis=2):
        return self.add("Slice", table, *(self.integers([each]) for each in (start, end, axis)))

    def best(self, scores="scores"):
        return self.add("ReduceMax", scores, axes=[1]), self.add("ArgMax", scores, axis=1, keepdims=0)

    def select(self, boxes, scores, centred=0):
        limits = self.integers([20]), self.floats([0.45]), self.floats([0.25])
        return self.add("NonMaxSuppression", boxes, scores, *limits, center_point_box=centred)

    def rows(self, table, selected):
        return self.add("GatherND", table, self.add("Gather", selected, self.integers([0, 2]), axis=1))

    def detections(self, boxes, scores, labels=None, centred=0, compared=None):
        selected = self.select(compared or boxes, scores, centred)
        classes = self.rows(labels, selected) if labels else self.add("Gather", selected, self.integers(1), axis=1)
        return self.giving(self.rows(boxes, selected), self.add("GatherND", scores, selected), classes)

    def moved_apart(self, labels, step):
        column = self.cast(self.add("Unsqueeze", labels, self.integers([2])), np.float32)
        return self.add("Add", "boxes", self.add("Mul", column, step))

    def giving(self, *outputs):
        self.model.graph.node.extend(self.nodes)
        self.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return self.model


def best_class_of_a_head():
    end = Ending(head=np.hstack([CENTRES, SCORES]).T)
    return end.detections(end.turned(end.part("head", 0, 4, 1)), *end.best(end.part("head", 4, 7, 1)), centred=1)


def objectness():
    end = Ending(head=np.hstack([CENTRES, np.full((50, 1), 0.5), 2 * SCORES]))
    scores = end.add("Mul", end.part("head", 4, 5), end.part("head", 5, 8))
    return end.detections(end.part("head", 0, 4), end.turned(scores), centred=1)


def logits_in_the_head():
    end = Ending(head=np.hstack([BOXES, np.log(SCORES / (1 - SCORES))]))
    return end.detections(end.part("head", 0, 4), end.turned(end.add("Sigmoid", end.part("head", 4, 7))))


def centres_in_the_head():
    end = Ending(head=np.hstack([CENTRES, SCORES]))
    return end.detections(end.part("head", 0, 4), end.turned(end.part("head", 4, 7)), centred=1)


def torchvisions_offsets():
    end = Ending(**PAIR)
    best, labels = end.best()
    step = end.add("Add", end.add("ReduceMax", "boxes", keepdims=0), end.floats(1))
    return end.detections("boxes", best, labels, compared=end.moved_apart(labels, step))


def joined_before_the_lookup():
    end = Ending(**PAIR)
    best, labels = end.best()
    column = end.cast(end.add("Unsqueeze", labels, end.integers([2])), np.float32)
    return end.giving(end.rows(end.add("Concat", "boxes", end.turned(best), column, axis=2), end.select("boxes", best)))


def narrow_indices():
    end = Ending(**PAIR)
    return end.giving(end.cast(end.select("boxes", "scores"), np.int32), "boxes", end.turned("scores"))


def labels_from_one():
    end = Ending(**PAIR)
    best, labels = end.best()
    return end.detections("boxes", best, end.add("Add", labels, end.integers(1)))


def labels_looked_up():
    end = Ending(**PAIR)
    best, labels = end.best()
    return end.detections("boxes", best, end.add("Gather", end.integers([1, 90, 4]), labels))


def given_labels():
    return Ending(boxes=BOXES, best=BEST[None], labels=LABELS).detections("boxes", "best", "labels")


def labels_that_noise_does_not_show():
    """They are 7 higher on a white photo."""
    end = Ending(boxes=BOXES, best=BEST[None], labels=LABELS)
    is_white = end.add("Greater", end.add("ReduceMin", "images", keepdims=0), end.floats(0.9))
    labels = end.add("Add", "labels", end.add("Mul", end.cast(is_white, np.float32), end.floats(7)))
    return end.detections("boxes", "best", labels)


def indices_beside_labels():
    end = Ending(**PAIR)
    best, labels = end.best()
    return end.giving(end.select("boxes", best), "boxes", best, labels)


def indices_of_moved_boxes():
    end = Ending(**PAIR)
    best, labels = end.best()
    return end.giving(end.select(end.moved_apart(labels, end.floats(4096)), best), "boxes", best)


def indices_of_swapped_boxes():
    end = Ending(**PAIR)
    return end.giving(end.select(end.add("Gather", "boxes", end.integers([1, 0, 3, 2]), axis=2), "scores"), *PAIR)


def detections_and_indices_beside_labels():
    end = Ending(**PAIR)
    best, labels = end.best()
    selected = end.select("boxes", best)
    return end.giving(end.rows("boxes", selected), end.add("GatherND", best, selected), selected, labels)


def class_in_a_column():
    end = Ending(head=np.column_stack([BOXES, BEST, LABELS]))
    return end.giving(end.rows("head", end.select(end.part("head", 0, 4), end.turned(end.part("head", 4, 5)))))


def class_chosen_later():
    end = Ending(**PAIR)
    selected = end.select("boxes", end.best()[0])
    return end.giving(end.rows("boxes", selected), *end.best(end.rows(end.turned("scores"), selected)))


def plugin(parts, **attributes):
    end = Ending(boxes=BOXES[:, None], scores=SCORES)
    attributes |= {"keep_topk": 20, "iou_threshold": 0.45, "score_threshold": 0.25, "background_label_id": -1}
    end.nodes.append(helper.make_node("TRTBatchedNMS", [*PAIR], ["dets", "labels"], domain="mmdeploy", **attributes))
    end.model.opset_import.append(helper.make_opsetid("mmdeploy", 1))
    return end.giving(*(end.part("dets", *each) for each in parts), "labels")


def split_dets():
    return plugin([(0, 4), (4, 5)], clip_boxes=0)


def shortened_dets():
    return plugin([(0, 2, 1)], clip_boxes=0)


def clipped_pixels():
    return plugin([(0, 5)])


def detect(model, folder, *flags, size=(heads.SIZE, heads.SIZE)):
    onnx.save(model, folder / "m.onnx")
    server = EmulatedServer(export(folder / "m.onnx", folder / "models", *AS_YOLO, *flags))
    return detections_of(server.ask("m", as_request(encode(Image.new("RGB", size, "white")))))


@pytest.mark.parametrize(
    ("make", "flags", "labels"),
    [
        (best_class_of_a_head, [], [0, 2, 1]),
        (objectness, [], [0, 2, 1]),
        (logits_in_the_head, [], [0, 2, 1]),
        (centres_in_the_head, [], [0, 2, 1]),
        (torchvisions_offsets, [], [0, 2, 1]),
        (joined_before_the_lookup, [], [0, 2, 1]),
        (narrow_indices, [], [0, 2, 1]),
        (split_dets, [], [0, 2, 1]),
        (labels_from_one, [], [1, 3, 2]),
        (labels_looked_up, [], [1, 4, 90]),
        (labels_that_noise_does_not_show, ["--num-classes", 3], [7, 9, 8]),
    ],
)
def test_the_objects_are_served(make, flags, labels, tmp_path):
    expected = heads.KEPT_AT_045[:, :4], heads.KEPT_AT_045[:, 4], np.array(labels)

    assert_same_detections(detect(make(), tmp_path, *flags), expected)


@pytest.mark.parametrize(
    ("make", "flags", "cause"),
    [
        (indices_beside_labels, [], "returns the node's indices beside 'end/ArgMax_1'"),
        (detections_and_indices_beside_labels, [], "returns the node's indices beside 'end/ArgMax_1'"),
        (indices_of_moved_boxes, [], "returns the node's indices beside 'boxes'"),
        (indices_of_swapped_boxes, [], "returns the node's indices beside 'boxes'"),
        (labels_from_one, ["--num-classes", 3], "--num-classes is 3, but the graph has 4"),
        (given_labels, ["--num-classes", 2], "2 classes are named, but it gives the class id 2"),
        (class_in_a_column, [], "has the class neither from the node nor from a tensor of its own"),
        (class_chosen_later, [], "or computes them again"),
        (shortened_dets, [], "changes or drops the boxes or labels of its TRTBatchedNMS node"),
        (clipped_pixels, [], "clips the boxes to [0,1], but they are pixels"),
    ],
)
def test_what_would_be_served_wrongly_is_refused(make, flags, cause, tmp_path, capsys):
    onnx.save(make(), tmp_path / "m.onnx")

    assert run("export", tmp_path / "m.onnx", "--out", tmp_path / "models", *flags) == 1
    assert cause in capsys.readouterr().err


def test_with_given_labels_a_score_or_an_iou_must_exceed_its_threshold(tmp_path):
    flags = "--num-classes", 3, "--score-threshold", 0.5, "--iou-threshold", 0.6

    found = detect(given_labels(), tmp_path, *flags)

    expected = heads.OBJECTS[[0, 2, 3]]
    assert_same_detections(found, (expected[:, :4], expected[:, 4], expected[:, 5]))


def test_given_labels_build_as_a_plan_and_work_fused(gpu, tmp_path):
    found = detect(given_labels(), tmp_path, "--num-classes", 3, "--target", "tensorrt", "--fuse")

    check_plan(tmp_path / "models", *read_recipes(tmp_path / "models"))
    assert_same_detections(found, (heads.KEPT_AT_045[:, :4], heads.KEPT_AT_045[:, 4], heads.KEPT_AT_045[:, 5]))


def test_with_a_pixel_mask_fractions_are_of_the_photo(tmp_path):
    model, flags, expected, _ = heads.softmax_logits()
    model.graph.input.append(helper.make_tensor_value_info("pixel_mask", onnx.TensorProto.INT64, ["batch", 64, 64]))

    found = detect(model, tmp_path, *flags.split(), "--resize", "pad", size=(heads.SIZE, heads.SIZE // 2))

    assert_same_detections(found, (expected[:, :4] * [1, 0.5, 1, 0.5], expected[:, 4], expected[:, 5]))
