"""Which backend gets a model that is a TensorRT plan."""

import os

import pytest

from boxsieve.configs.config_text import write_model
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.installation import set_up_triton
from boxsieve.launcher.server import Server
from boxsieve.launcher.shipped import BACKEND_ENTRY

TENSOR = {"name": "x", "data_type": "TYPE_FP32", "dims": [1]}
NETWORK = {"name": "network", "max_batch_size": 1, "input": [TENSOR], "output": [TENSOR | {"name": "y"}]}


@pytest.mark.parametrize("kind", [{"backend": "tensorrt"}, {"platform": "tensorrt_plan"}], ids=str)
def test_the_embedded_triton_hands_plans_to_boxsieve(tmp_path, capfd, kind):
    (write_model(tmp_path, NETWORK | kind) / "1" / "model.plan").write_text("not a plan")
    with pytest.raises(BoxsieveError, match="Triton did not start"), Server([tmp_path], show_log=True):
        pass
    assert "boxsieve/backend/instance.py" in capfd.readouterr().err  # in the traceback of its refusal


@pytest.mark.parametrize("has_its_own", [True, False])
def test_an_installed_triton_gets_our_plan_backend_only_if_it_has_none(tmp_path, monkeypatch, has_its_own):
    (tmp_path / "backends" / "python").mkdir(parents=True)
    if has_its_own:
        (tmp_path / "backends" / "tensorrt").mkdir()
        (tmp_path / "backends" / "tensorrt" / "libtriton_tensorrt.so").touch()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "tritonserver").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    set_up_triton(tmp_path / "run")
    files = {path.name: path.read_bytes() for path in (tmp_path / "run" / "tensorrt").iterdir()}
    assert files == ({"libtriton_tensorrt.so": b""} if has_its_own else {"model.py": BACKEND_ENTRY.read_bytes()})
