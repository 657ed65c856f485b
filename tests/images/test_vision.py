import os
import struct
import subprocess
import sys
import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import aioloader as al
from aioloader._base import native
from tests.images.pictures import by_pillow, encoded, picture
from tests.support.wheels import HAS_VISION, NO_VISION

if not HAS_VISION:
    pytest.skip(NO_VISION, allow_module_level=True)

from aioloader import vision
from aioloader.vision import _decoding
from aioloader.vision._geometry import Shape, random_box

BILINEAR = Image.Resampling.BILINEAR
SMALL = picture()
JPEG = encoded(SMALL, quality=90)
FILES = {
    "baseline": JPEG,
    "full chroma": encoded(SMALL, subsampling=0),
    "progressive": encoded(SMALL, progressive=True),
    "grey": encoded(SMALL.convert("L")),
    "cmyk": encoded(SMALL.convert("CMYK")),
    "png": encoded(SMALL, "PNG"),
    "alpha": encoded(SMALL.convert("RGBA"), "PNG"),
    "palette": encoded(SMALL.convert("P"), "PNG"),
    "webp": encoded(SMALL, "WEBP"),
}
each_file = pytest.mark.parametrize("data", FILES.values(), ids=FILES)
CROPS = [
    lambda data: vision.random_resized_crop(data, 8, np.random.default_rng(0)),
    lambda data: vision.center_crop(data, 8, resize=10),
    lambda data: vision.center_crop(data, 8),
]
FUNCTIONS = [vision.decode, *CROPS]


def difference(pixels, image):
    """Return the mean difference in grey levels."""
    assert (pixels.dtype, pixels.shape) == (np.uint8, (image.height, image.width, 3))
    assert pixels.flags.writeable
    assert pixels.flags.c_contiguous
    return np.abs(pixels.astype(int) - np.asarray(image)).mean()


def pillows_random_crop(data, size, seed):
    image = by_pillow(data)
    shape, rng = Shape(image.height, image.width), np.random.default_rng(seed)
    top, left, height, width = random_box(shape, rng, (0.08, 1), (3 / 4, 4 / 3))
    return image.crop((left, top, left + width, top + height)).resize(size[::-1], BILINEAR)


@each_file
def test_every_kind_of_file_gives_pillows_pixels(data):
    image = by_pillow(data)
    assert difference(vision.decode(data), image) < 0.1
    assert difference(vision.center_crop(data, (20, 40)), image.crop((60, 50, 100, 70))) < 0.1
    middle = image.resize((133, 100), BILINEAR).crop((26, 10, 106, 90))
    assert difference(vision.center_crop(data, 80, resize=100), middle) < 0.5
    for seed in range(3):
        cropped = vision.random_resized_crop(data, (70, 90), np.random.default_rng(seed))
        assert difference(cropped, pillows_random_crop(data, (70, 90), seed)) < 0.5


def test_a_large_jpeg_is_decoded_small_and_stays_close_to_pillow(monkeypatch):
    data = encoded(picture().resize((1001, 755), Image.Resampling.BICUBIC), quality=90)
    shapes, decode = set(), _decoding.simplejpeg.decode_jpeg

    def noting(*arguments, **options):
        pixels = decode(*arguments, **options)
        shapes.add(pixels.shape[:2])
        return pixels

    monkeypatch.setattr(_decoding.simplejpeg, "decode_jpeg", noting)
    monkeypatch.setattr(_decoding, "_compiled", None)
    for seed, side in enumerate([32, 64, 100, 150, 200]):
        cropped = vision.random_resized_crop(data, side, np.random.default_rng(seed))
        assert difference(cropped, pillows_random_crop(data, (side, side), seed)) < 3
    middle = by_pillow(data).resize((212, 160), BILINEAR).crop((36, 10, 176, 150))
    assert difference(vision.center_crop(data, 140, resize=160), middle) < 3
    assert shapes >= {(95, 126), (189, 251), (378, 501)}


needs_libjpeg = pytest.mark.skipif(not _decoding._compiled, reason="libjpeg-turbo was not found.")


@pytest.mark.skipif(os.environ.get("EXPECTED_CORE") != "compiled", reason="CI sets EXPECTED_CORE.")
def test_a_crop_does_not_decode_the_whole_image(monkeypatch):
    monkeypatch.delattr(_decoding.simplejpeg, "decode_jpeg")
    for name in ("baseline", "full chroma", "progressive", "grey"):
        for function in CROPS:
            assert function(FILES[name]).shape == (8, 8, 3)


