"""EXIF's orientation, whatever type a file gives that tag or any other."""

from PIL import Image, ImageOps
from PIL.ExifTags import Base
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from boxsieve.photos.png import read_late_metadata

UPRIGHT, QUARTER_TURNS = 1, (5, 6, 7, 8)
_STATED_IN = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")  # keys of a photo's `info`


def read_orientation(photo: Image.Image) -> int:
    """Return it without decoding. As in a viewer, EXIF that cannot be read leaves the picture as it is stored."""
    if photo.format == "HEIF":  # libheif turns the picture as the container says, which EXIF only repeats
        return UPRIGHT
    if photo.format == "JPEG" and photo.info.keys().isdisjoint(_STATED_IN):
        return UPRIGHT
    try:
        if isinstance(photo, PngImageFile):
            read_late_metadata(photo)
            value = Image.Image.getexif(photo).get(Base.Orientation, UPRIGHT)  # PNG's own method decodes
        else:
            value = photo.getexif().get(Base.Orientation, UPRIGHT)
        if isinstance(value, bytes):
            value = value.strip(b"\0")
            value = value if value.isdigit() else value[0]
        return int(value[0] if isinstance(value, tuple) else value)
    except Exception:  # Pillow's parser raises many types
        return UPRIGHT


def stored_size(photo: Image.Image) -> tuple[int, int]:
    is_swapped = isinstance(photo, TiffImageFile) and photo.tag_v2.get(Base.Orientation) in QUARTER_TURNS
    return (photo.height, photo.width) if is_swapped else photo.size


def turn_upright(photo: Image.Image, orientation: int) -> None:
    """Turn a photo in place, and drop its EXIF: Pillow would write that anew, which fails on a tag of a wrong type."""
    if orientation != UPRIGHT:
        for key in _STATED_IN:
            photo.info.pop(key, None)
        photo.getexif()[Base.Orientation] = orientation
        ImageOps.exif_transpose(photo, in_place=True)
