"""The decoded photos that preprocessing keeps for attached networks."""

from PIL import Image

from boxsieve.steps import full_photos
from boxsieve.steps.full_photos import FULL_PHOTO_TENSORS, FULL_SIZE
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests.detectors.samples import as_request, encode


def test_a_batch_keeps_no_more_than_a_queued_photo_for_each_place(monkeypatch):
    monkeypatch.setattr(full_photos, "_QUEUED_PIXELS", 100)
    inputs = {"image": TensorConfig("TYPE_STRING", (1,))}
    outputs = {"images": TensorConfig("TYPE_FP32", (3, 8, 8)), **FULL_PHOTO_TENSORS}
    config = ModelConfig("model", {"operator": "preprocess", "kept_pixels": "400"}, inputs, outputs, max_batch_size=8)
    model = Model(config, Totals(), print)

    def kept_of_eight(side):
        answers = model.execute([Request(as_request(encode(Image.new("RGB", (side, side)))), {}) for _ in range(8)])
        return sum(answer[FULL_SIZE].tolist() == [[side, side]] for answer in answers)

    assert [kept_of_eight(side) for side in (20, 10, 21)] == [2, 8, 0]
