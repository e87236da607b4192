"""HAProxy in front of a gRPC service, with a certificate of its own making and a token to ask for."""

import contextlib
import socket
import subprocess

from tests.deploy import tools

TOKEN = "Bearer 1234"
SERVER_NAME = "detector.example.com"
_CONFIG = """
defaults
    mode http
    timeout connect 60s
    timeout client 300s
    timeout server 300s
listen grpc
    bind fd@{open} ssl crt both.pem alpn h2
    bind fd@{mutual} ssl crt both.pem alpn h2 ca-file ca.pem verify required
    http-request deny deny_status 401 unless {{ req.hdr(authorization) -m str "{token}" }}
    server triton {url} proto h2
"""


@contextlib.contextmanager
def proxy(url, folder):
    """Yield the address for any client, and that for those with `ca.pem` and `key.pem`, which it writes."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out ca.pem -days 2"
    names = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:127.0.0.1,DNS:{SERVER_NAME}"]
    subprocess.run([tools.required("openssl"), *request.split(), *names], cwd=folder, check=True, capture_output=True)
    (folder / "both.pem").write_text((folder / "ca.pem").read_text() + (folder / "key.pem").read_text())
    with socket.create_server(("127.0.0.1", 0)) as plain, socket.create_server(("127.0.0.1", 0)) as mutual:
        files = plain.fileno(), mutual.fileno()
        (folder / "proxy.cfg").write_text(_CONFIG.format(open=files[0], mutual=files[1], token=TOKEN, url=url))
        with subprocess.Popen([tools.haproxy(), "-db", "-f", "proxy.cfg"], cwd=folder, pass_fds=files) as process:
            try:
                yield [f"127.0.0.1:{each.getsockname()[1]}" for each in (plain, mutual)]
            finally:
                process.kill()
