"""Results as comparable tables: a row per survivor, with its image first, then what identifies it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Reader = Callable[[Any], np.ndarray]
_BOX_TOLERANCE = 2e-3  # libraries round `exp` differently; indices are whole numbers, so they must be equal


def _host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def _table(counts: Any, *columns: Any) -> np.ndarray:
    counts = _host(counts).astype(int).ravel()
    return np.column_stack([np.arange(len(counts)).repeat(counts), *map(_host, columns)]).astype(np.float64)


def _padded(counts: Any, *columns: Any) -> np.ndarray:
    real = np.arange(columns[0].shape[1]) < _host(counts).reshape(-1, 1)
    return _table(counts, *(_host(column)[real] for column in columns))


def _sorted(table: np.ndarray) -> np.ndarray:
    return table[np.lexsort(table.T[::-1])]


def per_image(columns: int, *, ordered: bool = True) -> Reader:
    """Read a peer's result, whose leading `columns` entries identify the survivors."""

    def read(images: Sequence[tuple[Any, ...]]) -> np.ndarray:
        joined = (np.concatenate([_host(image[index]) for image in images]) for index in range(columns))
        table = _table(np.array([len(image[0]) for image in images]), *joined)
        return table if ordered else _sorted(table)

    return read


def proposals(result: Any) -> np.ndarray:
    return _table(result.rpn_rois_num, result.rpn_rois)


def caffe2_proposals(result: Any) -> np.ndarray:
    return _host(result.rois)


def box_head(result: Any) -> np.ndarray:
    return _sorted(_table(result.batch_splits, result.classes, result.keeps))


def detections(result: Any) -> np.ndarray:
    return _padded(result.num_detections, result.detection_classes, result.detection_indices)


def detected_boxes(outputs: Mapping[str, Any]) -> np.ndarray:
    return _padded(outputs["num_detections"], outputs["detection_classes"], outputs["detection_boxes"])


def selected_indices(result: Any) -> np.ndarray:
    return _host(result)


def all_class_indices(result: Any) -> np.ndarray:
    return _host(result.selected_indices)[: int(result.num_total_detections[0])]


def combined(result: Any) -> np.ndarray:
    return _padded(result.valid_detections, result.nmsed_classes, result.nmsed_boxes)


def classes_and_boxes(images: Sequence[tuple[Any, ...]]) -> np.ndarray:
    return per_image(2)([(image[0], image[2]) for image in images])


def retinanet(result: Any) -> np.ndarray:
    return _padded((result.scores > 0).sum(1), result.boxes.reshape(len(result.boxes), -1, 4))


def valid_rows(result: Any) -> np.ndarray:
    return _padded(result.valid_count, result.out_indices)


def tvm_indices(result: Any) -> np.ndarray:
    return _padded(result.valid_box_count, result.box_indices)


def decoded_boxes(result: Any) -> np.ndarray:
    return _table(result.roi_batch_splits * (result.box_out.shape[1] // 4), result.box_out.reshape(-1, 4))


def kept_indices(result: Any) -> np.ndarray:
    return per_image(1)([(result,)])


def differing_images(ours: np.ndarray, theirs: np.ndarray) -> list[int]:
    """Return the images for which two tables disagree."""
    differing = []
    for image in np.union1d(ours[:, 0], theirs[:, 0]):
        left, right = ours[ours[:, 0] == image], theirs[theirs[:, 0] == image]
        if left.shape != right.shape or not np.allclose(left, right, rtol=0, atol=_BOX_TOLERANCE):
            differing.append(int(image))
    return differing
