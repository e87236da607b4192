from boxsieve.steps.photos import FORMATS, NotAPhotoError, decode_photo, open_photo

__all__ = ["FORMATS", "NotAPhotoError", "decode_photo", "open_photo"]
