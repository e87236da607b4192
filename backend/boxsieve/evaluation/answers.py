"""What a model found in a labelled photo, and that as the rows of COCO's results file."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from boxsieve.client import Detections
from boxsieve.evaluation.coco_figures import Row
from boxsieve.evaluation.labels import Annotation, Category, LabelledPhoto


class PhotoAnswer(NamedTuple):
    photo: LabelledPhoto
    annotations: Sequence[Annotation]  # in pixels
    found: Detections

    def result(self, row: int) -> Row:
        """Return one detection with COCO's keys, but for the ids."""
        found = self.found
        left, top, right, bottom = found.boxes[row].tolist()
        result: Row = {"score": found.scores[row].item(), "bbox": [left, top, right - left, bottom - top]}
        if found.run_lengths is not None:
            result["segmentation"] = {"size": [found.height, found.width], "counts": found.run_lengths[row].decode()}
        if found.keypoints is not None:
            result["keypoints"] = found.keypoints[row].ravel().tolist()
        if found.corners is not None:
            result["corners"] = found.corners[row].ravel().tolist()
        return result


def save_results(path: Path, answers: Iterable[PhotoAnswer], categories: Mapping[int, Category]) -> None:
    """`categories` has one for each of the model's class ids that the labels know. Others have no id to save."""
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        for number, result in enumerate(_results(answers, categories)):
            file.write(("," if number else "") + "\n" + json.dumps(result))
        file.write("\n]\n")


def _results(answers: Iterable[PhotoAnswer], categories: Mapping[int, Category]) -> Iterator[Row]:
    for answer in answers:
        for row, class_id in enumerate(answer.found.class_ids.tolist()):
            if class_id in categories:
                yield {"image_id": answer.photo.id, "category_id": categories[class_id].id, **answer.result(row)}
