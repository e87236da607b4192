"""One shape's figures over all answers, class by class."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from boxsieve.evaluation.coco_figures import Figures, Row, class_figures, mean_figures, most_counted
from boxsieve.evaluation.shapes import Boxes, PhotoAnswer


class ClassScore(NamedTuple):
    objects: int
    figures: Figures


class Score(NamedTuple):
    by_category: dict[int, ClassScore]  # of those with objects
    without_shape: list[Path]  # the photo of each object that lacks this shape, unlike others of its class
    crowded: list[Path]  # photos with more objects of one class than COCO counts detections

    @property
    def figures(self) -> Figures:
        return mean_figures(each.figures for each in self.by_category.values())


def score(shape: Boxes, answers: Sequence[PhotoAnswer], categories: Mapping[int, int]) -> Score:
    """`categories` gives the category of each class id that has one."""
    # Equal scores rank in the order of their photos' ids, as in pycocotools.
    answers = sorted(answers, key=lambda answer: (isinstance(answer.photo.id, str), answer.photo.id))
    objects: dict[int, list[Row]] = defaultdict(list)
    lacking: dict[int, list[Path]] = defaultdict(list)
    detections: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for photo, answer in enumerate(answers):
        for each in answer.annotations:
            if (row := shape.labelled(each, answer)) is None and not each.is_crowd:
                lacking[each.category].append(answer.photo.path)
            objects[each.category].append((row or shape.ignored(each, answer)) | {"image_id": photo})
        for place, class_id in enumerate(answer.found.class_ids.tolist()):
            if class_id in categories:
                detections[categories[class_id]].append((photo, place))

    result = Score({}, [], [])
    for category, rows in sorted(objects.items()):
        by_photo = Counter(row["image_id"] for row in rows if not row["iscrowd"] and row.get("num_keypoints", 1))
        if not by_photo:
            continue
        found = [shape.detected(answers[photo], place) | {"image_id": photo} for photo, place in detections[category]]
        figures = class_figures(rows, found, shape.overlap, shape.sigmas)
        result.by_category[category] = ClassScore(by_photo.total(), figures)
        result.without_shape.extend(lacking[category])
        most = most_counted(shape.overlap)
        result.crowded.extend(answers[photo].photo.path for photo, count in by_photo.items() if count > most)
    return result
