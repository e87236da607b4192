"""A live stream through a client, until Ctrl-C."""

import contextlib
import datetime
import json
import re
from fractions import Fraction
from pathlib import Path

from PIL import Image

from boxsieve.cli.flags import report
from boxsieve.cli.photo_run import as_text, print_result
from boxsieve.cli.video_run import drawing_clip, exiting_on_sigterm
from boxsieve.client import Client
from boxsieve.client.options import DetectKeywords
from boxsieve.client.video.reader import Look, VideoFrame
from boxsieve.core.drawn_files import DrawingFolder
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.stream_address import without_secrets

_LAST_DURATION = Fraction(1, 25)  # any other frame lasts until the next
_LOOK = Look(pixel_aspect=Fraction(1), colorspace=6, color_primaries=2, color_trc=2)  # BT.601, and unstated


def report_stream(
    client: Client, model: str, source: str, keywords: DetectKeywords, *, as_json: bool, draw: Path | None
) -> int:
    client.describe(model)  # first, so that a wrong model leaves no folder behind
    name = without_secrets(source)
    with exiting_on_sigterm(), contextlib.ExitStack() as cleanup:
        live = cleanup.enter_context(contextlib.closing(client.detect_live(model, source, **keywords)))
        drawn = None
        if draw:
            # By its start, since an earlier recording of the camera cannot be made again and must not be replaced.
            start = datetime.datetime.now()
            stem = re.sub(r"[^\w.]+", "_", name.rpartition("://")[2]).strip("_.")[:150] + f"_{start:%Y%m%d_%H%M%S}"
            drawn = cleanup.enter_context(DrawingFolder(draw).writing(f"{name} {start}", ".mp4", stem))
            draw_frame = cleanup.enter_context(drawing_clip(drawn, live=True))
        try:
            for pixels, found in live:
                if drawn:
                    draw_frame(VideoFrame(Image.fromarray(pixels), Fraction(live.time), _LAST_DURATION, _LOOK), found)
                line = {"image": name, "frame": live.number, "time": round(live.time, 6)}
                line |= {"timestamp": round(live.timestamp, 6), "dropped": live.dropped}
                title = f"{name}, frame {live.number}"
                print_result(json.dumps(line | found.as_json()) if as_json else as_text(title, found, None))
        except BrokenPipeError:
            raise
        except (ValueError, OSError) as error:
            if as_json:
                print_result(json.dumps({"image": name, "error": str(error)}))
            raise BoxsieveError(str(error)) from error
        finally:
            if count := live.number + 1:
                counts = f"answered {count - live.dropped:,} of {count:,} frames, and dropped {live.dropped:,}"
                report(f"{name}: {counts}" + (f"; drawn in {drawn}" if drawn else ""))
    return 0
