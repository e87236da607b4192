"""Where headers may go, and a connection that the network drops without a word."""

import socket
from unittest.mock import MagicMock

import grpc
import pytest

from boxsieve.cli.main import main
from boxsieve.client import AsyncClient, Client, connection, session
from tests.client.stand_in import MODEL
from tests.serving.live import PATIENCE, wait_for

HEADERS = {"Authorization": "secret"}
FAR = ["192.0.2.1:8001", "[2001:db8::1]:1", "localhost.example:1", "127.0.0.1.example", "ipv4:127.0.0.1:1,192.0.2.1:1"]


@pytest.fixture
def opened(monkeypatch):
    """No channel is real, so nothing can be sent."""
    opened = MagicMock()
    for name in ("insecure_channel", "secure_channel"):
        monkeypatch.setattr(grpc, name, opened)
    return opened


@pytest.mark.parametrize("url", FAR)
@pytest.mark.parametrize("client", [Client, AsyncClient])
def test_headers_do_not_leave_this_machine_in_the_clear(client, url, opened):
    with pytest.raises(ValueError, match="use TLS, or say that the network is trusted") as refusal:
        client(url, headers=HEADERS)

    assert not opened.called and "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "keywords"),
    [
        *((url, {}) for url in ("localhost:8001", "LocalHost", "127.0.0.2:1", "[::1]:8001", "unix:/run/triton")),
        *((FAR[0], keywords) for keywords in ({"tls": True}, {"trusted_network": True}, {"headers": {}})),
    ],
)
def test_loopback_tls_and_a_trusted_network_take_headers(url, keywords, opened):
    Client(url, **{"headers": HEADERS} | keywords).close()

    assert opened.call_args.args[0] == url


def test_the_command_needs_the_flag(opened, capsys):
    words = ["detect", "a.png", "--model", MODEL, "--url", FAR[0], "--header", "a: b"]
    opened.side_effect = OSError("a channel would open now")

    assert main(words) == 1 and "--trusted-network" in capsys.readouterr().err
    assert main([*words, "--trusted-network"]) == 1 and "would open now" in capsys.readouterr().err


def test_a_call_to_loopback_goes_through_no_proxy(stand_in, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "other.example")

        with Client(stand_in.url, headers=HEADERS) as client:
            assert client.describe(MODEL).name == MODEL


def test_a_connection_that_a_balancer_may_have_forgotten_is_not_used_again(client, stand_in, monkeypatch):
    monkeypatch.setattr(session, "_FRESH_SECONDS", 0)
    peers = set()
    stand_in.before_config = lambda context: peers.add(context.peer())

    for idle_seconds, connections in ((PATIENCE, 1), (PATIENCE, 1), (0, 2), (0, 3), (PATIENCE, 3)):
        monkeypatch.setattr(connection, "_IDLE_SECONDS", idle_seconds)
        wait_for(lambda: not client._client._session.connection._calls)
        client.describe(MODEL)
        assert len(peers) == connections
