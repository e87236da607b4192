"""The detectors that export knows by name. Listing them needs no torch."""

BUILT_IN_DETECTORS = (
    "detr",
    "faster_rcnn",
    "retinanet",
)  # each is a module beside this one, with a function `pipeline`
