"""`detect_live` and `boxsieve detect` on sources that do not wait: iterables, and RTSP and HTTP cameras."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import signal
import ssl
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import av
import numpy as np
import pytest

from boxsieve.client import AsyncClient
from boxsieve.client.video import stream
from boxsieve.core.stream_address import without_secrets
from tests.client.cameras import LOGIN, HttpCamera, RtspCamera, film, motion_jpeg, number_of, numbered
from tests.client.stand_in import MODEL
from tests.deploy import tools
from tests.detectors.clips import pictures, write_clip
from tests.detectors.repositories import ROOT, run
from tests.detectors.test_clips import played, read
from tests.serving.live import PATIENCE
from tests.test_manual import DOCS, blocks

BLACK = np.zeros((96, 128, 3), np.uint8)
RECIPES_URL = "rtsp://admin:password@camera.local/stream"
CAMERAS = {
    "RTSP": lambda: RtspCamera(film("libx264", slices="2")),
    "Motion JPEG": lambda: HttpCamera(motion_jpeg(film("mjpeg"))),
    "H.264 with B-frames and open groups": lambda: HttpCamera(
        film("libx264", bf="2", **{"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}), content_type="video/h264"
    ),
}


@pytest.fixture(autouse=True)
def finds_the_number(stand_in):
    """The class of the one object is the number in the frame."""
    stand_in.finds = lambda pixels: [{"scores": 0.9, "boxes": [10, 20, 60, 70], "classes": number_of(pixels)}]


@pytest.fixture
def camera():
    with CAMERAS["Motion JPEG"]() as camera:
        yield camera


@pytest.fixture(params=["blocking", "asyncio"])
def follow(request, stand_in, client):
    """Follow frames for at most `count` answers. Return each frame with its answer's number, and the iterator."""

    def blocking(frames, count=None):
        with contextlib.closing(client.detect_live(MODEL, frames)) as live:
            return [(frame, *found.class_ids) for frame, found in itertools.islice(live, count)], live

    async def with_asyncio(frames, count):
        answers = []
        async with AsyncClient(stand_in.url) as client, contextlib.aclosing(client.detect_live(MODEL, frames)) as live:
            async for frame, found in live:
                answers.append((frame, *found.class_ids))
                if len(answers) == count:
                    break
        return answers, live

    return blocking if request.param == "blocking" else lambda x, count=None: asyncio.run(with_asyncio(x, count))


def decoded(packets, codec):
    decoder = av.CodecContext.create(codec, "r")
    frames = [frame for each in [*map(av.Packet, packets), None] for frame in decoder.decode(each)]
    return [np.asarray(stream.to_picture(each, None, stream.VideoReformatter())) for each in frames]


def outrunning(stand_in, frames):
    """Give one frame, and all the others while the server has it."""
    has_first, has_all = threading.Event(), threading.Event()
    stand_in.before_answer = lambda _: (has_first.set(), has_all.wait(PATIENCE))
    for frame in frames:
        yield frame
        has_first.wait(PATIENCE)
    has_all.set()


def test_only_the_newest_frame_is_answered_and_the_others_are_counted(follow, stand_in):
    frames = [numbered(BLACK, number) for number in range(50)]

    ((first, first_number), (last, last_number)), live = follow(outrunning(stand_in, frames))

    assert first is frames[0] and last is frames[49]
    assert (first_number, last_number, live.number, live.dropped) == (0, 49, 49, 48)


def test_a_camera_may_fill_the_same_array_again(follow, stand_in):
    def frames(pixels):
        for number in range(9):
            pixels[:] = numbered(BLACK, number)
            yield pixels
        pixels[:] = 255

    assert [number for _, number in follow(outrunning(stand_in, frames(BLACK.copy())))[0]] == [0, 8]


