"""torchvision's Mask R-CNN: Faster R-CNN, then a small mask for each detection, pasted into its box."""

from boxsieve.detectors.finish import MASK_ROWS, with_finish
from boxsieve.detectors.pipeline import FinishStep, Kind, ModelOutput, Pipeline, tensors_of
from boxsieve.detectors.sources.detection_heads import DetectionHead, with_head
from boxsieve.detectors.sources.rcnn import box_pipeline
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.finish.base import BOXES, COUNT
from boxsieve.steps.finish.masks import MASKS
from boxsieve.steps.finish.pasted_masks import BOX_MASKS


def pipeline(source: Source) -> Pipeline:
    boxes, model = box_pipeline("mask_rcnn", source)
    heads = model.roi_heads
    head = DetectionHead(heads.mask_roi_pool, [heads.mask_head, heads.mask_predictor], masks=True)
    sources = tensors_of("mask_head", BOX_MASKS) | tensors_of("nms", COUNT, BOXES)
    paste = FinishStep("masks", "pasted_masks", {}, sources, MASK_ROWS)
    whole = with_finish(with_head(boxes, "mask_head", head, BOX_MASKS), paste, {MASKS: Kind.MASKS})
    return whole._replace(
        tensor_model_outputs={**whole.tensor_model_outputs, BOX_MASKS: ModelOutput(sources[BOX_MASKS])}
    )
