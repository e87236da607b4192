"""The `device` fixture runs one test body on the CPU engine, on the emulated CUDA kernels and on a real GPU."""

import pytest

from tests.devices import cpu_device, emulated_device, gpu_device

DEVICES = {"cpu": cpu_device, "emulated": emulated_device, "gpu": gpu_device}


@pytest.fixture(params=list(DEVICES))
def device(request):
    return DEVICES[request.param]()


@pytest.fixture(scope="session")
def ultralytics(tmp_path_factory):
    """The peer, offline and with settings of its own."""
    with pytest.MonkeyPatch.context() as patch:
        settings = {"OFFLINE": "1", "AUTOINSTALL": "false", "CONFIG_DIR": str(tmp_path_factory.mktemp("yolo"))}
        for name, value in settings.items():
            patch.setenv(f"YOLO_{name}", value)
        image = pytest.importorskip("PIL.Image")
        patch.setattr(image, "open", image.open)  # Ultralytics replaces it for the whole process
        pytest.importorskip("ultralytics.data.augment")
        pytest.importorskip("ultralytics.utils.nms")
        return pytest.importorskip("ultralytics")
