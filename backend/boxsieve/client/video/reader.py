"""A clip's frames as a player shows them, up to any damage."""

import contextlib
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple, Self

import av
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from boxsieve.client.video.damage import DamageError, captured_log, first_complaint, has_lost_packets, missing_end
from boxsieve.client.video.decoder import StrictDecoder
from boxsieve.core.errors import BadValueError

# FFmpeg's names. It reads many more, but some, such as playlists, make it open other files and URLs.
_DEMUXERS = ("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf", "mxf", "ogg", "yuv4mpegpipe", "h264", "hevc")
_EXPECTED = "MP4, MOV, Matroska, WebM, AVI, MPEG-TS, MPEG-PS, FLV, WMV, MXF, Ogg, Y4M, or raw H.264 or HEVC"
_OPEN_OPTIONS = {"format_whitelist": ",".join(_DEMUXERS), "protocol_whitelist": "none", "flv_full_metadata": "1"}
# By the signs of a display matrix's first two rows.
_TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
# Without these, swscale's rounding darkens a picture by up to two grey levels.
EXACT_COLOURS = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class Look(NamedTuple):
    """What a player needs besides the pixels. The colour tags are FFmpeg's numbers."""

    pixel_aspect: Fraction
    colorspace: int
    color_primaries: int
    color_trc: int


class VideoFrame(NamedTuple):
    picture: Image.Image  # upright, in RGB
    time: Fraction  # in seconds from the first frame
    duration: Fraction
    look: Look


class VideoFile:
    """A local file's main video stream. Opening it, and `frames`, raise a `ValueError` that starts with its path."""

    def __init__(self, path: str) -> None:
        self.path = path
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(open(path, "rb"))  # FFmpeg would take a path for a URL
            with captured_log() as lines:
                try:
                    container = av.open(file, "r", container_options=_OPEN_OPTIONS, metadata_errors="ignore")
                except (av.FFmpegError, OSError) as error:
                    cause = first_complaint(lines)
                    cause = cause if cause and "whitelist" not in cause else f"expected {_EXPECTED}"
                    raise BadValueError(path, f"the clip cannot be read: {cause}") from error
            self._container = cleanup.enter_context(container)
            self._stream = self._main_stream()
            # Opening reads ahead, so these are about frames that are yet to come.
            warning = first_complaint(lines, container.format.name) or missing_end(container, file)
            self._decoder = StrictDecoder(self._stream, warning, has_lost_packets(lines))
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def expected_frames(self) -> int | None:
        """For a progress bar: most containers give only a duration."""
        seconds = (self._container.duration or 0) / av.time_base
        return self._stream.frames or round(seconds / self._decoder.period) or None

    def frames(self) -> Iterator[VideoFrame]:
        reformatter, count, time, first_time = VideoReformatter(), 0, Fraction(0), None
        previous = None
        try:
            for frame in self._decoder.frames():
                if previous is None:
                    turn, look = presentation(frame, self._stream.sample_aspect_ratio)
                    first_time = self._decoder.time_of(frame)
                elif first_time is None or (time := (self._decoder.time_of(frame) or 0) - first_time) <= previous.time:
                    time = previous.time + previous.duration
                picture = to_picture(frame, turn, reformatter)
                previous = VideoFrame(picture, time, self._decoder.duration_of(frame), look)
                yield previous
                count += 1
        except DamageError as error:
            raise BadValueError(self.path, f"the clip is damaged at frame {count}: {error}") from error
        except av.FFmpegError as error:
            raise BadValueError(self.path, f"frame {count} cannot be converted to RGB: {error.strerror}") from error
        if not count:
            raise BadValueError(self.path, "the clip has no frames")

    def _main_stream(self) -> av.VideoStream:
        videos = self._container.streams.video
        videos = tuple(each for each in videos if not each.disposition & av.stream.Disposition.attached_pic)
        if not videos:
            raise BadValueError(self.path, "the file holds no video")
        best = self._container.streams.best("video")
        stream = next((each for each in videos if each is best), videos[0])
        if stream.codec_context is None:
            raise BadValueError(self.path, "FFmpeg has no decoder for the clip's codec")
        return stream


def presentation(frame: av.VideoFrame, pixel_aspect: Fraction | None = None) -> tuple[Image.Transpose | None, Look]:
    turn, aspect = None, Fraction(pixel_aspect or 1)
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
        a, b, c, d = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)  # the nearest quarter turn
        turn = _TURNS.get((_sign(a), _sign(b), _sign(c), _sign(d)))
        aspect = 1 / aspect if b else aspect
    return turn, Look(aspect, frame.colorspace, frame.color_primaries, frame.color_trc)


def to_picture(frame: av.VideoFrame, turn: Image.Transpose | None, reformatter: VideoReformatter) -> Image.Image:
    rgb = reformatter.reformat(frame, format="rgb24", interpolation=EXACT_COLOURS, threads=1).planes[0]
    picture = Image.frombytes("RGB", (rgb.width, rgb.height), memoryview(rgb), "raw", "RGB", rgb.line_size)
    return picture if turn is None else picture.transpose(turn)


def _sign(value: int) -> int:
    return (value > 0) - (value < 0)
