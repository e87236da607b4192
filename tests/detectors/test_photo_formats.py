"""Files as cameras, phones and scanners really save them give the picture, and its size from the header alone."""

import io
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image

from boxsieve.photos import reading
from boxsieve.photos.reading import NotAPhotoError, decode_photo, open_photo, upright_size
from boxsieve.photos.scaling import SCALERS
from tests.detectors.samples import channels_first, encode
from tests.detectors.test_preprocess import oriented, preprocess

FILES = Path(__file__).with_name("photos")
PICTURE = Image.open(FILES / "coffee.png").convert("RGB")
RGB, GREY = np.asarray(PICTURE), np.asarray(PICTURE.convert("L"))
SIDEWAYS = PICTURE.transpose(Image.Transpose.ROTATE_90)
END_MARKER = b"\xff\xd9"
JPEGS = {
    "baseline": (PICTURE, {}),
    "progressive": (PICTURE, {"progressive": True}),
    "restarts": (PICTURE, {"restart_marker_blocks": 2}),
    "grey progressive": (PICTURE.convert("L"), {"progressive": True}),
    "CMYK": (PICTURE.convert("CMYK"), {}),
    "turned": (SIDEWAYS, {"exif": oriented(6)}),
    "with a thumbnail": (PICTURE, {"progressive": True, "comment": encode(PICTURE.resize((8, 8)), "JPEG")}),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about odd tags


def read(encoded):
    header = open_photo(io.BytesIO(encoded), "it")
    size = upright_size(header)
    assert header._im is None
    picture = decode_photo(header, "it")
    assert (picture.mode, picture.size) == ("RGB", size)
    assert picture.getexif().get(ExifTags.Base.Orientation, 1) == 1 or picture.format == "TIFF"
    return np.asarray(picture)


def assert_shows(encoded, expected, mean_error=0):
    """In the client, and as the server's step gives it to a network."""
    pixels = read(encoded)
    assert np.abs(pixels.astype(int) - np.atleast_3d(expected)).mean() <= mean_error
    served = preprocess(encoded, dims=(3, *pixels.shape[:2]), filter="opencv")["images"][0]
    np.testing.assert_allclose(served, channels_first(pixels), atol=1e-6)


def heic(mode, samples, orientation=1, **options):
    picture, file = pillow_heif.from_bytes(mode, samples.shape[1::-1], samples.tobytes()), io.BytesIO()
    picture.save(file, quality=75, exif=oriented(orientation).tobytes(), **options)
    return file.getvalue()


def phones_portrait():
    return heic("RGB", np.asarray(SIDEWAYS), 6, tile_size=64)


def test_heic_is_upright():
    assert_shows(phones_portrait(), RGB, 3)
    assert_shows(heic("RGB", RGB[:, ::-1], 2), RGB, 3)
    assert_shows(heic("RGB;16", np.asarray(SIDEWAYS, np.uint16) * 257, 6), RGB, 3)
    assert_shows(heic("I;16", GREY.astype(np.uint16) * 257), GREY, 3)


def test_a_truncated_heic_is_refused():
    whole = phones_portrait()
    pixels_start = whole.index(b"mdat")

    for cut in (*range(20, len(whole), 97), *range(pixels_start - 8, pixels_start + 16), len(whole) - 1):
        with pytest.raises(ValueError, match=r"^it: the photo cannot be read"):
            read(whole[:cut])


def test_a_heic_may_have_bytes_after_its_end():
    assert_shows(phones_portrait() + b"some phone's trailer", RGB, 3)


def test_further_libraries_load_on_demand_and_change_nothing_in_the_users_pillow():
    script = """
import io, pathlib, sys
from PIL import Image, ImageFile
from boxsieve.photos.reading import decode_photo, open_photo
def read(encoded):
    return decode_photo(open_photo(io.BytesIO(encoded), "it"), "it")
read(pathlib.Path("coffee.png").read_bytes()).save(jpeg := io.BytesIO(), "JPEG", progressive=True)
read(jpeg.getvalue())
assert not {"pi_heif", "simplejpeg"} & sys.modules.keys()
read(jpeg.getvalue()[:-2]), read(sys.stdin.buffer.read())
assert not ImageFile.LOAD_TRUNCATED_IMAGES and "HEIF" not in Image.OPEN and "cv2" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], input=phones_portrait(), cwd=FILES, check=True)


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("missing", [1, 2])
def test_a_jpeg_without_its_end_marker_is_whole(kind, missing):
    picture, options = JPEGS[kind]
    whole = encode(picture, "JPEG", **options)

    assert_shows(whole[:-missing], read(whole))
    in_grey = [preprocess(each, dims=(1, 96, 128), mean=[0], std=[1])["images"] for each in (whole, whole[:-missing])]
    np.testing.assert_array_equal(*in_grey)


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lacks_pixels_is_refused(kind):
    picture, options = JPEGS[kind]
    whole = encode(picture, "JPEG", **options)
    markers = [each.start() for each in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", whole)]
    cuts = {*range(20, len(whole) - 2, 61), *range(len(whole) - 12, len(whole) - 3)}
    cuts |= {place + step for place in markers for step in (0, 1, 2, 5)}

    for cut in cuts:
        with pytest.raises(ValueError, match=r"^it: the photo cannot be read"):
            read(whole[:cut])


@pytest.mark.parametrize("kind", ["baseline", "restarts"])
def test_an_end_marker_does_not_hide_missing_pixels(kind):
    whole = encode(PICTURE, "JPEG", **JPEGS[kind][1])

    with pytest.raises(ValueError, match="lacks pixels"):
        read(whole[: len(whole) * 2 // 3] + END_MARKER)


@pytest.mark.parametrize("end", [END_MARKER, END_MARKER + b"a trailer", b"", bytes(20)])
def test_a_jpeg_that_really_ends_in_grey_is_read(end):
    assert (read(encode(Image.new("RGB", (40, 30), (128, 128, 128)), "JPEG")[:-2] + end) == 128).all()


def test_a_harmless_warning_matters_only_without_an_end_marker():
    whole = encode(PICTURE, "JPEG", progressive=True)
    untidy = whole.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)

    assert_shows(untidy, read(whole))
    with pytest.raises(ValueError, match=r"no end marker, and may be truncated: .*extraneous bytes"):
        read(untidy[:-2])


def exif_with(*entries):
    """Each entry is a tag, a type, a count and the value's bytes."""
    start, table, values = 8 + 2 + 12 * len(entries) + 4, b"", b""
    for tag, kind, count, value in sorted(entries):
        inline = value.ljust(4, b"\0") if len(value) <= 4 else struct.pack("<I", start + len(values))
        table += struct.pack("<HHI", tag, kind, count) + inline
        values += value if len(value) > 4 else b""
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4) + values


