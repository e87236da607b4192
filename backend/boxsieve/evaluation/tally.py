"""An evaluation in progress: it takes each photo's detections or error, and then gives the report."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from boxsieve.client import Detections
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import replacing
from boxsieve.evaluation.classes import match_classes
from boxsieve.evaluation.coco_figures import COCO_SIGMAS, Row, mean_figures, most_counted
from boxsieve.evaluation.labels import Category, LabelledPhoto, Labels, counted, some_of
from boxsieve.evaluation.report import Report
from boxsieve.evaluation.scoring import Score, score
from boxsieve.evaluation.shapes import Boxes, Corners, Keypoints, Masks, PhotoAnswer


class Tally:
    def __init__(
        self,
        labels: Labels,
        class_names: Sequence[str],
        *,
        max_detections: int | None = None,
        keypoint_sigmas: Sequence[float] | None = None,
    ) -> None:
        """`class_names` are the model's, and `max_detections` the most that it gives for a photo."""
        self._labels, self._max_detections = labels, max_detections
        self._match = match_classes(class_names, labels)
        self._class_names = class_names
        self._sigmas = keypoint_sigmas or labels.keypoint_sigmas
        self._points = {len(x.keypoints) for y in labels.photos for x in y.annotations if x.keypoints is not None}
        if self._sigmas and self._points and len(self._sigmas) not in self._points:
            raise BoxsieveError(
                f"expected a sigma for each of the labels' {max(self._points)} keypoints, got {len(self._sigmas)}"
            )
        self._answers: list[PhotoAnswer] = []
        self._failures: list[tuple[str, str]] = []

    def add(self, photo: LabelledPhoto, found: Detections | Exception) -> str | None:
        """Return the error, if the photo cannot be scored."""
        error = str(found) if isinstance(found, Exception) else photo.misfit(found.width, found.height)
        if error is not None:
            self._failures.append((str(photo.path), error))
        elif not isinstance(found, Exception):
            self._answers.append(PhotoAnswer(photo, photo.annotations_at(found.width, found.height), found))
        return error

    def save(self, path: Path) -> None:
        categories = {class_id: self._labels.categories[x] for class_id, x in self._match.categories.items()}
        _save_results(path, self._answers, categories)

    def report(self) -> Report:
        if all(each.is_crowd for answer in self._answers for each in answer.annotations):
            raise BoxsieveError(f"nothing is left to score: {counted(len(self._failures), 'photo')} failed")
        scores, notes = {}, [*self._labels.notes, *self._notes_on_detections()]
        for shape in self._shapes():
            result = score(shape, self._answers, self._match.categories)
            if result.by_category:
                scores[shape.name] = result
            notes += self._notes_on(shape, result)
        return Report(
            self._labels,
            self._match._replace(only_in_model=self._only_in_model()),
            len(self._answers),
            scores,
            self._failures,
            notes,
        )

    def _shapes(self) -> Iterator[Boxes]:
        found = self._answers[0].found
        yield Boxes()
        if found.run_lengths is not None:
            yield Masks()
        if found.keypoints is not None:
            points = found.keypoints.shape[1]
            yield Keypoints(points, self._sigmas if self._sigmas and len(self._sigmas) == points else None)
        if found.corners is not None:
            yield Corners()

    def _only_in_model(self) -> list[str]:
        """A model need not name all classes that it gives."""
        given = {class_id for answer in self._answers for class_id in answer.found.class_ids.tolist()}
        nameless = given - set(range(len(self._class_names))) - self._match.categories.keys()
        return [*self._match.only_in_model, *map(str, sorted(nameless))]

    def _notes_on_detections(self) -> Iterator[str]:
        full = [each.found for each in self._answers if len(each.found.scores) == self._max_detections]
        if full:
            yield (
                f"{counted(len(full), 'photo')} reached the limit of {counted(len(full[0].scores), 'detection')}, "
                f"which cut them off at scores of up to {max(each.scores.min() for each in full):.3f}: "
                "a higher --max-detections, here and at export, may raise the figures"
            )

    def _notes_on(self, shape: Boxes, result: Score) -> Iterator[str]:
        name = shape.name.capitalize()
        if not result.by_category:
            if isinstance(shape, Keypoints) and self._points - {shape.points}:
                yield f"{name} are not scored: the model has {shape.points}, and the labels {max(self._points)}"
            else:
                yield f"{name} are not scored: the labels have none that can be read"
            return
        if isinstance(shape, Keypoints) and shape.sigmas not in (self._sigmas, COCO_SIGMAS):
            yield f"{name} each have a sigma of 1/{shape.points}, as in Ultralytics: pass yours as --keypoint-sigmas"
        if paths := result.without_shape:
            yield (
                f"{name} leave out {counted(len(paths), 'object')} whose label has none that can be read, "
                f"in {some_of(list(dict.fromkeys(paths)))}"
            )
        if paths := list(dict.fromkeys(result.crowded)):
            yield (
                f"{name} cannot reach an AP of 1: COCO counts {most_counted(shape.overlap)} detections of a class "
                f"in a photo, and more are labelled in {some_of(paths)}"
            )
        known = set(self._match.categories.values())
        matched = [each.figures for category, each in result.by_category.items() if category in known]
        if matched and (others := len(result.by_category) - len(matched)):
            yield (
                f"{name} count an AP of 0 for {counted(others, 'class')} that the model lacks: "
                f"over the other {len(matched)}, AP is {mean_figures(matched)['AP']:.3f}"
            )


def _save_results(path: Path, answers: Iterable[PhotoAnswer], categories: Mapping[int, Category]) -> None:
    """`categories` has one for each of the model's class ids that the labels know. Others have no id to save."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.write("[")
        for number, result in enumerate(_results(answers, categories)):
            file.write(("," if number else "") + "\n" + json.dumps(result))
        file.write("\n]\n")


def _results(answers: Iterable[PhotoAnswer], categories: Mapping[int, Category]) -> Iterator[Row]:
    for answer in answers:
        for row, class_id in enumerate(answer.found.class_ids.tolist()):
            if class_id in categories:
                yield {"image_id": answer.photo.id, "category_id": categories[class_id].id, **answer.result(row)}
