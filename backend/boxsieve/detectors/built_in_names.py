"""The detectors that export knows by name. Listing them needs no torch."""

# Each is a module beside this one, with a function `pipeline`.
BUILT_IN_DETECTORS = ("detr", "faster_rcnn", "mask_rcnn", "keypoint_rcnn", "retinanet")
