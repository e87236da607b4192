"""Frames as an MP4 file that ordinary players open: H.264 in 4:2:0."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from boxsieve.client.video.reader import EXACT_COLOURS, VideoFrame
from boxsieve.core.cores import usable_cores

_TICK = Fraction(1, 120_000)  # a whole number of them makes a frame at every usual rate, also 23.976 and 29.97
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20"}
# A stream has no end, so its index can be neither kept in memory nor moved to the front. It is written by the second.
_LIVE_MUXER_OPTIONS = {"movflags": "empty_moov+default_base_moof+skip_trailer", "frag_duration": "1000000"}
_BT_601 = 6  # FFmpeg's number of the matrix that stands in for any but these:
_USUAL_MATRICES = (1, 2, 5, 6, 7, 9)  # BT.709, unstated, BT.601 twice, SMPTE 240M and BT.2020


class ClipWriter:
    """The file appears with the first frame, which sets its size. It is whole once the writer is closed."""

    def __init__(self, path: Path, *, live: bool = False) -> None:
        self._path, self._is_live = path, live
        self._cleanup, self._reformatter = contextlib.ExitStack(), VideoReformatter()
        self._stream: av.VideoStream | None = None
        self._size = 0, 0
        self._last_tick = -1
        self._durations: dict[int | None, int] = {}  # of the frames in the encoder, which does not pass them on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._naming_failures(), self._cleanup:
            if self._stream is not None:
                self._encode(self._stream, None)

    def write(self, frame: VideoFrame) -> None:
        pixels = np.asarray(frame.picture)
        height, width, _ = pixels.shape
        if height % 2 or width % 2:  # 4:2:0 has no odd sizes, and scaling would blur
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        with self._naming_failures():
            stream = self._stream = self._stream or self._start(frame, pixels.shape[1], pixels.shape[0])
            self._encode(stream, self._converted(stream, frame, pixels))

    def _converted(self, stream: av.VideoStream, frame: VideoFrame, pixels: np.ndarray) -> av.VideoFrame:
        rgb = av.VideoFrame.from_ndarray(pixels, format="rgb24")
        rgb.colorspace = stream.codec_context.colorspace  # which the conversion then uses
        converted = self._reformatter.reformat(
            rgb, stream.width, stream.height, "yuv420p", interpolation=EXACT_COLOURS, dst_color_range=ColorRange.MPEG
        )
        converted.pts = self._last_tick = max(round(frame.time / _TICK), self._last_tick + 1)
        converted.time_base, self._durations[converted.pts] = _TICK, round(frame.duration / _TICK)
        return converted

    def _start(self, frame: VideoFrame, width: int, height: int) -> av.VideoStream:
        self._size = width, height
        muxer_options = dict(_LIVE_MUXER_OPTIONS) if self._is_live else {"movflags": "faststart"}
        # "file:" keeps a name with a colon from being taken for a URL.
        container = av.open(f"file:{self._path}", "w", "mp4", container_options=muxer_options)
        self._container = self._cleanup.enter_context(container)
        rate = (1 / frame.duration).limit_denominator(1001)
        stream = container.add_stream(
            "libx264", rate, _ENCODER_OPTIONS | ({"tune": "zerolatency"} if self._is_live else {})
        )
        stream.width, stream.height, stream.pix_fmt, stream.time_base = width, height, "yuv420p", _TICK
        encoder, look = stream.codec_context, frame.look
        encoder.time_base, encoder.sample_aspect_ratio, encoder.color_range = _TICK, look.pixel_aspect, ColorRange.MPEG
        encoder.colorspace = look.colorspace if look.colorspace in _USUAL_MATRICES else _BT_601
        encoder.color_primaries, encoder.color_trc = look.color_primaries, look.color_trc
        encoder.thread_count = usable_cores()
        return stream

    def _encode(self, stream: av.VideoStream, frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            self._stream = None  # so that closing does not try again
            width, height = self._size
            raise OSError(f"{self._path}: a clip of {width} x {height} cannot be written: {error.strerror}") from error