def test_dropped_frames_are_not_kept(client, stand_in):
    alive, most = set(), 0

    class Frame(np.ndarray):
        def __del__(self):
            alive.discard(id(self))

    def frames():
        nonlocal most
        for _ in range(500):
            frame = BLACK.view(Frame)
            alive.add(id(frame))
            most = max(most, len(alive))
            yield frame

    assert len(list(client.detect_live(MODEL, outrunning(stand_in, frames())))) == 2
    assert most <= 4


def test_an_error_of_the_source_or_of_a_frame_is_raised(follow):
    def unplugged():
        yield BLACK
        raise LookupError("unplugged")

    with pytest.raises(LookupError, match="unplugged"):
        follow(unplugged())
    with pytest.raises(TypeError, match="expected uint8"):
        follow([BLACK, BLACK / 255])
    with pytest.raises(TypeError, match="expected an iterable of frames"):
        follow(BLACK)
    with pytest.raises(ValueError, match="expected frames, a stream's URL"):
        follow("clip.mp4")


def test_closing_stops_the_reading(follow):
    has_stopped = threading.Event()

    def endless():
        try:
            while True:
                time.sleep(0.002)
                yield BLACK
        finally:
            has_stopped.set()

    assert len(follow(endless(), 2)[0]) == 2
    assert has_stopped.wait(PATIENCE)


def test_asyncio_takes_an_asynchronous_source_and_cancels_it(stand_in):
    async def main():
        has_stopped = asyncio.Event()

        async def frames():
            try:
                yield numbered(BLACK, 7)
                await asyncio.Future()
            finally:
                has_stopped.set()

        async with AsyncClient(stand_in.url) as client:
            async for _, found in client.detect_live(MODEL, frames()):
                assert list(found.class_ids) == [7]
                break
            await asyncio.wait_for(has_stopped.wait(), PATIENCE)

    asyncio.run(main())


@pytest.mark.parametrize("kind", CAMERAS)
def test_a_stream_gives_whole_frames_though_most_are_dropped(kind, follow, stand_in, caplog):
    stand_in.before_answer = lambda _: time.sleep(0.07)

    with CAMERAS[kind]() as camera:
        answers, live = follow(camera.url, 8)

    whole = decoded(*((film("mjpeg"), "mjpeg") if kind == "Motion JPEG" else (camera.packets, "h264")))
    assert all(np.array_equal(frame, whole[number]) for frame, number in answers)
    assert live.dropped == live.number - 7 > 20
    assert abs(live.timestamp - time.time()) < PATIENCE
    assert not caplog.text


@pytest.mark.parametrize(
    ("format", "muxer"),
    [("mpegts", {}), ("flv", {}), ("matroska", {"live": "1"}), ("mp4", {"movflags": "frag_keyframe+empty_moov"})],
)
def test_a_container_over_http_is_followed(format, muxer, client, tmp_path):
    clip = write_clip(tmp_path / "clip", pictures(30, 128, 96) * 4, format, muxer=muxer, sound=format != "mp4")
    whole, data = [np.asarray(each.picture) for each in read(clip)[0]], clip.read_bytes()

    with HttpCamera([data], rate=0.01, content_type="application/octet-stream") as camera:
        camera.frames_each = 1
        frame, _ = next(client.detect_live(MODEL, camera.url))

    assert any(np.array_equal(frame, each) for each in whole)


def test_closing_hangs_up(follow, camera):
    follow(camera.url, 1)

    assert camera.has_hung_up.wait(PATIENCE)


