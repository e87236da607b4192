"""Reading and writing clips. OpenCV, which has an FFmpeg of its own, is the player."""

import itertools
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorRange
from PIL import Image

from boxsieve.client.video.reader import VideoFile
from boxsieve.client.video.writer import ClipWriter
from tests.detectors.clips import KINDS, packet_places, pictures, write_clip


def read(path):
    """Return the frames, and the error after them or None."""
    frames = []
    try:
        with VideoFile(str(path)) as clip:
            for frame in clip.frames():
                frames.append(frame)
    except ValueError as error:
        return frames, str(error)
    return frames, None


def copied(path):
    frames, error = read(path)
    assert error is None
    with ClipWriter(path.with_name("copy:1.mp4")) as writer:
        for frame in frames:
            writer.write(frame)
    return path.with_name("copy:1.mp4")


def played(path):
    player = cv2.VideoCapture(str(path))
    player.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return [
        frame[..., ::-1]
        for _, frame in itertools.takewhile(lambda got: got[0], map(cv2.VideoCapture.read, itertools.repeat(player)))
    ]


def distance(one, other):
    return np.abs(np.asarray(one, int) - np.asarray(other)).mean()


def assert_start_of(frames, whole):
    assert [each.picture for each in frames] == [each.picture for each in whole[: len(frames)]]


@pytest.fixture(params=KINDS)
def clip(request, tmp_path):
    format, codec = KINDS[request.param]
    return write_clip(
        tmp_path / "clip", pictures(), format, codec, sound=format in ("mp4", "matroska", "mpegts", "flv")
    )


def test_frames_come_in_order_and_in_time(clip):
    frames, error = read(clip)

    assert error is None
    assert [np.argmin([distance(each.picture, x) for x in pictures()]) for each in frames] == list(range(30))
    assert [each.time for each in frames] == [Fraction(index, 25) for index in range(30)]
    assert len(played(copied(clip))) == 30


