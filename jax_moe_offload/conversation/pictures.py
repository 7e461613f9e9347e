"""Opens an image as people save them, and gives its pixels as a viewer shows them. It fetches nothing."""

import base64
import contextlib
import dataclasses
import hashlib
import io
import os
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
import PIL
from PIL import Image, ImageOps

from jax_moe_offload.checkpoint.folder import expanded

MOST_PIXELS, MOST_SIDE, MOST_FILE_BYTES = 2**26, 2**16, 256 << 20
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"  # Not all of Pillow's: for EPS, it runs Ghostscript.
_MOST_REMEMBERED = 2**12

_decoding = threading.Semaphore(2)  # A small file can take a gigabyte to decode.
# By digest, since every turn of a conversation sends its images again.
_upright_sizes: dict[bytes, tuple[int, int]] = {}


class UnusableImage(ValueError):
    """The image is damaged, of an unknown format, too large, or only a link. `problem` is the message after `field`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"


@dataclasses.dataclass(frozen=True)
class Picture:
    """An image of which only the header has been read."""

    field: str  # what an error calls it
    digest: bytes
    size: tuple[int, int]  # width and height, as stored
    _open: Callable[[], Image.Image]

    @classmethod
    def of(cls, field: str, source: object) -> Self:
        """From a data URL, a file's bytes, a `Path` or Pillow's own image. A string never names a file or a host."""
        # Another version of Pillow may give other pixels, so it must not find the prefixes that this one saved.
        digest = hashlib.sha256(PIL.__version__.encode())
        data = lasting(field, source)
        if isinstance(data, Image.Image):
            digest.update(b"pixels" + repr(data.size).encode() + data.tobytes())
            return cls(field, digest.digest(), data.size, data.copy)
        digest.update(b"file" + data)
        with _refusing_damage(field):
            size = Image.open(io.BytesIO(data), formats=FORMATS).size
        _check_size(field, size)
        return cls(field, digest.digest(), size, lambda: _as_shown(Image.open(io.BytesIO(data), formats=FORMATS)))

    def upright_size(self) -> tuple[int, int]:
        """It decodes an image that it has not seen, and raises if that is damaged."""
        if (size := _upright_sizes.get(self.digest)) is None:
            with _decoding, _refusing_damage(self.field):
                size = self._open().size
            if len(_upright_sizes) >= _MOST_REMEMBERED:
                _upright_sizes.clear()
            _upright_sizes[self.digest] = size
        return size

    def pixels(self, height: int, width: int) -> np.ndarray:
        """uint8 `[height, width, 3]`."""
        with _decoding:
            return np.asarray(self._open().resize((width, height), Image.Resampling.BICUBIC))


def lasting(field: str, source: object) -> Image.Image | bytes:
    """A private copy of the image, so that a later change to its file or its pixels changes no conversation."""
    if not isinstance(source, Image.Image):
        return _file_bytes(field, source)
    _check_size(field, source.size)
    with _refusing_damage(field):
        return _as_shown(source.copy())


def _file_bytes(field: str, source: object) -> bytes:
    if isinstance(source, os.PathLike):
        path = expanded(source)
        try:
            with path.open("rb") as file:
                source = file.read(MOST_FILE_BYTES + 1)
        except OSError as error:
            raise ValueError(f"{field} cannot be read from {path}: {error.strerror}; give an image's path") from None
    elif isinstance(source, str):
        source = _from_data_url(field, source)
    if not isinstance(source, bytes | bytearray):
        raise ValueError(f"{field} is of type {type(source).__name__}; give a data URL, bytes, a Path or a PIL image")
    if len(source) > MOST_FILE_BYTES:
        raise UnusableImage(field, f"has more than the limit of {MOST_FILE_BYTES:,} bytes; give a smaller image")
    return bytes(source)


def _from_data_url(field: str, url: str) -> bytes:
    """Its media type is not read, since clients often give the wrong one."""
    header, _, text = url.partition(",")
    if not (header[:5].lower() == "data:" and header[-7:].lower() == ";base64"):
        raise UnusableImage(
            field, "is not a data URL, and nothing is fetched; give the image itself, as data:image/png;base64,..."
        )
    text = "".join(urllib.parse.unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise UnusableImage(field, "has data that is not base64; encode the image's file again") from None


def _check_size(field: str, size: tuple[int, int]) -> None:
    if not (0 < size[0] * size[1] <= MOST_PIXELS and max(size) <= MOST_SIDE):
        raise UnusableImage(
            field,
            f"has {size[0]} by {size[1]} pixels, and the limit is from 1 to {MOST_PIXELS:,}, with {MOST_SIDE:,}"
            " on a side; scale it",
        )


@contextlib.contextmanager
def _refusing_damage(field: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UnusableImage(field, f"has far more pixels than the limit of {MOST_PIXELS:,}; scale it") from None
    except PIL.UnidentifiedImageError:
        raise UnusableImage(field, f"is no image of a known format; give one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise UnusableImage(field, f"is a damaged image ({error}); save it again") from None


def _as_shown(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent. It may change `image`."""
    image.load()
    with contextlib.suppress(Exception):  # Viewers also show an image whose EXIF is damaged.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        usual = [65535] if image.mode.startswith("I;16") else [1, 255, 65535]
        white = next((own for own in usual if values.max() <= own), values.max())
        image = Image.fromarray((values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
