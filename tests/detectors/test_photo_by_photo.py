"""A request's photos of several sizes pass between steps as padded tensors with their dims."""

import numpy as np

from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.photo_by_photo import PhotoByPhoto
from boxsieve.steps.step import Request

FREE, DIMS = TensorConfig("TYPE_FP32", (-1,)), TensorConfig("TYPE_INT32", (1,))
ROWS = np.float32([[1, 2, 0], [3, 4, 5]])


def doubled(*requests):
    """Return the answers, and the shapes that the step saw."""
    by_photo, seen = PhotoByPhoto(ModelConfig("m", {}, {"x": FREE, "x_dims": DIMS}, {"y": FREE, "y_dims": DIMS})), []

    def run(batch):
        seen.extend(each.tensors["x"].shape for each in batch)
        return [{"y": np.tile(each.tensors["x"], 2)} for each in batch]

    assert ([*by_photo.step_config.inputs], [*by_photo.step_config.outputs]) == (["x"], ["y"])
    return by_photo.execute(run, [Request(tensors, {}) for tensors in requests]), seen


def test_the_step_sees_each_photos_own_part():
    (apart, whole), seen = doubled({"x": ROWS, "x_dims": np.int32([[2], [3]])}, {"x": ROWS})

    assert seen == [(1, 2), (1, 3), (2, 3)]
    assert apart["y"].tolist() == [[1, 2, 1, 2, 0, 0], [3, 4, 5, 3, 4, 5]]
    assert (apart["y_dims"].tolist(), whole["y_dims"].tolist()) == ([[4], [6]], [[6], [6]])


def test_dims_beyond_the_tensor_fail_only_their_request():
    (*refused, good), _ = doubled(*({"x": ROWS, "x_dims": np.int32([[2], [size]])} for size in (4, -1, 1)))

    assert [str(each) for each in refused] == [f"x_dims: expected sizes from 0 to [3], got [{x}]" for x in (4, -1)]
    assert good["y"][1].tolist() == [3, 3, 0, 0]
