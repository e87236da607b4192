import numpy as np
import pytest
from PIL import Image, features

from boxsieve.client import drawing as module
from boxsieve.client.detections import Detection
from boxsieve.client.drawing import draw_detections, lettering

SCRIPTS = ["éèêç", "Łźčş", "ệữ", "кїжё", "γάύς", "猫车", "ねカ", "고양", "बल", "แม"]


def drawn(label, size=(720, 240), box=(10, 100, 50, 150)):
    picture = Image.new("RGB", size)
    draw_detections(picture, [Detection(label, 0, 0.5, list(box))])
    return picture


@pytest.mark.parametrize("letters", SCRIPTS)
def test_each_letter_has_a_glyph_of_its_own(letters):
    assert lettering(letters, 20)[0] == letters
    assert len({drawn(each).tobytes() for each in letters}) == len(letters)  # boxes would all be alike


@pytest.mark.parametrize(("label", "spelt"), [("ድመት", "dmet"), ("பூனை", "punai"), ("🐱", ":cat:"), ("a\ud800", "a")])
def test_letters_that_no_font_has_are_spelt(label, spelt):
    assert lettering(label, 20)[0] == spelt


def test_an_accent_is_drawn_alike_in_either_of_unicodes_forms():
    assert drawn("cafe\u0301") == drawn("caf\u00e9")


def test_right_to_left_is_spelt_where_pillow_would_write_it_backwards(monkeypatch):
    monkeypatch.setattr(features, "check", lambda _: False)
    monkeypatch.setattr(module, "_has", module._has.__wrapped__)

    assert lettering("\u05d7\u05ea\u05d5\u05dc", 20)[0].isascii()


@pytest.mark.parametrize("size", [(70_000, 200), (200, 70_000)])
def test_a_strips_label_fits_its_short_side(size):
    width, height = size

    picture = drawn("cat", size, (width - 150, height - 100, width - 50, height - 10))

    left, top, right, bottom = picture.getbbox()
    assert (left, bottom) == (width - 150, height - 9)
    assert right <= width - 49
    assert 11 <= height - 100 - top <= 30
    label = np.asarray(picture.crop((left, top, left + 40, height - 100)))
    assert 0.05 < (label.max(2) < 128).mean() < 0.5  # the letters
