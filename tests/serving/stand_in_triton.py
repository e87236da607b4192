"""A tritonserver of 26.04 or later, as far as the launcher can tell. Its HTTP port has one model, `nms`.

It prints its arguments. Files in the folder `STAND_IN_STATE` stand for events: `dead`, `unloaded` and `restricted`.
"""

import json
import os
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

USAGE = """\
Usage: tritonserver [options]
  --http-max-input-size <integer>
\tMaximum allowed HTTP request input size in bytes.
  --allow-client-shm <boolean>
\tAllow clients to register shared memory.
"""


def has_happened(event):
    return Path(os.environ["STAND_IN_STATE"], event).exists()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v2/repository/index"
        state = "UNAVAILABLE" if has_happened("unloaded") else "READY"
        self._answer(200, [{"name": "nms", "version": "1", "state": state}, {"name": "never_loaded"}])

    def do_GET(self):
        is_ready = self.path == "/v2/models/nms/versions/1/ready" and not has_happened("dead")
        self._answer(403 if has_happened("restricted") else 200 if is_ready else 400, {})

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    if "--help" in sys.argv:
        sys.exit(USAGE)
    if f"--model-repository={os.devnull}" in sys.argv:
        sys.exit(f"| server_version | {os.environ['STAND_IN_VERSION']} |")
    print(*sys.argv[1:], sep="\n", flush=True)
    options = dict(word.split("=", 1) for word in sys.argv[1:])
    others = [socket.create_server(("127.0.0.1", int(options[f"--{each}-port"]))) for each in ("grpc", "metrics")]
    HTTPServer(("127.0.0.1", int(options["--http-port"])), Handler).serve_forever()
