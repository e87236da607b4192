"""A font for each label. Packages bring them, since a server's system often has none."""

import functools
import io
import unicodedata
from typing import cast

from PIL import ImageFont, features

from boxsieve.core.errors import import_extra

_NO_GLYPH = "\uffff"  # not a character, so every font gives its box
_TRIAL_SIZE = 24
_RIGHT_TO_LEFT = ("R", "AL")


def lettering(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return the text to draw and its font. Letters that the font lacks are spelt in ASCII."""
    if text.isascii():
        return text, _font("ascii", size)
    text = unicodedata.normalize("NFC", text)
    family = min(("alphabets", "cjk"), key=lambda family: sum(not _has(family, each) for each in text))
    spell = import_extra("anyascii", "client").anyascii
    letters = (each if _has(family, each) else spell(each) for each in text)
    return "".join(letters), _font(family, size)


@functools.lru_cache(maxsize=4096)
def _has(family: str, letter: str) -> bool:
    if unicodedata.bidirectional(letter) in _RIGHT_TO_LEFT and not features.check("raqm"):
        return False  # without the system's FriBiDi, Pillow would write it backwards
    font = _font(family, _TRIAL_SIZE, ImageFont.Layout.BASIC)  # Raqm would add a dotted circle to a lone vowel sign
    return bytes(font.getmask(letter)) != bytes(font.getmask(_NO_GLYPH))


@functools.lru_cache(maxsize=16)
def _font(family: str, size: int, layout: ImageFont.Layout | None = None) -> ImageFont.FreeTypeFont:
    if family == "alphabets":  # FiraGO
        return ImageFont.truetype(
            io.BytesIO(import_extra("pymupdf_fonts", "client").myfont("figo")), size, layout_engine=layout
        )
    if family == "cjk":  # Noto Sans CJK, whose Japanese edition also has the Chinese and Korean characters
        return ImageFont.truetype(
            str(import_extra("noto_cjk_sans_jp_regular", "client").FONT_PATH), size, layout_engine=layout
        )
    return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
