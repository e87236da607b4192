"""Which backend gets a model that is a TensorRT plan."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from boxsieve.configs.config_text import write_model
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.installation import BACKEND_ENTRY, set_up_triton
from boxsieve.launcher.repositories import Repositories
from boxsieve.launcher.server import Server
from boxsieve.launcher.snapshot import Snapshot
from boxsieve.tensorrt.runtime import load_plan
from boxsieve.tensorrt.script import BUILD_SCRIPT, build_script

TENSOR = {"name": "x", "data_type": "TYPE_FP32", "dims": [1]}
NETWORK = {"name": "network", "max_batch_size": 1, "input": [TENSOR], "output": [TENSOR | {"name": "y"}]}


@pytest.mark.parametrize("kind", [{"backend": "tensorrt"}, {"platform": "tensorrt_plan"}], ids=str)
def test_the_embedded_triton_hands_plans_to_boxsieve(tmp_path, capfd, kind):
    (write_model(tmp_path, NETWORK | kind) / "1" / "model.plan").write_text("not a plan")
    with pytest.raises(BoxsieveError, match="Triton did not start"), Server([tmp_path], show_log=True):
        pass
    log = capfd.readouterr().err
    assert "boxsieve/backend/instance.py" in log  # in the traceback of its refusal
    assert "default_model_filename" not in log


def test_a_plan_under_another_name_is_not_passed_over(tmp_path):
    version = write_model(tmp_path, NETWORK | {"backend": "tensorrt", "default_model_filename": "fp16.plan"}) / "1"
    for name in ("model.plan", "fp16.plan"):
        (version / name).write_text("not a plan")
    with pytest.raises(BoxsieveError, match="with no default_model_filename"), Server([tmp_path]):
        pass


@pytest.fixture
def install_triton(tmp_path_factory, monkeypatch):
    """Lay out a Triton as in NVIDIA's image, which logs one error and exits."""

    def install(has_plan_backend, error=""):
        root = tmp_path_factory.mktemp("tritonserver")
        for folder in ("bin", "backends/python"):
            (root / folder).mkdir(parents=True)
        if has_plan_backend:
            (root / "backends" / "tensorrt").mkdir()
            (root / "backends" / "tensorrt" / "libtriton_tensorrt.so").touch()
        line = f'E0101 00:00:00.000000 1 model_lifecycle.cc:654] "{error}"'
        (root / "bin" / "tritonserver").write_text(f"#!/bin/sh\necho {shlex.quote(line)} >&2\nexit 1\n")
        (root / "bin" / "tritonserver").chmod(0o755)
        monkeypatch.setenv("PATH", f"{root / 'bin'}:{os.environ['PATH']}")

    return install


@pytest.mark.parametrize("has_its_own", [True, False])
def test_an_installed_triton_gets_our_plan_backend_only_if_it_has_none(tmp_path, install_triton, has_its_own):
    install_triton(has_its_own)
    set_up_triton(tmp_path / "run")
    files = {path.name: path.read_bytes() for path in (tmp_path / "run" / "tensorrt").iterdir()}
    assert files == ({"libtriton_tensorrt.so": b""} if has_its_own else {"model.py": BACKEND_ENTRY.read_bytes()})


@pytest.mark.parametrize(
    ("complaint", "show_log", "gives_command"),
    [
        ("unable to create TensorRT engine: Serialization assertion failed", False, True),
        ("unable to find '/models/network/1/model.plan' for model instance 'network_0'", False, True),
        ("unable to load plan file to auto complete config: /models/network/1/model.plan", False, True),
        ("unexpected datatype", False, False),
        ("unable to create TensorRT engine", True, True),
    ],
)
def test_a_plan_that_tritons_own_backend_refuses_gets_the_command(
    tmp_path, install_triton, complaint, show_log, gives_command
):
    export = tmp_path / "my models"
    install_triton(True, f"failed to load 'network' version 1: Internal: {complaint}")
    write_model(export, NETWORK | {"backend": "tensorrt"})
    (export / BUILD_SCRIPT).write_text(build_script([]))
    with pytest.raises(BoxsieveError) as caught, Server([export], show_log=show_log):
        pass
    command = f"boxsieve build {shlex.quote(str(export))}, or {shlex.quote(str(export / BUILD_SCRIPT))} --rebuild"
    assert str(caught.value).endswith(command) is gives_command
    assert complaint in str(caught.value)


def test_an_error_names_the_repository_and_not_the_servers_copy(tmp_path):
    export = shutil.copytree(Path(__file__).parents[1] / "released/f86c81d/tensorrt", tmp_path / "my models")
    snapshot = Snapshot(Repositories([export], ["fused"]), tmp_path, is_watched=False)
    with snapshot:
        snapshot.take()
        with pytest.raises(BoxsieveError) as caught:
            load_plan(snapshot.folder / "fused/1/network/model.plan")
        message = snapshot.in_users_terms(str(caught.value))
    assert message.startswith(f"{export}/fused/1/network/model.plan is missing")
    assert message.endswith(f"boxsieve build {shlex.quote(str(export))}")
