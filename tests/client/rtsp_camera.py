"""GStreamer's RTSP server on loopback, for the system's Python. `cameras.RtspCamera` starts it."""

import itertools
import pickle
import sys
import threading
import time

import gi

gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

PIPELINE = (
    "( appsrc name=film is-live=true do-timestamp=true format=time"
    " caps=video/x-h264,stream-format=byte-stream,alignment=au ! rtph264pay name=pay0 )"
)


def send(source, packets, rate):
    for tick in itertools.count(int(time.monotonic() * rate)):
        time.sleep(max(tick / rate - time.monotonic(), 0))
        if source.emit("push-buffer", Gst.Buffer.new_wrapped(packets[tick % len(packets)])) != Gst.FlowReturn.OK:
            return


def serve(packets, rate, port, user, password):
    def start_sending(source, _):
        source.disconnect_by_func(start_sending)
        threading.Thread(target=send, args=(source, packets, rate), daemon=True).start()

    def configure(_, media):
        # Not before the pipeline plays: a frame needs its clock for a time.
        media.get_element().get_by_name("film").connect("need-data", start_sending)

    factory = GstRtspServer.RTSPMediaFactory()
    factory.set_launch(PIPELINE)
    factory.connect("media-configure", configure)
    rights = "viewer, media.factory.access=(boolean)true, media.factory.construct=(boolean)true"
    factory.add_role_from_structure(Gst.Structure.new_from_string(rights))
    token, guard = GstRtspServer.RTSPToken(), GstRtspServer.RTSPAuth()
    token.set_string("media.factory.role", "viewer")
    guard.add_basic(GstRtspServer.RTSPAuth.make_basic(user, password), token)
    server = GstRtspServer.RTSPServer(address="127.0.0.1", service=str(port))
    server.set_auth(guard)
    server.get_mount_points().add_factory("/yard", factory)
    server.attach(None)
    print(server.get_bound_port(), flush=True)
    GLib.MainLoop().run()


if __name__ == "__main__":
    Gst.init(None)
    if sys.argv[1:] == ["--check"]:
        sys.exit(not all(map(Gst.ElementFactory.find, ("appsrc", "rtph264pay"))))
    serve(*pickle.load(sys.stdin.buffer))
