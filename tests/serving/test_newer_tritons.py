"""What changed in Triton after the embedded 2.51, against a stand-in executable, and that 2.51 is none the worse."""

import base64
import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher import supervisor
from boxsieve.launcher.access import check_is_safe_to_expose
from boxsieve.launcher.installation import set_up_triton
from boxsieve.launcher.probes import broken_models
from boxsieve.launcher.server import Server
from boxsieve.photos.limits import PhotoLimits
from boxsieve.steps.limits import OperatorLimits
from tests.serving.live import PATIENCE, wait_for
from tests.serving.test_server import FREE_PORTS, SERVE


@pytest.fixture
def state(tmp_path, monkeypatch):
    """Put the stand-in on PATH, and return its folder of events, which is also an empty repository."""
    for folder in ("bin", "backends/python", "state"):
        (tmp_path / folder).mkdir(parents=True)
    stand_in = shlex.join([sys.executable, "-I", str(Path(__file__).with_name("stand_in_triton.py"))])
    (tmp_path / "bin" / "tritonserver").write_text(f'#!/bin/sh\nexec {stand_in} "$@"\n')
    (tmp_path / "bin" / "tritonserver").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_STATE", str(tmp_path / "state"))
    return tmp_path / "state"


def options_of(server):
    """As Triton reads them: the last one counts."""
    return dict(line.split("=", 1) for line in server.log().splitlines() if line.startswith("--"))


def test_http_admits_all_that_the_limits_of_one_image_do(state):
    with Server([state]) as server:
        admitted = int(options_of(server)["--http-max-input-size"])
    limits = OperatorLimits()
    assert admitted > len(base64.b64encode(bytes(PhotoLimits().photo_bytes)))
    assert admitted > 4 * (limits.scores + 4 * limits.boxes)


@pytest.mark.parametrize(("version", "is_safe"), [("2.59.0", False), ("2.59.1", True), ("2.100.0", True), ("", False)])
def test_only_a_triton_from_25_07_on_may_leave_loopback_unasked(state, monkeypatch, version, is_safe):
    monkeypatch.setenv("STAND_IN_VERSION", version)
    refusal = pytest.raises(BoxsieveError, match=f"Triton {version or 'of an unknown version'} may not listen")
    with contextlib.nullcontext() if is_safe else refusal:
        check_is_safe_to_expose(set_up_triton(state / "backends"), "0.0.0.0", [])


def test_the_users_own_http_limit_wins(state):
    with Server([state], triton_arguments=["--http-max-input-size=1000"]) as server:
        assert options_of(server)["--http-max-input-size"] == "1000"


@pytest.mark.parametrize(("flags", "is_allowed"), [([], False), (["--client-shared-memory"], True)])
def test_clients_get_shared_memory_only_on_request(state, capfd, flags, is_allowed):
    with subprocess.Popen([*SERVE, state, *FREE_PORTS, *flags], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("ready")
        process.terminate()
        assert process.wait(PATIENCE) == 0
    assert ("--allow-client-shm=true" in capfd.readouterr().err.splitlines()) is is_allowed


def test_a_model_whose_process_was_collected_is_started_again(state, monkeypatch):
    monkeypatch.setattr(supervisor, "_WATCH_SECONDS", 0.01)
    with Server([state]) as server:
        assert broken_models(server.http_url) == set()
        (state / "dead").touch()
        wait_for(lambda: "ready again" in server.log())
        assert "The process of nms has ended" in server.log()


@pytest.mark.parametrize("event", ["unloaded", "restricted"])
def test_a_model_that_is_unloaded_or_cannot_be_asked_is_not_broken(state, event):
    (state / "dead").touch()
    with Server([state]) as server:
        assert broken_models(server.http_url) == {"nms"}
        (state / event).touch()
        assert broken_models(server.http_url) == set()


def test_the_triton_at_hand_gets_only_options_that_it_has_and_answers_the_same_questions(tmp_path, monkeypatch):
    write_model(tmp_path, operator_config("nms", "efficient_nms", instances=1))
    with Server([tmp_path], client_shared_memory=True) as server:
        assert broken_models(server.http_url) == set()
        monkeypatch.setattr("boxsieve.launcher.probes._NOT_READY", [200])  # to see that it was asked, and said yes
        assert broken_models(server.http_url) == {"nms"}