SIX_AS = {
    "BYTE": (1, 1, b"\x06"),
    "ASCII": (2, 2, b"6\0"),
    "SHORT": (3, 1, b"\x06\0"),
    "two SHORTs": (3, 2, b"\x06\0\0\0"),
    "LONG": (4, 1, struct.pack("<I", 6)),
    "RATIONAL": (5, 1, struct.pack("<II", 6, 1)),
    "UNDEFINED": (7, 1, b"\x06"),
    "SLONG": (9, 1, struct.pack("<i", 6)),
    "DOUBLE": (12, 1, struct.pack("<d", 6)),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("kind", SIX_AS)
def test_orientation_is_honoured_whatever_the_type_of_any_tag(kind, format):
    tag, centimetres = ExifTags.Base, (ExifTags.Base.ResolutionUnit, 3, 1, b"\x03\0")
    turned = (tag.Orientation, *SIX_AS["SHORT"])
    expected = read(encode(SIDEWAYS, format, exif=exif_with(turned)))
    others = (tag.XResolution, tag.Make, tag.Software, tag.YCbCrPositioning, tag.ExifOffset, tag.GPSInfo)

    assert expected.shape == RGB.shape
    for entries in [[(tag.Orientation, *SIX_AS[kind])], *([turned, (each, *SIX_AS[kind])] for each in others)]:
        np.testing.assert_array_equal(read(encode(SIDEWAYS, format, exif=exif_with(*entries, centimetres))), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_unreadable_exif_leaves_the_picture_as_stored(format):
    assert_shows(encode(PICTURE, format, exif=b"Exif\0\0nonsense", dpi=(72, 72)), read(encode(PICTURE, format)))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_header_gives_the_upright_size(format, orientation):
    assert read(encode(PICTURE, format, exif=oriented(orientation))).shape[0] == (128 if orientation > 4 else 96)


def with_chunk(png, kind, data, before):
    place = png.index(before) - 4
    return (
        png[:place]
        + struct.pack(">I4s", len(data), kind)
        + data
        + struct.pack(">I", zlib.crc32(kind + data))
        + png[place:]
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB", "CMYK"])
@pytest.mark.parametrize("grey", [False, True])
def test_a_large_photo_is_converted_in_bands_to_the_same_pixels(mode, grey, monkeypatch):
    options = {"transparency": {"P": 3, "RGB": PICTURE.getpixel((0, 0))}[mode]} if mode in ("P", "RGB") else {}
    picture = Image.fromarray(np.dstack([RGB, GREY])).convert(mode)
    encoded = encode(picture, "TIFF" if mode == "CMYK" else "PNG", exif=oriented(6), **options)
    expected = decode_photo(open_photo(io.BytesIO(encoded), "it"), "it")
    monkeypatch.setattr(reading, "_BAND_PIXELS", 1000)

    in_bands = reading.decode_in_place(open_photo(io.BytesIO(encoded), "it"), "it", grey)

    for scaler in (SCALERS["pillow"](), SCALERS["opencv"]()):
        theirs = scaler.scale(expected.convert("L").convert("RGB") if grey else expected, 50, 70)
        np.testing.assert_array_equal(scaler.scale(in_bands, 50, 70)[..., :3], theirs[..., :3])


def test_exif_after_a_pngs_pixels_is_found_without_decoding():
    assert_shows(with_chunk(encode(SIDEWAYS), b"eXIf", oriented(6).tobytes()[6:], b"IEND"), RGB)


def deepened(pixels, bits):
    """With noise in the low bits, as a sensor gives."""
    noise = np.random.default_rng(0).integers(2 ** (bits - 8), size=pixels.shape)
    return (pixels.astype(np.uint16) << (bits - 8) | noise).astype(np.uint16)


def png_with_depth(samples, bits):
    channels = np.atleast_3d(samples).shape[2]
    return with_chunk(imagecodecs.png_encode(samples), b"sBIT", bytes([bits] * channels), b"IDAT")


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("pixels", [GREY, RGB, np.dstack([RGB, np.full_like(GREY, 255)])], ids=["grey", "RGB", "RGBA"])
def test_a_png_with_sbit_gives_the_picture_unless_its_colours_are_unscaled(pixels, bits):
    samples, expected = deepened(pixels, bits), np.atleast_3d(pixels)[..., :3]

    assert_shows(png_with_depth(samples << (16 - bits), bits), expected)
    if pixels is GREY:
        assert_shows(png_with_depth(samples, bits), expected)
    else:
        with pytest.raises(ValueError, match=f"its colours seem to be {bits}-bit values in 16-bit samples"):
            read(png_with_depth(samples, bits))


def test_a_dark_png_that_is_scaled_stays_dark():
    scaled = np.round(GREY * (65535 / 4095)).astype(np.uint16)

    assert_shows(png_with_depth(scaled, 12), scaled >> 8)


def tiff(samples, *tags, **options):
    file = io.BytesIO()
    if options.get("planarconfig") == "separate":
        samples = np.moveaxis(samples, 2, 0)
    options.setdefault("photometric", "rgb" if samples.ndim == 3 else "minisblack")
    tifffile.imwrite(file, samples, extratags=[(*tag, False) for tag in tags], **options)
    return file.getvalue()


def maximum(value, count=1):
    return ExifTags.Base.MaxSampleValue, "H", count, (value,) * count


HALF_CLEAR = np.dstack([RGB, np.where(GREY > 99, 255, 0).astype(np.uint8)])
TIFFS = {
    "planar": (deepened(RGB, 16), [], {"planarconfig": "separate"}, RGB),
    "planar, turned": (deepened(np.asarray(SIDEWAYS), 16), [(274, "H", 1, 6)], {"planarconfig": "separate"}, RGB),
    "planar with alpha": (
        deepened(HALF_CLEAR, 16),
        [],
        {"planarconfig": "separate", "extrasamples": ["unassalpha"]},
        np.where(HALF_CLEAR[..., 3:], RGB, 255),
    ),
    "planar of 8 bits": (RGB, [], {"planarconfig": "separate"}, RGB),
    "white is zero": (~deepened(GREY, 16), [], {"photometric": "miniswhite"}, GREY),
    "white is zero in 8 bits": (~GREY, [], {"photometric": "miniswhite"}, GREY),
    "white is zero in 12 bits": (4095 - deepened(GREY, 12), [maximum(4095)], {"photometric": "miniswhite"}, GREY),
    "12 bits in 16": (deepened(GREY, 12), [maximum(4095)], {}, GREY),
    "10 bits in 16, by SMaxSampleValue": (deepened(GREY, 10), [(341, "H", 1, 1023)], {}, GREY),
    "a maximum that is only a statistic": (deepened(GREY // 4, 16), [maximum(16380)], {}, GREY // 4),
    "a maximum that the samples pass": (deepened(GREY, 16), [maximum(4095)], {}, GREY),
    "12 bits that nothing states": (deepened(GREY, 12), [], {}, GREY >> 4),
    "orientation as text": (np.asarray(SIDEWAYS), [(274, "s", 0, "6")], {}, RGB),
    "orientation as a byte": (np.asarray(SIDEWAYS), [(274, "B", 1, 6)], {}, RGB),
}
STORAGE = {
    "plain": {},
    "big-endian": {"byteorder": ">"},
    "LZW": {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
    "big-endian deflated tiles": {"byteorder": ">", "compression": "zlib", "tile": (48, 48)},
}


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_gives_the_picture(kind, storage):
    samples, tags, options, expected = TIFFS[kind]

    assert_shows(tiff(samples, *tags, **options, **STORAGE[storage]), expected)


def packed_tiff(pixels, bits, **options):
    """tifffile cannot pack samples, so it stores their bytes, and the header is put right afterwards."""
    rows = deepened(pixels, bits).reshape(len(pixels), -1, 1) >> np.arange(bits)[::-1] & 1
    packed = np.packbits(rows.reshape(len(pixels), -1), axis=1).reshape(len(pixels), -1, *pixels.shape[2:])
    file = io.BytesIO(tiff(packed, metadata=None, **options))
    with tifffile.TiffFile(file) as opened:
        tags = opened.pages.first.tags
        tags["ImageWidth"].overwrite(pixels.shape[1])
        tags["BitsPerSample"].overwrite((bits,) * tags["BitsPerSample"].count)
    return file.getvalue()


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}], ids=str)
def test_a_grey_tiff_of_packed_12_bit_samples_gives_the_picture(options):
    assert_shows(packed_tiff(GREY, 12, **options), GREY)


def retagged_tiff(tags, **options):
    file = io.BytesIO(tiff(deepened(GREY, 16), photometric="miniswhite", compression="zlib", **options))
    with tifffile.TiffFile(file) as opened:
        for name, value in tags.items():
            opened.pages.first.tags[name].overwrite(value, dtype="I")
    return file.getvalue()


PLANAR = deepened(RGB, 16)


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        (tiff(PLANAR, planarconfig="separate")[:-9], "truncated"),
        (tiff(PLANAR, planarconfig="separate", compression="lzw")[:-9], "decoder error"),
        (tiff(PLANAR.astype(np.float32)), "unsigned samples of 8 or 16 bits, .* 3 of 32 bits"),
        (tiff(np.tile(PLANAR, 3), photometric="minisblack", planarconfig="contig"), "9 of 16 bits"),
        (tiff(PLANAR, photometric="cielab"), "in grey, RGB or CMYK"),
        (packed_tiff(RGB, 12), "3 of 12 bits"),
        (packed_tiff(GREY, 14), "1 of 14 bits"),
        (tiff(deepened(RGB, 12), maximum(4095, 3)), "12-bit values in 16-bit samples"),
        (tiff(deepened(HALF_CLEAR, 16), planarconfig="separate", photometric="separated"), "got CMYK or"),
        (tiff(deepened(HALF_CLEAR, 16), planarconfig="separate", extrasamples=["assocalpha"]), "or premultiplied"),
        (tiff(~deepened(GREY, 16), photometric="miniswhite", tile=(4096, 4112), compression="zstd"), "far larger"),
        (retagged_tiff({"TileWidth": 1 << 21}, tile=(16, 16)), "2097152 x 16 are far larger"),
        (imagecodecs.jpeg8_encode(deepened(GREY, 12), bitspersample=12), "12-bit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_library_reads_rightly_is_refused_with_the_cause(encoded, cause):
    with pytest.raises(ValueError, match=f"^it: the photo cannot be read: .*{cause}") as refusal:
        read(encoded)

    assert not isinstance(refusal.value, NotAPhotoError)