@pytest.mark.parametrize("codec", ["mjpeg", "libx264"])
def test_a_damaged_frame_is_dropped_with_those_that_need_it(codec, client, caplog):
    packets = [each[: len(each) // 2] if number % 20 == 10 else each for number, each in enumerate(film(codec))]
    whole = decoded(film(codec), codec.replace("libx", "h"))

    with HttpCamera(motion_jpeg(packets)) if codec == "mjpeg" else HttpCamera(packets, 100, "video/h264") as camera:
        for frame, found in client.detect_live(MODEL, camera.url):
            assert np.array_equal(frame, whole[found.class_ids[0]])
            if "dropped a damaged frame, 2 so far" in caplog.text:
                break


def test_a_dropped_connection_is_made_again_ever_more_rarely(client, camera, caplog, monkeypatch):
    monkeypatch.setattr(stream, "_FIRST_PAUSE_SECONDS", 0.1)
    camera.frames_each = 3

    for _ in client.detect_live(MODEL, camera.url):
        if len(camera.starts) >= 5:
            break

    assert (np.diff(camera.starts[:5]) > 0.75 * np.array([0.1, 0.2, 0.4, 0.8])).all()
    assert caplog.messages[0].startswith(f"{camera.name} is away: connecting again")
    assert caplog.messages[1] == f"{camera.name} is back"


def test_a_stalled_connection_is_made_again(client, camera, caplog, monkeypatch):
    monkeypatch.setattr(stream, "_STALL_SECONDS", 0.5)
    camera.frames_each, camera.stalls = 20, True

    live = client.detect_live(MODEL, camera.url)
    next(_ for _ in live if live.number >= 20)
    live.close()

    assert len(camera.starts) >= 2
    assert "is away" in caplog.text


@pytest.mark.parametrize("fault", ["restarts", "hangs"])
def test_an_rtsp_camera_is_followed_when_it_is_back(fault, client, caplog, monkeypatch):
    monkeypatch.setattr(stream, "_STALL_SECONDS", 1.0)
    camera = CAMERAS["RTSP"]()

    with contextlib.ExitStack() as running:
        running.enter_context(camera)
        live = client.detect_live(MODEL, camera.url)
        next(live)
        if fault == "restarts":
            running.close()
        else:
            camera.process.send_signal(signal.SIGSTOP)
        end = time.monotonic() + PATIENCE
        while "is away" not in caplog.text and time.monotonic() < end:
            time.sleep(0.05)
        running.enter_context(camera) if fault == "restarts" else camera.process.send_signal(signal.SIGCONT)
        back = time.time()
        next(_ for _ in live if live.timestamp > back)
        live.close()

    assert caplog.messages[0].startswith(f"{camera.name} is away")
    assert caplog.messages[1] == f"{camera.name} is back"


def test_a_local_cameras_raw_frames_are_read(client, monkeypatch, tmp_path):
    """A file of red frames in YUYV, as webcams send them, stands in for the driver."""
    opened, open_really = [], av.open

    (tmp_path / "frames").write_bytes(bytes([81, 90, 81, 240]) * 64 * 96 * 3)

    def open_file(path, mode, format, **_):
        opened.append((path, format))
        return open_really(tmp_path / "frames", mode, "rawvideo", {"video_size": "128x96", "pixel_format": "yuyv422"})

    monkeypatch.setattr(av, "open", open_file)

    with contextlib.closing(client.detect_live(MODEL, Path("/dev/video987"))) as live:
        frames = [frame for frame, _ in itertools.islice(live, 2)]

    assert opened[0] == ("/dev/video987", "v4l2")
    assert np.abs(np.array(frames, int) - [255, 0, 0]).max() <= 3


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://admin:secret@camera:554/yard", "rtsp://camera:554/yard"),
        ("rtsp://admin:sec@ret@[::1]/yard", "rtsp://[::1]/yard"),
        ("rtsp://admin:sec/ret@camera/yard", "rtsp://..."),
        ("http://camera/video.cgi?user=admin&pwd=secret", "http://camera/video.cgi"),
        ("http://camera/video.cgi?pwd=sec@ret", "http://..."),
        ("rtsp://camera/user=admin_password=secret_channel=1", "rtsp://camera/user"),
        ("a?b@c.jpg", "a?b@c.jpg"),
    ],
)
def test_a_name_has_no_secrets(url, shown):
    assert without_secrets(url) == shown


