"""What changed in Triton after the embedded 2.51, against a stand-in executable, and that 2.51 is none the worse."""

import base64
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher import server as launcher
from boxsieve.launcher.probes import broken_models
from boxsieve.launcher.server import Server
from boxsieve.photos.limits import PhotoLimits
from boxsieve.steps.limits import OperatorLimits
from tests.serving.live import PATIENCE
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


def test_a_model_whose_process_was_collected_ends_the_server(state, monkeypatch):
    monkeypatch.setattr(launcher, "_WATCH_SECONDS", 0.01)
    with Server([state]) as server:
        assert broken_models(server.http_url) == set()
        (state / "dead").touch()
        with pytest.raises(BoxsieveError, match=r"\Anms is no longer ready"):
            server.wait()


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