@needs_libjpeg
@given(
    st.tuples(st.integers(1, 150), st.integers(1, 150)),
    st.sampled_from([{"subsampling": kind} for kind in range(3)] + [{"progressive": True}]),
    st.integers(1, 70),
    st.integers(0, 1000),
)
def test_decoding_a_part_changes_no_pixel(sides, options, size, seed):
    noise = np.random.default_rng(seed).integers(0, 256, (*sides, 3), np.uint8)
    data = encoded(Image.fromarray(noise), quality=95, **options)

    def crops():
        rng = np.random.default_rng(seed)
        found = [vision.random_resized_crop(data, size, rng, scale=(0.001, 1)) for _ in range(4)]
        found += [vision.center_crop(data, size, resize=side) for side in (None, size + seed % 9)]
        return np.stack(found)

    with mock.patch.object(_decoding, "_compiled", None):
        expected = crops()
    assert np.array_equal(crops(), expected)


@pytest.mark.skipif(not native.compiled, reason="The core is not built.")
@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.tuples(st.integers(1, 100), st.integers(1, 100)),
    st.integers(1, 120),
)
def test_the_core_resizes_as_the_library_does(sides, size, seed):
    noise = np.random.default_rng(seed).integers(0, 256, (*sides, 3), np.uint8)
    files = [encoded(Image.fromarray(noise), kind) for kind in ("BMP", "JPEG")]

    def crops():
        rng = np.random.default_rng(seed)
        found = [vision.random_resized_crop(data, size, rng) for data in files]
        return np.stack(found + [vision.center_crop(data, size, resize=seed) for data in files])

    with mock.patch.object(native, "compiled", None):
        expected = crops()
    assert np.array_equal(crops(), expected)


@given(st.integers(20, 300), st.integers(4, 20))
def test_a_middle_is_resized_as_if_the_whole_image_were_there(resize, size):
    middle = vision.center_crop(FILES["png"], size, resize=resize)
    with mock.patch.object(vision, "margin_for", return_value=1000):
        assert np.array_equal(vision.center_crop(FILES["png"], size, resize=resize), middle)