def test_no_password_is_in_a_traceback_or_in_any_log(client, camera, caplog):
    caplog.set_level(logging.DEBUG, "libav")
    av.logging.set_level(av.logging.TRACE)
    wrong = camera.url.replace(LOGIN, "admin:hunter22")
    try:
        with pytest.raises(ConnectionError, match="401 Unauthorized") as refused:
            next(client.detect_live(MODEL, wrong))
    finally:
        av.logging.set_level(None)
    with pytest.raises(ValueError, match="call detect_live") as misused:
        client.detect(MODEL, wrong)

    shown = traceback.format_exception(refused.value) + traceback.format_exception(misused.value)
    assert "hunter2" not in caplog.text + "".join(shown)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["http://admin:hunter22@{host}/yard"], "401 Unauthorized"),
        (["http://admin:hunter2@/#@{host}/yard"], "write / ? # in a password as"),
        (["rtmp://admin:hunter2@{host}/yard"], "expected a URL that starts with rtsp://"),
        (["photo.jpg", "{url}"], "give it alone"),
        (["photo.jpg", "--wait", "{url}"], "unrecognized arguments"),
        (["/dev/video987"], "/dev/video987: the stream cannot be read: No such file"),
    ],
)
def test_a_wrong_address_fails_at_once_without_its_password(words, cause, stand_in, camera, capfd, tmp_path):
    words = [each.format(url=camera.url, host=camera.name.split("/")[2]) for each in words]

    try:
        status = run("detect", *words, "--model", MODEL, "--url", stand_in.url, "--json", "--draw", tmp_path)
    except SystemExit as usage:
        status = usage.code

    out, err = capfd.readouterr()
    assert status in (1, 2)
    assert cause in err
    assert "hunter2" not in out + err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["clip", "photo", "playlist", "page"])
def test_what_is_not_live_is_refused(kind, client, tmp_path):
    data = {
        "clip": write_clip(tmp_path / "clip", pictures()).read_bytes(),
        "photo": film("mjpeg")[0],
        "playlist": b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1.2,\nother.ts\n",
        "page": b"<html>Log in</html>",
    }[kind]

    with HttpCamera([data], content_type="application/octet-stream") as camera:
        camera.frames_each, camera.headers["Content-Length"] = 1, len(data)
        with pytest.raises(ConnectionError, match="it is a file" if kind in ("clip", "photo") else "expected RTSP"):
            next(client.detect_live(MODEL, camera.url))


def test_a_cameras_certificate_is_checked(client, tmp_path, monkeypatch):
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    with HttpCamera(motion_jpeg(film("mjpeg")), tls=tls) as camera:
        with pytest.raises(ConnectionError, match="cannot be read"):
            next(client.detect_live(MODEL, camera.url))
        with pytest.raises(ConnectionError, match="cannot be read"):
            next(client.detect_live(MODEL, camera.url.replace("https", "rtsps")))
        assert not camera.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with pytest.raises(ConnectionError):  # it is trusted, but speaks no RTSP
            next(client.detect_live(MODEL, camera.url.replace("https", "rtsps")))
        assert "RTSP/1.0" in str(camera.requests)
        assert next(client.detect_live(MODEL, camera.url))[0].shape == BLACK.shape


def started(stand_in, *words):
    command = [Path(sys.executable).with_name("boxsieve"), "detect", *words, "--model", MODEL, "--url", stand_in.url]
    command = ["env", "--default-signal=INT", *command, "--json"]  # a shell's background job ignores it
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def interrupted(process, number):
    """Return the exit status, the lines and standard error."""
    with process:
        lines = [process.stdout.readline() for _ in range(5)]
        assert all(lines), process.stderr.read()
        process.send_signal(number)
        lines += process.stdout.readlines()
        return process.wait(PATIENCE), [json.loads(each) for each in lines], process.stderr.read()


