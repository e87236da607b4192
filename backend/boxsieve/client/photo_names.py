"""Which files of a folder are meant as photos."""

import mimetypes
from pathlib import Path

from PIL import Image

from boxsieve.photos.reading import FORMATS


def is_named_as_photo(path: Path) -> bool:
    """Also in a format that cannot be read, so that such a photo fails aloud."""
    media_type = mimetypes.guess_type(path.name)[0] or ""
    return media_type.startswith("image/") or Image.registered_extensions().get(path.suffix.lower()) in FORMATS
