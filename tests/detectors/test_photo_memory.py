"""However many huge photos come, and whether or not they can be read, a server holds one copy of one."""

import fcntl
import os
import subprocess
import sys

import pytest
from PIL import Image

from boxsieve.photos.limits import PhotoLimits
from boxsieve.steps import encoded_photos
from tests.detectors.repositories import ROOT
from tests.detectors.samples import encode

SIZE = 8000, 7600
PHOTO_BYTES = 4 * SIZE[0] * SIZE[1]
PROGRAM = """
import gc, re, sys
from tests.detectors.test_preprocess import *
def status(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
step, photos = make_step(filter=sys.argv[1]), [open(path, "rb").read() for path in sys.argv[2:]]
step.execute([Request(as_request(encode(COLOUR)), {})])
gc.disable()
idle = status("VmRSS")
answers = [step.execute([Request(as_request(photo), {})] * 2) for photo in photos]
print(status("VmHWM") - idle, *(isinstance(each, dict) for batch in answers for each in batch))
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("huge")
    Image.new("RGBA", SIZE, (9, 99, 199, 128)).save(folder / "clear.png", compress_level=1)
    whole = encode(Image.new("RGB", SIZE, "red"), "JPEG")
    (folder / "cut.jpg").write_bytes(whole[: len(whole) * 9 // 10])
    return folder / "cut.jpg", folder / "clear.png"


@pytest.mark.parametrize("filter", ["opencv", "pillow"])
def test_a_step_holds_one_copy_of_one_huge_photo(filter, photos):
    as_served = os.environ | {"PILLOW_BLOCK_SIZE": "2047m"}  # see backend/model.py
    command = [sys.executable, "-c", PROGRAM, filter, *photos]

    added, *answered = subprocess.check_output(command, cwd=ROOT, env=as_served, text=True).split()

    assert answered == ["False", "False", "True", "True"]
    assert 0.9 * PHOTO_BYTES < int(added) < 1.4 * PHOTO_BYTES


def test_the_servers_other_processes_wait_only_for_a_huge_photo(monkeypatch):
    def is_taken():
        lock = os.open(f"/proc/{os.getppid() or os.getpid()}", os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(lock)
        return False

    monkeypatch.setattr(encoded_photos, "HUGE_PIXELS", 100)
    for side in (11, 10):
        with encoded_photos.decoded(encode(Image.new("RGB", (side, side))), "it", {}, PhotoLimits()):
            assert is_taken() == (side == 11)
