"""Attached networks in a pipeline: adding one, and taking them along to a detector's next export."""

from collections.abc import Collection

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.pipeline import PREPROCESS, Attachment, GraphStep, ModelOutput, Pipeline, tensors_of
from boxsieve.detectors.stored_pipeline import has_attached, read_pipeline
from boxsieve.repository.revisions import Revision
from boxsieve.steps.crops import CLASSES
from boxsieve.steps.finish.base import BOXES, COUNT
from boxsieve.steps.full_photos import FULL_PHOTO_TENSORS
from boxsieve.steps.preprocess import INPUT


def with_attached(pipeline: Pipeline, step: GraphStep, attachment: Attachment) -> Pipeline:
    """It takes the place of a network that is attached under the same name."""
    source = f"{step.name}.{attachment.output}"
    if pipeline.outputs.get(attachment.output, ModelOutput(source)).source != source:
        raise BoxsieveError(f"the detector has an output {attachment.output} of its own")
    count, chosen = pipeline.class_count or len(pipeline.class_names or ()), attachment.for_classes
    if count and chosen and max(chosen) >= count:
        raise BoxsieveError(f"--for-classes: expected ids below {count}, got {max(chosen)}")
    sources = {INPUT: INPUT, **tensors_of(PREPROCESS, *FULL_PHOTO_TENSORS)}
    sources |= {name: pipeline.outputs[name].source for name in (COUNT, BOXES, CLASSES)}
    others = [each for each in pipeline.steps if each.name != step.name]
    return pipeline._replace(
        steps=[*others, step._replace(sources=sources, attachment=attachment)],
        outputs={**pipeline.outputs, attachment.output: ModelOutput(source)},
    )


def with_attached_of(previous: Revision | None, pipeline: Pipeline, on_gpu: bool, detach: Collection[str]) -> Pipeline:
    """Attach what the previous revision has, but for `detach`. Their graphs already have their edits."""
    earlier = read_pipeline(previous) if previous is not None and has_attached(previous) else None
    attached = earlier.attached if earlier else []
    names = [attachment.name for _, attachment in attached]
    if unknown := [name for name in detach if name not in names]:
        raise BoxsieveError(f"--detach: nothing is attached as {unknown[0]!r}: expected {' or '.join(names) or 'none'}")
    for step, attachment in attached:
        if earlier is not None and attachment.name not in detach:
            try:
                if attachment.fp16 and not on_gpu:
                    raise BoxsieveError("it is in FP16, which needs --target tensorrt")
                _check_same_classes(attachment, earlier, pipeline)
                pipeline = with_attached(pipeline, step, attachment)
            except BoxsieveError as error:
                raise BoxsieveError(
                    f"the attached network {attachment.name} does not fit this export: {error}. "
                    f"Export with --detach {attachment.name}, and then attach {attachment.source} again"
                ) from error
    return pipeline


def _check_same_classes(attachment: Attachment, before: Pipeline, after: Pipeline) -> None:
    for class_id in attachment.for_classes or ():
        was, now = (_class_in_words(each, class_id) for each in (before, after))
        if was != now:
            raise BoxsieveError(f"it runs on class {class_id}, which was {was} and would be {now}")


def _class_in_words(pipeline: Pipeline, class_id: int) -> str:
    """Without names, the number of classes is all that can be compared."""
    if pipeline.class_names is None:
        return f"one of {pipeline.class_count or 'some'} without names"
    return repr(pipeline.class_names[class_id]) if class_id < len(pipeline.class_names) else "missing"