def test_a_truncated_clip_gives_the_frames_before_the_cut_and_an_error(clip):
    (whole, _), data = read(clip), clip.read_bytes()
    places = list(enumerate(packet_places(clip)))[15:]
    kept, (place, size) = max(places, key=lambda each: each[1][1] if each[1][0] else 0)  # MPEG-PS tells few places
    clip.write_bytes(data[: place + size // 2])

    frames, error = read(clip)

    assert error.startswith(f"{clip}: the clip is damaged at frame {len(frames)}: ")
    assert kept - 4 <= len(frames) <= kept + 2  # frames are stored out of order, and MPEG-PS's places are rough
    assert_start_of(frames, whole)


@pytest.mark.parametrize(
    "kind", ["H.264 in MP4", "HEVC in MOV", "H.264 in Matroska", "VP9 in WebM", "H.264 in AVI", "H.264 in FLV"]
)
def test_a_cut_between_two_frames_is_noticed_and_skips_none(kind, tmp_path):
    clip = write_clip(tmp_path / "clip", pictures(), *KINDS[kind])
    (whole, _), data = read(clip), clip.read_bytes()

    for kept, (place, _) in list(enumerate(packet_places(clip)))[1:]:
        clip.write_bytes(data[:place])
        frames, error = read(clip)
        assert error
        assert kept - 3 <= len(frames) <= kept
        assert_start_of(frames, whole)


@pytest.mark.parametrize("kind", [each for each in KINDS if "PS" not in each and "HEVC" not in each])
def test_a_hole_in_a_clip_is_not_patched(kind, tmp_path):
    clip = write_clip(tmp_path / "clip", pictures(30, 192, 128), *KINDS[kind])
    (whole, _), data = read(clip), bytearray(clip.read_bytes())
    place, size = max(packet_places(clip)[8:16], key=lambda each: each[1])  # the key frame 12
    data[place + size // 4 : place + size * 3 // 4] = bytes(size * 3 // 4 - size // 4)
    clip.write_bytes(data)

    frames, error = read(clip)

    assert "damaged" in error
    assert 7 <= len(frames) <= 15
    assert_start_of(frames, whole)


def test_frames_that_a_container_loses_are_not_skipped(tmp_path):
    clip = write_clip(tmp_path / "clip", pictures(), "matroska", "mjpeg", muxer={"cluster_time_limit": "100"})
    (whole, _), data = read(clip), bytearray(clip.read_bytes())
    place, _ = packet_places(clip)[10]
    data[place - 8 : place + 8] = bytes(16)
    clip.write_bytes(data)

    frames, error = read(clip)

    assert "damaged" in error
    assert len(frames) in (9, 10)
    assert_start_of(frames, whole)


@pytest.mark.parametrize("lost", range(3, 24, 4))
def test_a_frame_that_a_broadcast_lost_is_not_skipped(lost, tmp_path):
    clip = write_clip(tmp_path / "clip", pictures(), "mpegts")
    (whole, _), data, places = read(clip), clip.read_bytes(), packet_places(clip)
    clip.write_bytes(data[: places[lost][0]] + data[places[lost + 1][0] :])

    frames, error = read(clip)

    assert "damaged" in error
    assert_start_of(frames, whole)


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_a_broadcast_that_lost_part_of_a_frame_is_not_patched(codec, tmp_path):
    clip = write_clip(tmp_path / "clip", pictures(30, 192, 128), "mpegts", codec)
    (whole, _), data = read(clip), clip.read_bytes()
    place, _ = max(packet_places(clip)[8:16], key=lambda each: each[1])
    clip.write_bytes(data[: place + 2 * 188] + data[place + 3 * 188 :])

    frames, error = read(clip)

    assert "damaged" in error
    assert_start_of(frames, whole)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_joined_segments_are_one_clip(codec, tmp_path):
    clip = write_clip(tmp_path / "clip", pictures(), "mpegts", codec)
    whole, _ = read(clip)
    clip.write_bytes(2 * clip.read_bytes())

    frames, error = read(clip)

    assert error is None
    assert [each.picture for each in frames] == 2 * [each.picture for each in whole]
    assert frames[-1].time == Fraction(59, 25)


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts", "flv"])
def test_a_pause_before_the_last_frame_is_no_damage(format, tmp_path):
    times = [*range(0, 1160, 40), 1400]

    frames, error = read(write_clip(tmp_path / "clip", pictures(), format, milliseconds=times))

    assert error is None
    assert [1000 * each.time for each in frames] == times


@pytest.mark.parametrize(
    ("format", "codec"), [("asf", "wmv2"), ("mxf", "mpeg2video"), ("ogg", "libvpx"), ("yuv4mpegpipe", "rawvideo")]
)
def test_containers_that_hide_damage_are_still_read(format, codec, tmp_path):
    frames, error = read(write_clip(tmp_path / "clip", pictures(), format, codec))

    assert error is None
    assert [np.argmin([distance(each.picture, x) for x in pictures()]) for each in frames] == list(range(30))
    assert [each.time for each in frames] == [Fraction(index, 25) for index in range(30)]


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_recorded_stream_begins_at_its_first_key_frame(format, tmp_path):
    source = write_clip(tmp_path / "source", pictures())
    with av.open(source) as whole, av.open(tmp_path / "recorded", "w", format) as recorded:
        stream = recorded.add_stream_from_template(whole.streams.video[0])
        for packet in [each for each in whole.demux() if each.size][5:]:
            packet.stream = stream
            recorded.mux(packet)

    frames, error = read(tmp_path / "recorded")

    assert (len(frames), error) == (18, None)
    assert_start_of(frames, read(source)[0][12:])


def test_a_colour_box_without_its_last_byte_is_no_damage(tmp_path):
    """As some Android phones write it: google/ExoPlayer 9332."""

    def tag(stream):
        stream.colorspace = stream.color_primaries = stream.color_trc = 1

    clip = write_clip(tmp_path / "clip.mp4", pictures(), setup=tag, muxer={"movflags": "write_colr"})
    (whole, _), data = read(clip), bytearray(clip.read_bytes())
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1", b"colr"):
        start = data.rindex(name) - 4
        data[start : start + 4] = (int.from_bytes(data[start : start + 4]) - 1).to_bytes(4)
    assert data[start : start + 12] == b"\0\0\0\x12colrnclx"
    clip.write_bytes(data[: start + 18] + data[start + 19 :])

    assert read(clip) == (whole, None)
    assert len(whole) == 30


@pytest.mark.parametrize(
    ("codec", "format", "marker", "extra"),
    [
        ("mjpeg", "avi", b"\xff\xdb", b"\xff\xe0\0\x04\0\0"),
        ("libx264", "h264", b"\0\0\1\x65", b"\0\0\1\x06\x05\x40\x01\x80"),
    ],
    ids=["a short APP segment", "a short SEI message"],
)
def test_a_cameras_faulty_metadata_is_no_damage(codec, format, marker, extra, tmp_path):
    source = write_clip(tmp_path / "source", pictures(), format, codec)
    with av.open(source) as whole, av.open(tmp_path / "clip", "w", format) as clip:
        stream = clip.add_stream_from_template(whole.streams.video[0])
        for number, data in enumerate(bytes(each) for each in whole.demux() if each.size):
            packet = av.Packet(data.replace(marker, extra + marker, 1))
            packet.stream, packet.pts, packet.dts, packet.time_base = stream, number, number, Fraction(1, 25)
            packet.is_keyframe = True
            clip.mux(packet)

    assert (tmp_path / "clip").stat().st_size > source.stat().st_size
    assert read(tmp_path / "clip") == (read(source)[0], None)


def test_colours_that_ffmpeg_cannot_convert_are_not_called_damage(tmp_path):
    clip = write_clip(tmp_path / "clip", pictures(2), **{"x264-params": "colormatrix=YCgCo"})

    assert "frame 0 cannot be converted to RGB" in read(clip)[1]


def test_a_recorded_broadcast_begins_at_its_first_key_frame(tmp_path):
    clip = write_clip(tmp_path / "clip", pictures(), "mpegts")
    whole, _ = read(clip)
    clip.write_bytes(clip.read_bytes()[packet_places(clip)[5][0] :])

    frames, error = read(clip)

    assert (len(frames), error) == (18, None)
    assert_start_of(frames, whole[12:])


def test_a_clip_that_was_trimmed_without_encoding_is_sound(tmp_path):
    source = write_clip(tmp_path / "source.mp4", pictures())
    with av.open(source) as whole, av.open(tmp_path / "trimmed.mp4", "w") as trimmed:
        stream = trimmed.add_stream_from_template(whole.streams.video[0])
        for packet in (each for each in whole.demux() if each.size):  # its edit list hides the first five frames
            packet.pts, packet.dts = (each - 5 * packet.duration for each in (packet.pts, packet.dts))
            packet.stream = stream
            trimmed.mux(packet)

    frames, error = read(tmp_path / "trimmed.mp4")

    assert (len(frames), error) == (25, None)
    assert_start_of(frames, read(source)[0][5:])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_clip_is_upright(degrees, mirrored, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", pictures(3), setup=lambda x: x.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(pictures(3)[0], degrees // 90)[:, :: -1 if mirrored else 1]

    assert distance(read(clip)[0][0].picture, expected) < 8
    assert distance(played(copied(clip))[0], expected) < 8
    assert mirrored or distance(played(clip)[0], expected) < 8


@pytest.mark.parametrize(
    ("matrix", "red_weight", "blue_weight"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
@pytest.mark.parametrize("color_range", [ColorRange.MPEG, ColorRange.JPEG])
@pytest.mark.parametrize(("codec", "bits"), [("libx264", 8), ("libx265", 10), ("libvpx-vp9", 8)])
def test_colours_follow_the_clips_matrix_and_range(codec, bits, matrix, red_weight, blue_weight, color_range, tmp_path):
    red, green, blue = colour = np.array([230, 40, 90])
    luma = red_weight * red + blue_weight * blue + (1 - red_weight - blue_weight) * green
    chroma = np.array([(blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)])
    values = (
        [luma, *(128 + chroma)]
        if color_range == ColorRange.JPEG
        else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    )
    frame = av.VideoFrame(64, 64, "yuv420p" if bits == 8 else "yuv420p10le")
    frame.colorspace, frame.color_range = matrix, color_range
    for plane, value in zip(frame.planes, values, strict=True):
        np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)[:] = round(value * 2 ** (bits - 8))

    def tag(stream):
        stream.pix_fmt, stream.colorspace, stream.color_range = frame.format.name, matrix, color_range

    # With B-frames, x265 gives a lone frame a random decoding time.
    clip = write_clip(tmp_path / "clip.mp4", [frame], "mp4", codec, setup=tag, crf="1", bf="0")

    for path in (clip, copied(clip)):
        ((picture, _, _, look),), _ = read(path)
        assert np.abs(np.asarray(picture) - colour).max() <= 3
        assert look.colorspace == matrix


def test_uneven_timing_odd_sizes_and_wide_pixels_are_kept(tmp_path):
    times, odd = [0, 33, 66, 200, 210, 1000, 1040], pictures(7, 95, 63)

    def widen(stream):
        stream.codec_context.sample_aspect_ratio, stream.pix_fmt = Fraction(4, 3), "yuv444p"

    clip = write_clip(tmp_path / "clip.mp4", odd, milliseconds=times, setup=widen)

    assert [each.picture.size for each in read(clip)[0]] == [(95, 63)] * 7
    with av.open(copied(clip)) as copy:
        stream = copy.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.sample_aspect_ratio) == ("h264", "yuv420p", Fraction(4, 3))
        assert [round(1000 * each.time) for each in copy.decode()] == times
    assert distance(played(copied(clip))[6][:63, :95], odd[6]) < 8


def test_a_clip_whose_size_changes_is_drawn_at_its_first(tmp_path):
    parts = [write_clip(tmp_path / "part", pictures(4, *size), "h264").read_bytes() for size in ((96, 64), (48, 32))]
    (clip := tmp_path / "clip").write_bytes(b"".join(parts))

    assert [each.picture.size for each in read(clip)[0]] == [(96, 64)] * 4 + [(48, 32)] * 4
    assert [each.shape for each in played(copied(clip))] == [(64, 96, 3)] * 8


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1.2,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
    ids=["ffconcat", "m3u8"],
)
def test_a_playlist_is_not_followed(text, tmp_path, request):
    write_clip(tmp_path / "other.ts", pictures(), "mpegts")
    (playlist := tmp_path / f"list.{request.node.callspec.id}").write_text(text)
    with av.open(playlist) as unguarded:
        assert len(list(unguarded.decode())) == 30

    frames, error = read(playlist)

    assert not frames
    assert error.startswith(f"{playlist}: the clip cannot be read: expected MP4, MOV")


@pytest.mark.parametrize(("name", "width"), [("missing/out.mp4", 96), ("out.mp4", 20_000)])
def test_a_clip_that_cannot_be_written_is_named(name, width, tmp_path):
    (frame,), _ = read(write_clip(tmp_path / "clip.mp4", pictures(1)))

    with pytest.raises(OSError, match=f"{name}: a clip of {width} x 64 cannot"), ClipWriter(tmp_path / name) as writer:
        writer.write(frame._replace(picture=frame.picture.resize((width, 64))))


def test_a_path_is_never_a_url(tmp_path):
    with pytest.raises(FileNotFoundError):
        VideoFile(f"file:{write_clip(tmp_path / 'clip.mp4', pictures(2))}")


def test_a_recording_that_was_never_finished_is_refused_with_the_cause(tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", pictures(), muxer={})
    clip.write_bytes(clip.read_bytes()[:3000])

    assert read(clip) == ([], f"{clip}: the clip cannot be read: moov atom not found")


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("count", [1, 200], ids=["on closing", "on writing"])
def test_a_full_disk_is_reported_with_the_clips_name(count, live, tmp_path):
    (frame,), _ = read(write_clip(tmp_path / "clip.mp4", pictures(1)))
    (path := tmp_path / "out.mp4").symlink_to("/dev/full")

    with pytest.raises(OSError, match=f"^{path}: .* No space left on device"), ClipWriter(path, live=live) as writer:
        for number in range(count):
            noise = np.random.default_rng(number).integers(0, 255, (64, 96, 3), np.uint8)
            writer.write(frame._replace(picture=Image.fromarray(noise), time=Fraction(number, 25)))