@needs_libjpeg
def test_a_core_that_lacks_its_library_still_loads_and_crops(tmp_path):
    # The linker takes the first file with the library's name, and fails on an empty one.
    for name in ("libjpeg.so.62", "libjpeg.so.8"):
        (tmp_path / name).touch()
    code = """
import sys
from aioloader import vision
from aioloader._base import native
assert native.compiled and not native.load_jpeg_decoder()
sys.stdout.buffer.write(vision.center_crop(sys.stdin.buffer.read(), 8))
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, input=JPEG, capture_output=True, env=environment)
    assert (done.stderr, done.stdout) == (b"", vision.center_crop(JPEG, 8).tobytes())


@given(*[st.integers(1, 40)] * 5)
def test_any_shape_gives_the_size_that_was_asked_for(width, height, rows, columns, resize):
    data, size = encoded(Image.new("RGB", (width, height), "white")), (rows, columns)
    cropped = vision.random_resized_crop(data, size, np.random.default_rng(resize))
    assert difference(cropped, Image.new("RGB", (columns, rows), "white")) == 0
    middle = vision.center_crop(data, size, resize=resize)
    assert middle.shape == (rows, columns, 3)
    assert middle[(rows - 1) // 2, (columns - 1) // 2].tolist() == [255] * 3


def test_random_boxes_cover_their_ranges():
    rng, shape = np.random.default_rng(0), Shape(300, 400)
    boxes = np.array([random_box(shape, rng, (0.1, 0.3), (0.5, 2)) for _ in range(2000)])
    top, left, height, width = boxes.T
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, *shape)
    quantiles = [0, 0.5, 1]
    areas, ratios = height * width / 120_000, width / height
    assert np.quantile(areas, quantiles) == pytest.approx([0.1, 0.2, 0.3], abs=0.01)
    assert np.quantile(ratios, quantiles) == pytest.approx([0.5, 1, 2], abs=0.05)
    assert random_box(Shape(10, 1000), rng, (0.9, 1), (0.5, 2)) == (0, 490, 10, 20)


def test_a_seed_keeps_its_box():
    box = random_box(Shape(375, 500), np.random.default_rng(0), (0.08, 1), (3 / 4, 4 / 3))
    assert box == (130, 100, 171, 129)


def test_a_small_image_is_padded_with_black():
    middle = vision.center_crop(encoded(Image.new("L", (2, 5), 9), "PNG"), (1, 5))
    assert middle[..., 0].tolist() == [[0, 9, 9, 0, 0]]


def test_deep_grey_is_scaled_and_not_clipped():
    deep = Image.fromarray(np.array([[0, 0x0300, 0xFFFF]], np.uint16))
    assert vision.decode(encoded(deep, "PNG"))[..., 1].tolist() == [[0, 3, 255]]
    with pytest.raises(al.DataError, match="range is unknown"):
        vision.decode(encoded(Image.new("F", (2, 2)), "TIFF"))


def with_a_clear_left_half(mode, clear, solid, kind="PNG", **options):
    image = Image.new(mode, (2, 1), solid)
    image.putpixel((0, 0), clear)
    if mode == "P":
        image.putpalette([9, 9, 9, 0, 0, 0])
    return encoded(image, kind, **options)


@pytest.mark.parametrize(
    "data",
    [
        with_a_clear_left_half("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)),
        with_a_clear_left_half("RGBA", (0, 0, 0, 0), (0, 0, 0, 255), "WEBP", lossless=True),
        with_a_clear_left_half("RGBA", (0, 0, 0, 0), (0, 0, 0, 255), "TIFF"),
        with_a_clear_left_half("LA", (0, 0), (0, 255)),
        with_a_clear_left_half("P", 0, 1, transparency=b"\0\xff"),
        with_a_clear_left_half("P", 0, 1, "GIF", transparency=0),
        with_a_clear_left_half("RGB", (9, 9, 9), (0, 0, 0), transparency=(9, 9, 9)),
        with_a_clear_left_half("L", 9, 0, transparency=9),
        with_a_clear_left_half("I;16", 9, 0, transparency=9),
    ],
    ids=["png", "webp", "tiff", "grey", "palette", "gif", "colour key", "grey key", "deep key"],
)
def test_transparency_is_laid_over_white(data):
    assert vision.decode(data).tolist() == [[[255] * 3, [0] * 3]]


def test_partial_transparency_is_blended():
    data = encoded(Image.new("RGBA", (9, 9), (0, 100, 255, 51)), "PNG")
    for function in FUNCTIONS:
        assert function(data)[0, 0].tolist() == [204, 224, 255]


def oriented(image, orientation, kind="JPEG", endian=">"):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "A maker", orientation
    return encoded(image, kind, exif=exif.tobytes(), quality=95)


@pytest.mark.parametrize("kind", ["JPEG", "CMYK", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photograph_is_cropped_as_its_upright_copy_is(kind, orientation):
    image = picture(61, 43).convert("CMYK" if kind == "CMYK" else "RGB")
    data = oriented(image, orientation, kind.replace("CMYK", "JPEG"), "<>"[orientation % 2])
    upright = encoded(ImageOps.exif_transpose(by_pillow(data)), "BMP")
    stored = encoded(by_pillow(data), "BMP")
    for function in [
        vision.decode,
        lambda data, **how: vision.center_crop(data, (20, 50), **how),
        lambda data, **how: vision.center_crop(data, (25, 30), resize=34, **how),
        lambda data, **how: vision.random_resized_crop(
            data, (30, 40), np.random.default_rng(1), **how
        ),
    ]:
        assert difference(function(data), Image.fromarray(function(upright))) < 0.5
        assert difference(function(data, upright=False), Image.fromarray(function(stored))) < 0.1


def test_a_photograph_that_is_decoded_small_is_upright_too():
    data = oriented(picture().resize((1001, 755), Image.Resampling.BICUBIC), 7)
    middle = ImageOps.exif_transpose(by_pillow(data)).resize((160, 212), BILINEAR)
    assert (
        difference(vision.center_crop(data, 140, resize=160), middle.crop((10, 36, 150, 176))) < 3
    )


def test_a_tiff_is_turned_once():
    data = encoded(SMALL, "TIFF", tiffinfo={0x0112: 6}, compression="tiff_lzw")
    assert difference(vision.decode(data), SMALL.transpose(Image.Transpose.ROTATE_270)) == 0


@pytest.mark.parametrize("exif", [b"", b"MM\0*\xff\xff\xff\xff", b"II*\0\x08\0\0\0\xff\xff"])
def test_damaged_exif_data_turns_nothing(exif):
    assert vision.decode(encoded(SMALL, exif=b"Exif\0\0" + exif)).shape == (120, 160, 3)


def test_an_image_in_hugging_faces_layout_is_taken_but_its_path_is_never_opened(tmp_path):
    (tmp_path / "1.jpg").write_bytes(JPEG)
    for function in FUNCTIONS:
        assert np.array_equal(function({"bytes": JPEG, "path": None}), function(JPEG))
        with pytest.raises(al.DataError, match=r"no bytes.*1\.jpg"):
            function({"bytes": None, "path": str(tmp_path / "1.jpg")})


@pytest.mark.parametrize(
    "data",
    [JPEG + b"a trailer", JPEG[:-2] + bytes(40) + JPEG[-2:], JPEG[:20] + b"junk" + JPEG[20:]],
    ids=["after the end", "before the end", "between segments"],
)
@pytest.mark.falls_back("simplejpeg refused", "the core refused")
def test_stray_bytes_do_no_harm(data):
    assert difference(vision.decode(data), by_pillow(JPEG)) < 0.1
    assert vision.center_crop(data, 8, resize=8).shape == (8, 8, 3)


@each_file
@pytest.mark.falls_back("simplejpeg refused", "the core refused")
def test_a_cut_file_is_an_error(data):
    for size in (0, 2, 30, len(data) // 2, len(data) - 40):
        for function in FUNCTIONS:
            with pytest.raises(al.DataError, match="cut short"):
                function(data[:size])


@pytest.mark.parametrize("lost", [len(JPEG) // 2, 40])
@pytest.mark.falls_back("the core refused")
def test_a_cut_jpeg_that_was_given_an_end_is_an_error_even_below_the_crop(lost):
    for function in FUNCTIONS:
        with pytest.raises(al.DataError, match="cut short"):
            function(JPEG[:-lost] + JPEG[-2:])


def test_postscript_is_not_run():
    with pytest.raises(al.DataError, match="no image format"):
        vision.decode(encoded(SMALL, "EPS"))


def bombs():
    for data in (JPEG, FILES["cmyk"]):
        at = data.index(b"\xff\xc0") + 5
        yield data[:at] + struct.pack(">HH", 60_000, 60_000) + data[at + 4 :]
    png = FILES["png"]
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    yield png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize("data", list(bombs()), ids=["jpeg", "cmyk", "png"])
def test_a_pixel_bomb_is_refused(data):
    for function in FUNCTIONS:
        with pytest.raises(al.DataError, match=r"too large.*MAX_IMAGE_PIXELS"):
            function(data)


def test_the_limit_is_pillows_setting(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(al.DataError, match="160 x 120"):
        vision.decode(JPEG)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert vision.decode(JPEG).shape == (120, 160, 3)


@pytest.mark.parametrize("kind", [bytearray, memoryview, lambda data: np.frombuffer(data, "u1")])
def test_any_buffer_of_bytes_is_taken(kind):
    assert np.array_equal(vision.decode(kind(JPEG)), vision.decode(JPEG))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"data": "cat.jpg"}, TypeError, "read_bytes"),
        ({"size": 0}, ValueError, "size"),
        ({"size": (1, 2, 3)}, TypeError, "size"),
        ({"rng": 7}, TypeError, "random_map"),
        ({"scale": (1, 0.5)}, ValueError, "scale"),
        ({"ratio": (0, 1)}, ValueError, "ratio"),
    ],
)
def test_a_wrong_argument_is_named(change, error, words):
    arguments = {"data": JPEG, "size": 8, "rng": np.random.default_rng(0)} | change
    with pytest.raises(error, match=words):
        vision.random_resized_crop(**arguments)


def test_a_missing_package_names_the_extra():
    code = "import sys; sys.modules['PIL'] = None; import aioloader.vision"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "`pip install cykooz-resizer pillow simplejpeg`" in done.stderr
    assert ".[vision]" in done.stderr
