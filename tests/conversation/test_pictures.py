"""Images as people save them, their limits, and their sizes against transformers. No model runs."""

import base64
import dataclasses
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.seeing import data_url, noise, saved
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.checkpoint.vision import VisionFiles
from jax_moe_offload.conversation.album import MARK, MOST_IMAGES, TOO_OLD, UNSEEN, Album
from jax_moe_offload.conversation.messages import checked_messages
from jax_moe_offload.conversation.pictures import Picture
from jax_moe_offload.engine.images import PlacedImage, cache_keys
from jax_moe_offload.models.vision.gemma import GemmaTower
from jax_moe_offload.models.vision.qwen import QwenTower

DEFAULTS = VisionFiles(Config({}), Config({}), Config({}), None)
QWEN, GEMMA = QwenTower.of(DEFAULTS, 8, 32), GemmaTower.of(DEFAULTS, 8)
PHOTO = noise(24, 16)
PIXELS, PNG = np.asarray(PHOTO), saved(PHOTO)
GREY = PIXELS[..., :1].repeat(3, axis=2)


def shown(source):
    picture = Picture.of("image", source)
    return picture.pixels(*picture.upright_size()[::-1])


def turned(format):
    (exif := Image.Exif())[0x0112] = 6  # A viewer turns it clockwise.
    return saved(
        PHOTO.transpose(Image.Transpose.ROTATE_90), format, exif=exif, quality=100, subsampling=0, lossless=True
    )


def claiming(width, height):
    """A PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(turned("JPEG"))
    palette, alpha = PHOTO.quantize(16), np.arange(24, dtype=np.uint8)[None, :, None].repeat(16, axis=0) * 11
    cases = {
        **{f"turned {format}": (turned(format), PIXELS) for format in ("JPEG", "PNG", "WEBP", "TIFF")},
        "a path": (path, PIXELS),
        "opened by Pillow": (Image.open(path), PIXELS),
        "damaged EXIF": (saved(PHOTO, exif=b"Exif\0\0no"), PIXELS),
        "wrapped base64": (f"data:;base64,{base64.encodebytes(PNG).decode()}", PIXELS),
        "base64 for URLs": (f"data:;base64,{base64.urlsafe_b64encode(PNG).decode().rstrip('=')}", PIXELS),
        "alpha": (saved(Image.fromarray(np.dstack([PIXELS, alpha]))), 255 - (255 - PIXELS) * (alpha / 255)),
        "palette": (
            saved(palette, "GIF", transparency=3, optimize=False),
            np.where(np.asarray(palette)[..., None] == 3, 255, palette.convert("RGB")),
        ),
        "animated": (saved(palette, "GIF", append_images=[noise(24, 16, 1)], save_all=True), palette.convert("RGB")),
        "CMYK": (saved(PHOTO.convert("CMYK"), "JPEG", quality=100), PIXELS),
        "16 bits": (saved(Image.fromarray(GREY[..., 0].astype(np.uint16) * 257)), GREY),
        "floats": (saved(Image.fromarray(GREY[..., 0] / np.float32(255)), "TIFF"), GREY),
    }
    for name, (source, expected) in cases.items():
        np.testing.assert_allclose(shown(source).astype(int), np.asarray(expected), atol=4, err_msg=name)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://example.invalid/a.png", "nothing is fetched"),
        (__file__, "not a data URL"),
        ("data:image/png;base64,é!", "not base64"),
        (data_url(b"<svg/>"), "no image of a known format"),
        (saved(PHOTO, "EPS"), "no image of a known format"),
        (PNG[:-200], "damaged image"),
        (claiming(9000, 9000), "9000 by 9000 pixels"),
        (claiming(60_000, 60_000), "far more pixels"),
        (claiming(70_000, 1), "on a side"),
        (Path("/absent.png"), "cannot be read"),
        (PIXELS, "of type ndarray"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_name(source, cause):
    with pytest.raises(ValueError, match=f"^image .*{cause}"):
        shown(source)


def test_where_an_image_may_be():
    def check(role, album, count=1):
        return checked_messages([{"role": role, "content": [{"type": "image", "image": PNG}] * count}], album)

    assert check("tool", Album())[0]["content"] == UNSEEN
    for arguments, cause in (
        (("user", Album()), "this model cannot see"),
        (("system", Album(QWEN)), "in the system's message"),
        (("user", Album(QWEN), MOST_IMAGES + 1), f"limit of {MOST_IMAGES} images"),
    ):
        with pytest.raises(ValueError, match=cause):
            check(*arguments)


def test_the_oldest_images_of_tools_give_way_and_the_prompt_seldom_changes():
    def contents(count):
        part = [{"type": "image", "image": PNG}]
        messages = [{"role": "user", "content": part}, *[{"role": "tool", "content": part}] * count]
        return [message["content"] for message in checked_messages(messages, Album(QWEN))]

    half, (mark,) = MOST_IMAGES // 2, set(contents(MOST_IMAGES))
    assert MARK.fullmatch(mark)
    for more, dropped in ((1, half), (half, half), (half + 1, 2 * half)):
        assert contents(MOST_IMAGES + more) == [mark, *[TOO_OLD] * dropped, *[mark] * (MOST_IMAGES + more - dropped)]


def test_a_programs_own_mistake_is_refused_even_in_a_tools_result():
    for source, cause in ((PIXELS, "of type ndarray"), (Path("/absent.png"), "cannot be read")):
        with pytest.raises(ValueError, match=cause):
            checked_messages([{"role": "tool", "content": [{"type": "image", "image": source}]}], Album(QWEN))


def test_sizes_are_those_of_transformers():
    sizes = np.exp(np.random.default_rng(0).uniform(0, 9.5, (3000, 2))).astype(int).tolist()
    for height, width in [*sizes, (48, 48), (2048, 2048), (1080, 1920), (1, 65536)]:
        rows, columns = QWEN.grid(height, width)
        assert 0 < rows * columns <= QWEN.most_tokens
        if max(height, width) <= 200 * min(height, width):
            assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, 2**16, 2**22)
        expected = get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
        assert tuple(48 * np.array(GEMMA.grid(height, width))) == expected


def test_every_image_of_a_page_is_in_its_key():
    prompt, first = np.full(200, 7, np.int32), PlacedImage(70, 2, 3, b"a", False, None)
    last = dataclasses.replace(first, start=127)  # The page has only its first token.
    others = [
        dataclasses.replace(last, **changes)
        for changes in ({}, {"digest": b"b"}, {"rows": 3, "columns": 2}, {"start": 126})
    ]
    keys = [cache_keys(prompt, images) for images in ([], [first], [last], *([first, other] for other in others))]
    assert len({own[64:128].tobytes() for own in keys}) == len(keys) and len({own[:64].tobytes() for own in keys}) == 1
