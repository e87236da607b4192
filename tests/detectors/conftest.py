import functools

import pytest

from tests import emulator
from tests.detectors.emulated_server import GPU
from tests.detectors.seeded_ultralytics import save_family
from tests.detectors.tiny_detectors import TinyHead, save, yolo_columns


@pytest.fixture(scope="session")
def yolo_file(tmp_path_factory):
    """An ONNX file that exports without flags."""
    path = tmp_path_factory.mktemp("yolo") / "yolo.onnx"
    return save(TinyHead(yolo_columns), path, metadata={"task": "detect", "names": {0: "ant", 1: "bee", 2: "cow"}})


@pytest.fixture(scope="session")
def ultralytics_file(ultralytics, tmp_path_factory):
    """Return the path of a family's file, which is exported on first use."""
    folder = tmp_path_factory.mktemp("ultralytics")
    return functools.cache(lambda name: save_family(ultralytics, name, folder))


@pytest.fixture
def gpu():
    """The emulated device, as the GPU of `EmulatedServer`'s models."""
    with emulator.install():
        yield emulator.device(GPU)
