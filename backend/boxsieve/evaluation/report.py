"""An evaluation's outcome, as JSON and as a table."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from boxsieve.core.text_files import escaped
from boxsieve.evaluation.classes import ClassMatch
from boxsieve.evaluation.coco_figures import Figures
from boxsieve.evaluation.labels import Labels, counted, some_of
from boxsieve.evaluation.scoring import Score


@dataclass(frozen=True)
class Report:
    labels: Labels
    match: ClassMatch
    photos: int  # that were scored
    scores: dict[str, Score]  # by shape, boxes first
    failed_photos: list[tuple[str, str]]  # the path and the error
    notes: list[str]

    @property
    def is_complete(self) -> bool:
        return not (self.failed_photos or self.labels.missing_photos)

    def as_json(self) -> dict[str, Any]:
        shapes = {name: self._shape_as_json(score) for name, score in self.scores.items()}
        return {
            **shapes.pop("boxes"),
            **shapes,
            "photos": self.photos,
            "missing_photos": list(self.labels.missing_photos),
            "failed_photos": [{"image": path, "error": error} for path, error in self.failed_photos],
            "unlabelled_photos": [str(path) for path in self.labels.unlabelled_photos],
            "unmatched_classes": {"labels": self.match.only_in_labels, "model": self.match.only_in_model},
            "notes": self.notes,
        }

    def as_text(self) -> str:
        return "\n\n".join(self._table(name, score) for name, score in self.scores.items())

    def warnings(self) -> list[str]:
        """All that a reader of the table must know besides."""
        lines, labels, match = [*self.notes], self.labels, self.match
        if names := match.only_in_model:
            lines.append(f"The labels lack {counted(len(names), 'class')} of the model, left out: {', '.join(names)}")
        if names := match.only_in_labels:
            lines.append(f"The model lacks {counted(len(names), 'class')} of the labels: {', '.join(names)}")
        if paths := labels.unlabelled_photos:
            lines.append(f"Left out {counted(len(paths), 'photo')} not in the labelled set: {some_of(paths)}")
        if missing := labels.missing_photos:
            lines.append(f"Left out {counted(len(missing), 'missing photo')}: {some_of(missing)}")
        if failed := [path for path, _ in self.failed_photos]:
            lines.append(f"Left out {counted(len(failed), 'photo')} that failed: {some_of(failed)}")
        return list(map(escaped, lines))

    def _shape_as_json(self, score: Score) -> dict[str, Any]:
        classes = [
            {**self.labels.categories[category]._asdict(), "objects": each.objects, **each.figures}
            for category, each in score.by_category.items()
        ]
        return {**score.figures, "classes": classes}

    def _table(self, shape: str, score: Score) -> str:
        figures = score.figures
        columns = ["AP", "AP50", "AP75", "AR100" if "AR100" in figures else "AR"]

        def cells(name: str, objects: int, figures: Figures) -> list[str]:
            return [escaped(" ".join(name.split())), str(objects), *(_number(figures[column]) for column in columns)]

        rows = [cells(self.labels.categories[category].name, *each) for category, each in score.by_category.items()]
        total = cells("all", sum(each.objects for each in score.by_category.values()), figures)
        others = "  ".join(f"{name} {_number(value)}" for name, value in figures.items() if name not in columns)
        title = f"{shape.capitalize()} in {counted(self.photos, 'photo')}"
        return "\n".join([title, *_aligned([["class", "objects", *columns], *rows, total]), others])


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    width = max(_columns_of(name) for name, *_ in rows)
    return [name + " " * (width - _columns_of(name)) + "".join(f"{x:>9}" for x in cells) for name, *cells in rows]


def _columns_of(text: str) -> int:
    """In a terminal."""
    return sum(0 if unicodedata.combining(x) else 2 if unicodedata.east_asian_width(x) in "WF" else 1 for x in text)
