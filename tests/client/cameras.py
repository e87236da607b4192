"""Cameras on loopback that ask for a password. Each plays a film in a loop, by the system's monotonic clock."""

import base64
import contextlib
import functools
import itertools
import pickle
import subprocess
import threading
import time
import urllib.parse
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np

from tests.deploy import tools
from tests.detectors.samples import photo

USER, PASSWORD = "admin", "hunter2@/#"
LOGIN = f"{USER}:{urllib.parse.quote(PASSWORD, safe='')}"
BITS, SQUARE = 12, 8


def numbered(pixels, number):
    """Write the number into the top rows, as black and white squares."""
    pixels = np.array(pixels)
    pixels[:SQUARE, : BITS * SQUARE] = np.repeat(255 * (number >> np.arange(BITS) & 1), SQUARE)[:, None]
    return pixels


def number_of(pixels):
    return int((pixels[SQUARE // 2, SQUARE // 2 : BITS * SQUARE : SQUARE, 1] > 127) @ (1 << np.arange(BITS)))


@functools.cache
def film(codec, count=100, size=(128, 96), **options):
    """Return the packets of a pan across a photo, with each frame's number in it."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.time_base = *size, Fraction(1, 25)
    encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    encoder.options = ({"qmax": "4"} if codec == "mjpeg" else {"preset": "veryfast", "g": "10", "bf": "0"}) | options
    wide, packets = np.asarray(photo("astronaut", size[0] + 100, size[1])), []
    for number in range(count):
        left = abs(number % 200 - 100)
        frame = av.VideoFrame.from_ndarray(numbered(wide[:, left : left + size[0]], number))
        frame.pts = number
        packets += encoder.encode(frame)
    return [bytes(each) for each in packets + encoder.encode()]


def on_air(packets, rate):
    for tick in itertools.count(int(time.monotonic() * rate)):
        time.sleep(max(tick / rate - time.monotonic(), 0))
        yield packets[tick % len(packets)]


def motion_jpeg(packets):
    return [
        b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(each), each)
        for each in packets
    ]


class HttpCamera:
    """A connection gets `frames_each` packets, and is then closed, or left silent if `stalls`."""

    def __init__(self, packets, rate=100, content_type="multipart/x-mixed-replace; boundary=next", tls=None):
        self.packets, self.rate, self.headers = packets, rate, {"Content-Type": content_type}
        self.frames_each, self.stalls = None, False
        self.starts, self.has_hung_up, self._stopped = [], threading.Event(), threading.Event()
        handler = type("Handler", (BaseHTTPRequestHandler,), {"do_GET": lambda each: self._answer(each)})
        self.requests = []
        handler.log_message = lambda _, *line: self.requests.append(line)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.name = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}/yard"
        self.url = self.name.replace("//", f"//{LOGIN}@") + "?pwd=hunter2"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        is_known = (
            request.headers["Authorization"] == "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        )
        request.send_response(200 if is_known else 401)
        for name, value in (self.headers if is_known else {"WWW-Authenticate": 'Basic realm="yard"'}).items():
            request.send_header(name, value)
        request.end_headers()
        if not is_known:
            return
        self.starts.append(time.monotonic())
        try:
            for packet in itertools.islice(on_air(self.packets, self.rate), self.frames_each):
                if self._stopped.is_set():
                    return
                request.wfile.write(packet)
        except OSError:
            self.has_hung_up.set()
        if self.stalls:
            self._stopped.wait()


class RtspCamera:
    """It can be entered again, on the same port."""

    def __init__(self, packets, rate=100):
        self.packets, self.rate, self._port, self._command = packets, rate, 0, tools.rtsp_camera()

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.process = cleanup.enter_context(subprocess.Popen(self._command, **pipes))
            cleanup.callback(self.process.kill)
            pickle.dump((self.packets, self.rate, self._port, USER, PASSWORD), self.process.stdin)
            self.process.stdin.close()
            self._port = int(self.process.stdout.readline())
            self._cleanup = cleanup.pop_all()
        self.name = f"rtsp://127.0.0.1:{self._port}/yard"
        self.url = self.name.replace("//", f"//{LOGIN}@")
        return self

    def __exit__(self, *_):
        self._cleanup.close()
