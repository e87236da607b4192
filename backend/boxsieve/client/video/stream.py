"""An RTSP or HTTP stream, or a local camera.

A thread only receives packets, so that the connection never falls behind, and drops them at the next key frame.
They are decoded when a frame is asked for.
"""

import logging
import random
import ssl
import time
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from boxsieve.client.live import Arrival, Backlog, LiveFrame
from boxsieve.client.session import Run
from boxsieve.client.video.damage import DamageError, Log, captured_log, raising_on_damage
from boxsieve.client.video.decoder import checking_decoder
from boxsieve.client.video.reader import presentation, to_picture
from boxsieve.core.errors import BadValueError
from boxsieve.core.stream_address import checked_address, is_url, without_secrets

_OPENING_SECONDS, _STALL_SECONDS = 10.0, 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0
_MOST_WAITING_BYTES = 64 << 20  # since the last key frame
# FFmpeg's names. It reads many more, but some, such as playlists, make it open other files and URLs.
_DEMUXERS = ("rtsp", "mpjpeg", "mjpeg", "jpeg_pipe", "mpegts", "flv", "matroska", "mov", "h264", "hevc")
_EXPECTED = "RTSP, or over HTTP Motion JPEG, MPEG-TS, FLV, Matroska, WebM, fragmented MP4, or raw H.264 or HEVC"
_URL_OPTIONS = {
    "format_whitelist": ",".join(_DEMUXERS),
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,rtp,udp",
    "rtsp_flags": "prefer_tcp",  # UDP loses packets
    "allowed_media_types": "video",
    "analyzeduration": "500000",  # microseconds, by which the first frame is late
    "fpsprobesize": "0",
    "tls_verify": "1",
}

_log = logging.getLogger("boxsieve.client")
_jitter = random.Random()


class _Received(NamedTuple):
    packet: av.Packet
    decoder: av.VideoCodecContext  # each connection has its own
    arrival: Arrival


class _LostError(Exception):
    """Its message is the cause alone. FFmpeg's own errors quote the URL."""


