"""One Triton for most tests, since each of its models is a Python process that takes a while to start."""

import pytest

from boxsieve.configs.config_text import write_model
from boxsieve.launcher.installation import OPERATOR_MODELS
from boxsieve.launcher.server import Server
from tests.serving.live import PATIENCE, Client


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("a repository")


@pytest.fixture(scope="package")
def server(repository):
    arguments = ["--model-control-mode=explicit", "--load-model=*"]
    with Server([OPERATOR_MODELS, repository], triton_arguments=arguments) as running:
        yield running


@pytest.fixture(scope="package")
def client(server):
    with Client(server.grpc_url) as connected:
        yield connected


@pytest.fixture
def load(client, repository):
    """Load a model from its config, or by name if it is written already, for the length of one test."""
    names = []

    def load_model(model):
        name = model if isinstance(model, str) else write_model(repository, model).name
        client.load_model(name, client_timeout=PATIENCE)
        names.append(name)
        return name

    yield load_model
    for name in set(names):
        client.unload_model(name, client_timeout=PATIENCE)
