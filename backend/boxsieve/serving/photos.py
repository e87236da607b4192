from boxsieve.steps.photos import PILLOW_FORMATS as FORMATS  # programs pass it to `Image.open`
from boxsieve.steps.photos import NotAPhotoError, decode_photo, open_photo

__all__ = ["FORMATS", "NotAPhotoError", "decode_photo", "open_photo"]