class LiveStream:
    """A first connection that fails is raised, as its address is likely wrong. Later ones are tried without end."""

    def __init__(self, run: Run, source: str) -> None:
        self._run, self._address, self._name = run, checked_address(source), without_secrets(source)
        self._backlog, self._reformatter = Backlog[_Received](), VideoReformatter()
        self._count, self._is_away = 0, False  # the receiving thread's
        self._next_number: int | None = None  # of the packet that the decoder can go on with
        self._last_decoder: av.VideoCodecContext | None = None
        self._damaged = 0
        self._backlog.fill_with(self._stay_connected)

    def newest(self) -> LiveFrame | None:
        while waiting := self._backlog.take():
            last = None
            for received in waiting:
                for frame in self._decode(received):
                    last = frame, received.arrival
            if last is not None:
                return self._live_frame(*last)
        return None

    def close(self) -> None:
        self._backlog.close()

    def _decode(self, received: _Received) -> list[av.VideoFrame]:
        """After a gap or damage, frames count again from a key frame: those before it would be patched."""
        packet, decoder, arrival = received
        if arrival.number != self._next_number or decoder is not self._last_decoder:
            if not packet.is_keyframe:
                return []
            if decoder.is_open:
                decoder.flush_buffers()
        try:
            with raising_on_damage():
                frames = decoder.decode(packet)
            if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                raise DamageError("a frame's data is incomplete")
        except DamageError as error:
            self._damaged += 1
            if self._damaged.bit_count() == 1:  # ever more rarely
                _log.warning("%s: dropped a damaged frame, %d so far (%s)", self._name, self._damaged, error)
            return []
        self._next_number, self._last_decoder = arrival.number + 1, decoder
        return frames

    def _live_frame(self, frame: av.VideoFrame, arrival: Arrival) -> LiveFrame:
        name = f"{self._name}, frame {arrival.number}"
        try:
            with captured_log():
                picture = to_picture(frame, presentation(frame)[0], self._reformatter)
        except av.FFmpegError as error:
            raise BadValueError(name, f"it cannot be converted to RGB: {error.strerror}") from None
        return LiveFrame(np.array(picture), self._run.read(picture)._replace(name=name), arrival)

    def _stay_connected(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            start, count = time.monotonic(), self._count
            cause = self._receive()
            if self._backlog.has_ended.is_set():
                return
            if not self._count:
                raise ConnectionError(f"{self._name}: the stream cannot be read: {cause}")
            if self._count > count and time.monotonic() - start > _LONGEST_PAUSE_SECONDS:  # it was no brief return
                pause = _FIRST_PAUSE_SECONDS
            if not self._is_away:
                self._is_away = True
                _log.warning("%s is away: connecting again (%s)", self._name, cause)
            if self._backlog.has_ended.wait(_jitter.uniform(0.75 * pause, pause)):
                return
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _receive(self) -> str:
        """Fill the backlog from one connection, and return why that ended."""
        try:
            # FFmpeg's log quotes passwords. And PyAV fails if another thread turns it off while this one writes.
            with captured_log() as lines, self._open() as container:
                decoder, waiting_bytes = checking_decoder(_video_of(container)), 0
                for packet in _video_packets(container, lines):
                    if self._backlog.has_ended.is_set():
                        break
                    if self._is_away:
                        self._is_away = False
                        _log.warning("%s is back", self._name)
                    waiting_bytes += packet.size
                    if drop_older := packet.is_keyframe or waiting_bytes > _MOST_WAITING_BYTES:
                        waiting_bytes = 0
                    kept = packet if is_url(self._address) else _copy_of(packet)
                    self._backlog.put(_Received(kept, decoder, Arrival.now(self._count)), drop_older=drop_older)
                    self._count += 1
        except av.ExitError:
            return "it went silent"
        except av.FFmpegError as error:
            return str(error.strerror)
        except _LostError as error:
            return str(error)
        return "it ended"

    def _open(self) -> InputContainer:
        if not is_url(self._address):
            return av.open(self._address, "r", "v4l2", timeout=(_OPENING_SECONDS, _STALL_SECONDS))
        # PyAV's build of FFmpeg does not know where this system keeps its authorities.
        authorities = ssl.get_default_verify_paths().cafile
        options = _URL_OPTIONS | ({"ca_file": authorities} if authorities else {})
        timeouts = _OPENING_SECONDS, _STALL_SECONDS
        try:
            container = av.open(self._address, "r", None, None, options, metadata_errors="ignore", timeout=timeouts)
        except (av.InvalidDataError, av.ArgumentError):
            raise _LostError(f"expected {_EXPECTED}") from None
        if container.format.name not in ("rtsp", "mpjpeg") and container.size:
            container.close()
            raise _LostError("it is a file, and no live stream: download it first")
        return container


def _video_of(container: InputContainer) -> av.VideoStream:
    if not container.streams.video:
        raise _LostError("it holds no video")
    if container.streams.video[0].codec_context is None:
        raise _LostError("FFmpeg has no decoder for its codec")
    return container.streams.video[0]


def _video_packets(container: InputContainer, log: Log) -> Iterator[av.Packet]:
    video, last = _video_of(container).index, time.monotonic()
    for packet in container.demux():
        log.clear()
        if packet.stream_index == video and packet.size:
            last = time.monotonic()
            yield packet
        elif time.monotonic() - last > _STALL_SECONDS:  # though its sound goes on
            raise _LostError("it went silent")


def _copy_of(packet: av.Packet) -> av.Packet:
    """A camera's packet lies in one of the driver's few buffers, which must be back before the camera is closed."""
    copy = av.Packet(bytes(packet))
    copy.is_keyframe, copy.is_corrupt = packet.is_keyframe, packet.is_corrupt
    return copy
