"""The bytes that may wait in a photo model's queues."""

import pytest

from boxsieve.launcher import photo_queues
from boxsieve.launcher.repositories import read_config
from boxsieve.launcher.tuning import tune
from tests.detectors.repositories import ROOT

GIB = 1 << 30


@pytest.fixture
def configs():
    folders = [*(ROOT / "ensembles" / "detr").iterdir(), ROOT / "model_repository" / "yolo_nms"]
    return {each.name: read_config(each) for each in folders if (each / "config.pbtxt").is_file()}


def queue_of(config):
    return config.dynamic_batching.default_queue_policy.max_queue_size


@pytest.mark.parametrize(
    ("memory", "limit", "expected"),
    [(GIB, None, 32), (24 * GIB, None, 48), (24 * GIB, GIB, 3), (GIB, 4 * GIB, 1), (GIB, "nonsense", 32)],
)
def test_a_queue_of_the_largest_photos_fits_its_share_of_memory(memory, limit, expected, configs, monkeypatch):
    monkeypatch.setattr(photo_queues, "usable_memory", lambda: memory)
    if limit:
        configs["detr_preprocess"].parameters["limit_photo_bytes"].string_value = str(limit)

    tune(configs)

    assert queue_of(configs["detr_preprocess"]) == queue_of(configs["detr_nms"]) == expected
    assert queue_of(configs["yolo_nms"]) == 256
    assert not configs["detr"].HasField("dynamic_batching")


def test_a_fused_models_step_may_have_its_own_limit(configs):
    fused = configs["yolo_nms"]
    for name, text in {"operator": "fused", "preprocess.operator": "preprocess"}.items():
        fused.parameters[name].string_value = text
    fused.parameters["preprocess.limit_photo_bytes"].string_value = str(GIB // 4)

    photo_queues.bound_photo_queues(configs, GIB)

    assert queue_of(fused) == 8


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    for name, text in {"unlimited": "max\n", "limited": "123456\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(photo_queues, "_CONTAINER_LIMITS", [tmp_path / x for x in ("none", "unlimited", "limited")])

    assert photo_queues.usable_memory() == 123456
