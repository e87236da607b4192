"""What Triton would wait for for ever, or die of later, is named at the start."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher import readiness
from boxsieve.launcher.probes import broken_models
from boxsieve.launcher.server import Server
from tests.deploy import tools
from tests.serving.live import PATIENCE
from tests.serving.test_server import FREE_PORTS, SERVE

NUMBER = {"name": "x", "data_type": "TYPE_FP32", "dims": [1]}
IDLE_MODEL = "class TritonPythonModel:\n    def execute(self, requests): pass\n"


def python_model(repository, name, code=IDLE_MODEL):
    config = {"name": name, "backend": "python", "input": [NUMBER], "output": [NUMBER | {"name": "y"}]}
    (write_model(repository, config) / "1" / "model.py").write_text(code)


@pytest.mark.parametrize("name", ["my nms", "nms(1)", "anna's", "a&b", "$nms", "#1", "{a,b}"])
@pytest.mark.parametrize("kind", [{"backend": "boxsieve"}, {"backend": "python"}], ids=str)
def test_a_name_that_a_shell_would_misread_is_refused(tmp_path, name, kind):
    folder = write_model(tmp_path, {"name": name} | kind)
    with pytest.raises(BoxsieveError, match=f"{re.escape(str(folder))}: .* rename the folder"), Server([tmp_path]):
        pass


def test_other_names_load_and_a_folder_that_is_not_chosen_is_in_nobodys_way(tmp_path):
    name = "model-2.0+a,b@c#1"
    python_model(tmp_path, name)
    python_model(tmp_path, "a copy")
    explicit = ["--model-control-mode=explicit", f"--load-model={name}"]
    for choice in ({"models": [name]}, {"triton_arguments": explicit}):
        with Server([tmp_path], **choice) as server:
            assert f"successfully loaded '{name}'" in server.log()
            assert not broken_models(server.http_url)


def test_a_space_in_the_temporary_folder_is_named(tmp_path, monkeypatch):
    (tmp_path / "my files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "my files"))
    with pytest.raises(BoxsieveError, match="my files: set TMPDIR"), Server():
        pass


def test_serve_names_a_copied_config_that_says_python(tmp_path):
    folder = write_model(tmp_path, operator_config("nms", "efficient_nms") | {"backend": "python"})
    finished = subprocess.run([*SERVE, tmp_path, *FREE_PORTS], capture_output=True, text=True, timeout=PATIENCE)
    assert finished.returncode == 1
    assert re.fullmatch(rf'boxsieve: {re.escape(str(folder))}: .*write backend: "boxsieve"\n', finished.stderr)


@pytest.mark.parametrize("show_log", [False, True])
def test_a_model_whose_process_dies_on_import_is_named(tmp_path, monkeypatch, show_log):
    monkeypatch.setattr(readiness, "_ZOMBIE_SECONDS", 0.5)
    python_model(tmp_path, "dying", "import os, time; time.sleep(1); os._exit(3)")
    python_model(tmp_path, "slow", f"import time; time.sleep({2 * PATIENCE})")
    cause = f"did not start: {re.escape(str(tmp_path / 'dying'))} cannot load: its process exited with status 3"
    with pytest.raises(BoxsieveError, match=cause), Server([tmp_path], show_log=show_log):
        pass


def test_waiting_names_the_models_that_are_not_loaded_yet(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(readiness, "_REPORT_SECONDS", 0.2)
    models, go = tmp_path / "models", tmp_path / "go"
    python_model(models, "quick")
    python_model(
        models, "slow", f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.05)\n{IDLE_MODEL}"
    )

    def go_once_it_is_named_alone(record):
        if record.getMessage().endswith("for Triton to load slow") or record.args[0] > PATIENCE:
            go.touch()
        return True

    monkeypatch.setattr(readiness.logging.getLogger(readiness.__name__), "filters", [go_once_it_is_named_alone])
    with Server([models]):
        assert re.search(r"has waited \d+ s for Triton to load slow\n", caplog.text)


def test_under_numpy_2_a_model_that_takes_photos_names_the_cure(tmp_path):
    """The models' Python has this one's packages, behind a NumPy 2."""
    numpy_2 = tools.numpy_2_package()
    venv.create(tmp_path / "python", symlinks=True)
    packages = tmp_path / "python" / Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    (packages / "numpy").symlink_to(numpy_2)
    (packages / "numpy.libs").symlink_to(numpy_2.with_name("numpy.libs"))
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    photo = {"name": "image", "data_type": "TYPE_STRING", "dims": [1]}
    config = operator_config("photos", "efficient_nms", instances=1) | {"input": [photo]}
    write_model(tmp_path / "models", config | {"parameters": {"operator": "preprocess"}})
    environment = {"PATH": f"{tmp_path / 'python' / 'bin'}:{os.environ['PATH']}"}
    cure = r"'photos'.*such as 'image' under NumPy 2.*pip install 'numpy<2'"
    with pytest.raises(BoxsieveError, match=cure), Server([tmp_path / "models"], environment=environment):
        pass
