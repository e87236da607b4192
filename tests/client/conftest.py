import pytest

from boxsieve.client import Client
from tests.client.stand_in import StandIn
from tests.detectors.conftest import yolo_file  # noqa: F401


@pytest.fixture
def stand_in():
    with StandIn() as stand_in:
        yield stand_in


@pytest.fixture
def client(stand_in):
    with Client(stand_in.url) as client:
        yield client
