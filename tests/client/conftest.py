import pytest

from boxsieve.cli.main import main
from boxsieve.client import Client
from tests.client.stand_in import MODEL, StandIn
from tests.detectors.conftest import yolo_file  # noqa: F401


@pytest.fixture
def stand_in():
    with StandIn() as stand_in:
        yield stand_in


@pytest.fixture
def client(stand_in):
    with Client(stand_in.url) as client:
        yield client


@pytest.fixture
def command(stand_in, tmp_path, monkeypatch, capsys):
    """Runs `detect` or `eval` on the stand-in, in an empty folder. Returns the status, the output and the errors."""

    def command(*words):
        status = main([*map(str, words), "--model", MODEL, "--url", stand_in.url])
        return status, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return command