@pytest.mark.parametrize(("kind", "number"), [("RTSP", signal.SIGINT), ("Motion JPEG", signal.SIGTERM)])
def test_detect_follows_a_stream_until_a_signal_and_leaves_a_clip(kind, number, stand_in, tmp_path):
    stand_in.before_answer, start = lambda _: time.sleep(0.05), time.time()

    with CAMERAS[kind]() as camera:
        status, lines, err = interrupted(started(stand_in, camera.url, "--draw", tmp_path), number)

    (drawn,) = tmp_path.iterdir()
    frames, error = read(drawn)
    assert (status, error) == (128 + number, None)
    assert len(played(drawn)) == len(frames) in (len(lines), len(lines) + 1)
    for index, (line, frame) in enumerate(zip(lines, frames, strict=False)):
        assert (line["image"], line["dropped"]) == (camera.name, line["frame"] - index)
        assert line["time"] == pytest.approx(float(frame.time), abs=1e-4)
        assert start < line["timestamp"] == pytest.approx(lines[0]["timestamp"] + line["time"], abs=0.05)
    assert err.startswith(f"{camera.name}: answered ")
    assert err.endswith(f"; drawn in {drawn}\n")
    assert "hunter2" not in f"{lines} {err} {drawn.read_bytes()}"


def test_sigterm_leaves_a_files_drawing_playable(stand_in, tmp_path):
    clip = write_clip(tmp_path / "walk.mp4", pictures() * 10)
    stand_in.before_answer = lambda _: time.sleep(0.1)

    status, lines, _ = interrupted(started(stand_in, clip, "--draw", tmp_path, "--concurrency", "1"), signal.SIGTERM)

    assert status == 143
    assert len(played(tmp_path / "walk_boxes.mp4")) in (len(lines), len(lines) + 1)
    assert read(tmp_path / "walk_boxes.mp4")[1] is None


def test_a_clips_drawing_replaces_only_its_own_earlier_one(stand_in, tmp_path):
    clip = write_clip(tmp_path / "walk.mp4", pictures(3))
    users = write_clip(tmp_path / "walk_boxes.mp4", pictures(5)).read_bytes()

    for _ in range(2):
        assert run("detect", clip, "--model", MODEL, "--url", stand_in.url, "--draw", tmp_path) == 0

    assert sorted(os.listdir(tmp_path)) == ["walk.mp4", "walk_boxes.mp4", "walk_boxes_2.mp4"]
    assert (tmp_path / "walk_boxes.mp4").read_bytes() == users
    assert len(played(tmp_path / "walk_boxes_2.mp4")) == 3


def test_without_the_extra_a_stream_names_it(stand_in, camera):
    program = "import sys, boxsieve.cli.main as m; sys.modules['av'] = None; sys.exit(m.main())"
    words = ["detect", camera.url, "--model", MODEL, "--url", stand_in.url]

    process = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)

    assert process.returncode == 1
    assert "'video' extra" in process.stderr


def test_the_manuals_tracker_keeps_each_objects_id(stand_in):
    (recipe,) = (each for page in DOCS for each in blocks(page, "python") if "from trackers" in each)
    start = time.monotonic()

    def two_that_part(_):
        moved = 5 * (time.monotonic() - start)
        boxes = ([x, 0, x + 200, 200] for x in (1000 + moved, 700 - moved))
        return [{"scores": 0.9, "boxes": box, "classes": class_id} for class_id, box in enumerate(boxes)]

    stand_in.finds = two_that_part
    with CAMERAS["RTSP"]() as camera:
        for theirs, ours in {"localhost:8001": stand_in.url, "yolo11n": MODEL, RECIPES_URL: camera.url}.items():
            assert theirs in recipe
            recipe = recipe.replace(theirs, ours)
        command, environment = [tools.python_with_trackers(), "-uc", recipe], {"PYTHONPATH": str(ROOT / "backend")}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
            lines = [process.stdout.readline().split() for _ in range(40)]
            process.kill()

    ids = {(label, number) for _, label, number, *_ in lines}
    assert sorted(label for label, _ in ids) == ["ant", "bee"]
    assert len({number for _, number in ids}) == 2
