import pytest

from boxsieve.repository import folders
from tests.repository.small_revisions import add


@pytest.fixture
def out(tmp_path):
    for _ in range(3):
        add(tmp_path / "models")
    return tmp_path / "models"


@pytest.fixture(params=["exchange", "two renames"])
def swap(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    return request.param
