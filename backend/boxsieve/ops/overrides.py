"""What a served request may change in an operator's job."""

from typing import NamedTuple

from boxsieve.core.errors import BadValueError
from boxsieve.core.job import Field, Job, Select
from boxsieve.ops.checks import integer, number


class Overrides(NamedTuple):
    """They change counts, never shapes, and cannot raise a limit. A class is its id in `detection_classes`."""

    score_threshold: float | None = None
    iou_threshold: float | None = None
    max_detections: int | None = None
    classes: tuple[int, ...] | None = None  # among those that the model selects
    class_thresholds: tuple[tuple[int, float], ...] | None = None  # these classes do not heed `score_threshold`


def overridden(job: Job, overrides: Overrides) -> Job:
    select, suppress, limit = job.select, job.suppress, job.limit
    if overrides.score_threshold is not None:
        select = select._replace(threshold=number("score_threshold", overrides.score_threshold))
    if overrides.classes is not None or overrides.class_thresholds:
        select = _by_class(job, select, overrides)
    if overrides.iou_threshold is not None:
        suppress = suppress._replace(iou_threshold=number("iou_threshold", overrides.iou_threshold))
    if overrides.max_detections is not None:
        wanted = integer("max_detections", overrides.max_detections, 0)
        limit = limit._replace(per_image=wanted if limit.per_image is None else min(limit.per_image, wanted))
    return job._replace(select=select, suppress=suppress, limit=limit)


def parameter_error(name: str, reason: str) -> BadValueError:
    return BadValueError(f"request parameter {name!r:.80}", reason)


def _by_class(job: Job, select: Select, overrides: Overrides) -> Select:
    thresholds = dict(overrides.class_thresholds or ())
    columns = {each.field: each for output in (job.padded_layout or job.layout).outputs for each in output.columns}
    if Field.LABEL in columns:  # a row states its class, so they have no count
        count, shift = max([0, *thresholds, *(overrides.classes or ())]) + 2, 0
        select = select._replace(label_count=count)
    elif Field.CLASS in columns:
        count, shift = job.levels[0].classes, columns[Field.CLASS].shift
    else:
        name = "class_thresholds" if overrides.classes is None else "classes"
        raise parameter_error(name, "this model's outputs have no classes")
    for name, ids in (("classes", overrides.classes or ()), ("class_thresholds", thresholds)):
        for each in ids:
            if not 0 <= each - shift < count:
                known = f"{max(shift, 0)} to {count + shift - 1}"
                raise parameter_error(name, f"expected class ids from {known}, got {each}")

    if thresholds:
        usual = select.threshold if isinstance(select.threshold, tuple) else (select.threshold,) * count
        select = select._replace(threshold=tuple(thresholds.get(at + shift, each) for at, each in enumerate(usual)))
    if overrides.classes is not None:
        enabled = {each - shift for each in overrides.classes}
        if select.enabled_classes is not None:
            enabled.intersection_update(select.enabled_classes)
        select = select._replace(enabled_classes=tuple(sorted(enabled)))
    return select
