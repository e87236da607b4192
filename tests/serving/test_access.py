"""What clients cannot do to a server, and where an old Triton may listen."""

import shutil
import subprocess
import urllib.error
import urllib.request

import pytest
from tritonclient.utils import InferenceServerException

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.access import check_is_safe_to_expose
from boxsieve.launcher.installation import set_up_triton
from boxsieve.launcher.server import Server
from tests.serving.live import PATIENCE, Client
from tests.serving.test_server import FREE_PORTS, SERVE

APIS = {
    "shared memory": ("systemsharedmemory/status", Client.get_system_shared_memory_status),
    "CUDA shared memory": ("cudasharedmemory/status", Client.get_cuda_shared_memory_status),
    "logging": ("logging", Client.get_log_settings),
    "trace": ("trace/setting", Client.get_trace_settings),
}
WITH_ONLY_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
needs_the_embedded_triton = pytest.mark.skipif(bool(shutil.which("tritonserver")), reason="it may be a newer one")


def open_apis(server, key=None):
    """Return those that answer over HTTP, and those that answer over gRPC."""
    over_http, over_grpc = set(), set()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with Client(server.grpc_url) as client:
        for api, (path, call) in APIS.items():
            try:
                opener.open(urllib.request.Request(f"http://{server.http_url}/v2/{path}", headers={"key": key or ""}))
                over_http.add(api)
            except urllib.error.HTTPError as error:
                if error.code != 403:
                    over_http.add(api)
            try:
                call(client, headers={"triton-grpc-protocol-key": key} if key else None)
                over_grpc.add(api)
            except InferenceServerException as error:
                if "restricted" not in error.message():
                    over_grpc.add(api)
    return over_http, over_grpc


@pytest.mark.parametrize(("asked", "expected"), [(False, set()), (True, {"shared memory", "CUDA shared memory"})])
def test_the_apis_that_change_a_server_are_closed(tmp_path, asked, expected):
    with Server([tmp_path], client_shared_memory=asked) as server:
        assert open_apis(server) == (expected, expected)


def test_the_user_may_put_an_api_behind_a_key_of_their_own(tmp_path):
    arguments = ["--http-restricted-api=logging,trace:key=mine", "--grpc-restricted-protocol", "trace:key=mine"]
    with Server([tmp_path], triton_arguments=arguments) as server:
        assert open_apis(server) == (set(), set())
        assert open_apis(server, "mine") == ({"logging", "trace"}, {"trace"})


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    return set_up_triton(tmp_path_factory.mktemp("triton") / "backends")


@needs_the_embedded_triton
@pytest.mark.parametrize(
    ("host", "arguments"),
    [
        ("0.0.0.0", []),
        ("::", []),
        ("192.0.2.7", []),
        ("127.0.0.1", ["--grpc-address=0.0.0.0"]),
        ("127.0.0.1", ["--log-verbose=1", "--http-address", "ipv6:::"]),
        ("127.0.0.1", ["--allow-sagemaker=true"]),
    ],
)
def test_the_embedded_triton_is_refused_any_address_beyond_loopback(installation, host, arguments):
    with pytest.raises(BoxsieveError, match=r"Triton 2\.51\.0 may not listen on .* --trusted-network"):
        check_is_safe_to_expose(installation, host, arguments)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.9.1", "::1"])
def test_loopback_needs_no_trust(installation, host):
    check_is_safe_to_expose(installation, host, ["--metrics-address=localhost", "--grpc-address=[::1]"])


@needs_the_embedded_triton
def test_serve_listens_on_all_addresses_only_on_a_trusted_network(tmp_path):
    if subprocess.run(["env", *WITH_ONLY_LOOPBACK, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network of its own")
    command = [*WITH_ONLY_LOOPBACK, *SERVE, tmp_path, *FREE_PORTS, "--host=0.0.0.0"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "--trusted-network" in refused.stderr
    with subprocess.Popen([*command, "--trusted-network"], stdout=subprocess.PIPE, text=True) as serve:
        line = serve.stdout.readline()
        serve.terminate()
    assert line.startswith("ready")
