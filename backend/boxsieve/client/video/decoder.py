"""Decoding a video stream up to its first damage, with no frame skipped or patched."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from typing import cast

import av
from av.container import InputContainer

from boxsieve.client.video.damage import DamageError, has_lost_packets, raising_on_damage
from boxsieve.photos.limits import PhotoLimits

_USUAL_RATE = 25
# Containers, by FFmpeg's names.
_DECODING_ORDER_ONLY = ("avi", "h264", "hevc")  # they do not store when a reordered frame is shown
_WITH_EVERY_FRAME_LISTED = ("mov", "avi")


def checking_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """Return the stream's decoder, set to report the damage that it can find."""
    decoder, checks = stream.codec_context, "crccheck+bitstream+buffer"
    if decoder.name != "h264":  # which would then stop at what `damage` calls harmless
        checks += "+explode"
    decoder.options = {"err_detect": checks, "max_pixels": str(PhotoLimits().photo_pixels)}
    decoder.thread_count = 1  # with more, damage is reported frames later, or not at all
    return decoder


class StrictDecoder:
    """`warning` is damage that is known before its place is. It is raised at the first gap in time, or at the end."""

    def __init__(self, stream: av.VideoStream, warning: str | None, has_lost_packets: bool) -> None:
        self._stream, self._warning, self._has_lost_packets = stream, warning, has_lost_packets
        self._container = cast(InputContainer, stream.container)
        self._format = self._container.format.name.split(",")[0]
        self.period = 1 / Fraction(stream.guessed_rate or stream.average_rate or _USUAL_RATE)
        self._decoder = checking_decoder(stream)
        # FFmpeg's VP9 decoder makes a picture of almost any bytes. The reference decoder checks them, but PyAV's
        # build of it takes only 8 bits.
        is_checkable = self._decoder.name == "vp9" and self._decoder.profile == "Profile 0"
        self._checker = av.CodecContext.create("libvpx-vp9", "r") if is_checkable else None

    def time_of(self, frame: av.VideoFrame) -> Fraction | None:
        is_unknown = frame.pts is None or (self._format in _DECODING_ORDER_ONLY and self._decoder.has_b_frames)
        return None if is_unknown else self._seconds(frame.pts)

    def duration_of(self, frame: av.VideoFrame) -> Fraction:
        is_unknown = not frame.duration or self._format in _DECODING_ORDER_ONLY
        return self.period if is_unknown else self._seconds(frame.duration)

    def frames(self) -> Iterator[av.VideoFrame]:
        """Raise `DamageError` after the last sound frame."""
        last = None
        decoded: list[av.VideoFrame] = []
        in_hand = None
        try:
            for packet in self._packets():
                in_hand = packet
                self._decode(packet, decoded)
                in_hand = None
                if packet is None and self._warning:
                    raise DamageError(self._warning)
                while decoded:
                    if decoded[0].is_corrupt:
                        raise DamageError("the decoder could not make a whole frame")
                    if self._warning and last is not None and self._has_gap(last, decoded[0]):
                        raise DamageError(self._warning)
                    yield (last := decoded.pop(0))
        except DamageError:
            yield from self._held_back(decoded, last, in_hand)
            raise

    def _decode(self, packet: av.Packet | None, decoded: list[av.VideoFrame]) -> None:
        # MPEG-TS also flags a whole frame where two files were joined. So the decoder judges, but HEVC's cannot.
        if packet is not None and packet.is_corrupt and (self._format != "mpegts" or self._decoder.name == "hevc"):
            raise DamageError("a frame's data is incomplete")
        with raising_on_damage():
            decoded += self._decoder.decode(packet)
            if self._checker is not None:
                self._checker.decode(packet)

    def _held_back(
        self, decoded: list[av.VideoFrame], last: av.VideoFrame | None, damaged: av.Packet | None
    ) -> Iterator[av.VideoFrame]:
        """A decoder keeps frames to reorder them. They count as far as they come before the damage, without a gap."""
        with contextlib.suppress(av.FFmpegError):
            decoded = decoded + self._decoder.decode(None)
        for frame in decoded:
            if damaged is not None and (frame.pts is None or damaged.pts is None or frame.pts >= damaged.pts):
                return
            if frame.is_corrupt or not (frame.key_frame if last is None else self._follows(frame, last)):
                return
            yield (last := frame)

    def _follows(self, frame: av.VideoFrame, last: av.VideoFrame) -> bool:
        time, last_time = self.time_of(frame), self.time_of(last)
        return time is not None and last_time is not None and 0 < time - last_time < 1.5 * self.duration_of(last)

    def _has_gap(self, last: av.VideoFrame, frame: av.VideoFrame) -> bool:
        time, last_time = self.time_of(frame), self.time_of(last)
        return time is not None and last_time is not None and time > last_time and not self._follows(frame, last)

    def _packets(self) -> Iterator[av.Packet | None]:
        """Yield the stream's packets, and then None, which drains a decoder."""
        packets, count, last_dts = self._container.demux(self._stream), 0, None
        has_begun = False  # a recording of a stream begins between key frames
        while True:
            with raising_on_damage(self._container.format.name) as lines:
                packet = next(packets, None)
            self._has_lost_packets |= has_lost_packets(lines)
            if packet is None:
                break
            count += packet.dts is not None or packet.size > 0  # PyAV ends on an empty packet of its own
            if packet.dts is not None:
                step = 0 if last_dts is None else self._seconds(packet.dts - last_dts)
                if self._has_lost_packets and step > 1.5 * self.period:
                    raise DamageError("a frame's data is missing")
                last_dts = packet.dts
            has_begun |= packet.is_keyframe
            if packet.size and has_begun:
                yield packet
        if self._format in _WITH_EVERY_FRAME_LISTED and count < (listed := len(self._stream.index_entries)):
            raise DamageError(f"the file holds {count} of its {listed} frames")
        yield None

    def _seconds(self, ticks: int | None) -> Fraction:
        return (ticks or 0) * Fraction(self._stream.time_base or self.period)
