"""torchvision's Keypoint R-CNN: Faster R-CNN, then a heatmap for each keypoint of each detection."""

from boxsieve.detectors.finish import with_finish
from boxsieve.detectors.pipeline import FinishStep, Kind, Pipeline, tensors_of
from boxsieve.detectors.sources.detection_heads import DetectionHead, with_head
from boxsieve.detectors.sources.rcnn import box_pipeline
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.finish.base import BOXES, COUNT
from boxsieve.steps.finish.heatmap_keypoints import HEATMAPS, PEAKS, ROIS
from boxsieve.steps.finish.keypoints import KEYPOINTS
from boxsieve.steps.model_config import TensorConfig


def pipeline(source: Source) -> Pipeline:
    boxes, model = box_pipeline("keypoint_rcnn", source)
    heads = model.roi_heads
    head = DetectionHead(heads.keypoint_roi_pool, [heads.keypoint_head, heads.keypoint_predictor], masks=False)
    points = heads.keypoint_predictor.out_channels
    sources = tensors_of("keypoint_head", HEATMAPS, ROIS) | tensors_of("nms", COUNT, BOXES)
    rows = {KEYPOINTS: TensorConfig("TYPE_FP32", (points, 3)), PEAKS: TensorConfig("TYPE_FP32", (points,))}
    search = FinishStep("keypoints", "heatmap_keypoints", {}, sources, rows)
    kinds = {KEYPOINTS: Kind.KEYPOINTS, PEAKS: Kind.RAW}
    return with_finish(with_head(boxes, "keypoint_head", head, HEATMAPS), search, kinds)
