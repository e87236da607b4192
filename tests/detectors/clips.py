"""Clips as cameras and editors write them, made with PyAV."""

import functools
import io
from fractions import Fraction

import av
import numpy as np

from tests.detectors.samples import photo

KINDS = {
    "H.264 in MP4": ("mp4", "libx264"),
    "HEVC in MOV": ("mov", "libx265"),
    "H.264 in Matroska": ("matroska", "libx264"),
    "VP9 in WebM": ("webm", "libvpx-vp9"),
    "H.264 in MPEG-TS": ("mpegts", "libx264"),
    "MPEG-4 in AVI": ("avi", "mpeg4"),
    "H.264 in AVI": ("avi", "libx264"),
    "Motion JPEG in AVI": ("avi", "mjpeg"),
    "H.264 in FLV": ("flv", "libx264"),
    "MPEG-2 in MPEG-PS": ("mpeg", "mpeg2video"),
    "raw H.264": ("h264", "libx264"),
}
_OPTIONS = {"libx265": {"x265-params": "log-level=none"}, "libvpx-vp9": {"deadline": "realtime"}}


@functools.cache
def pictures(count=30, width=96, height=64):
    """A pan across a photo, so that no two frames are alike."""
    wide = np.asarray(photo("coffee", width + 2 * count, height))
    return [np.ascontiguousarray(wide[:, 2 * index : 2 * index + width]) for index in range(count)]


def write_clip(path, frames, format="mp4", codec="libx264", *, milliseconds=None, sound=False, setup=None, **options):
    """`setup` may change the stream. Frames are RGB arrays, or PyAV's own."""
    flags = options.pop("muxer", {"movflags": "faststart"} if format in ("mp4", "mov") else {})
    with av.open(f"file:{path}", "w", format, container_options=flags) as container:
        stream = container.add_stream(codec, 25, _OPTIONS.get(codec, {}) | {"g": "12"} | options)
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        for index, each in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(each) if isinstance(each, np.ndarray) else each
            if index == 0:
                stream.width, stream.height = frame.width, frame.height
                if milliseconds:
                    stream.codec_context.time_base = Fraction(1, 1000)
                if setup:
                    setup(stream)
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
            if audio:  # it outlasts the pictures
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 640), np.float32), "fltp", "mono")
                silence.sample_rate, silence.pts = 8000, 640 * index
                container.mux(audio.encode(silence))
        container.mux(stream.encode() + (audio.encode() if audio else []))
    return path


def packet_places(path):
    """Return the offset and size of each frame's data, in the file's order."""
    with av.open(io.BytesIO(path.read_bytes())) as container:
        return [(each.pos, each.size) for each in container.demux(video=0) if each.size]
