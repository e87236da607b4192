"""The `device` fixture runs one test body on the CPU engine, on the emulated CUDA kernels and on a real GPU."""

import os
import signal
import tempfile
from types import SimpleNamespace

import pytest

from boxsieve.core import compile_cache
from tests.devices import cpu_device, emulated_device, gpu_device

DEVICES = {"cpu": cpu_device, "emulated": emulated_device, "gpu": gpu_device}

# A shell's background jobs ignore Ctrl-C, and so would every program that a test starts and then interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=list(DEVICES))
def device(request):
    return DEVICES[request.param]()


@pytest.fixture
def cache_folders(tmp_path, monkeypatch):
    """Gives this process an empty compile cache. The folders do not exist yet, and come in the order of their use."""
    monkeypatch.delenv("BOXSIEVE_CACHE_DIR", raising=False)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(compile_cache, "__file__", str(tmp_path / "package/core/compile_cache.py"))
    monkeypatch.setattr(compile_cache, "_unsaved", {})
    return SimpleNamespace(
        package=tmp_path / "package/__pycache__",
        home=tmp_path / "home/boxsieve/compiled",
        temporary=tmp_path / f"boxsieve-cache-{os.geteuid()}",
    )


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
