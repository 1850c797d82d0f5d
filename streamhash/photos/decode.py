"""Decode an image file to upright 8-bit RGB at reduced resolution."""

from __future__ import annotations

import io
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from math import ceil
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from streamhash.errors import InputError, import_extra
from streamhash.limits import MAX_PIXELS
from streamhash.photos.metadata import ExifMetadata, parse_exif

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

type ImageSource = str | os.PathLike[str] | BinaryIO
type Resizer = Callable[[Image, int], Image]

# Encoders scale the shortest edge up, which would turn a 30,000 x 2 image into gigabytes.
MAX_ASPECT_RATIO = 8
# JPEG and HEIF may have this multiple of `max_pixels`, because phones write 200 megapixels.
_CAMERA_PIXEL_FACTOR = 3
# An allowlist, because some of Pillow's other plugins run external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF")
_ORIENTATION_TAG = 0x0112
_BITS_PER_SAMPLE_TAG = 258
_PHOTOMETRIC_TAG = 262
_MAX_SAMPLE_VALUE_TAG = 281
_WHITE_IS_ZERO = 0
_MIN_WHITE_LEVEL = 240
_LARGE_PIXEL_COUNT = 16_000_000
_large_image_lock = threading.Lock()  # bounds peak memory to one large image at a time


class BadImageError(InputError):
    """A photo cannot be read or decoded. If `is_permanent` is false, a retry may succeed."""

    def __init__(self, photo_id: object, reason: str, is_permanent: bool = True) -> None:
        super().__init__(f"{photo_id} cannot be used as a photo: {reason}.")
        self.photo_id = str(photo_id)
        self.reason = reason
        self.is_permanent = is_permanent

    def __reduce__(self) -> tuple[type[BadImageError], tuple[str, str, bool]]:
        return BadImageError, (self.photo_id, self.reason, self.is_permanent)


class DecodedPhoto(NamedTuple):
    image: Image  # upright RGB at reduced resolution, without metadata
    stored_size: tuple[int, int]  # (width, height) at full resolution, before the EXIF orientation
    exif: ExifMetadata


@cache
def load_pillow() -> ModuleType:
    """Import `PIL.Image` and register the HEIF plugin."""
    module = import_extra("PIL.Image", "images")
    import_extra("pillow_heif", "images").register_heif_opener()
    # MAX_PIXELS replaces this warning. Appending gives the application's own filters precedence.
    warnings.filterwarnings("ignore", category=module.DecompressionBombWarning, append=True)
    return module


def resize_shortest_edge(image: Image, shortest_edge: int) -> Image:
    """Downscale `image` so that its shortest edge is at most `shortest_edge` pixels."""
    current_edge = min(image.size)
    if current_edge <= shortest_edge:
        return image
    width, height = (ceil(length * shortest_edge / current_edge) for length in image.size)
    return image.resize((width, height), load_pillow().Resampling.BICUBIC, reducing_gap=3)


def reduce_by_integer_factor(image: Image, shortest_edge: int) -> Image:
    """Downscale `image` by the largest integer factor that leaves at least `shortest_edge` pixels.

    This is cheaper than resampling, for callers that resize the result themselves.
    """
    factor = min(image.size) // shortest_edge
    return image.reduce(factor) if factor > 1 else image


def decode_image(source: ImageSource, shortest_edge: int, max_pixels: int = MAX_PIXELS) -> Image:
    """Decode a path or binary file to RGB with a shortest edge of at most `shortest_edge` pixels."""
    return decode_photo(source, source, shortest_edge, resize_shortest_edge, max_pixels).image


def decode_photo(
    source: ImageSource, photo_id: object, shortest_edge: int, resize: Resizer, max_pixels: int = MAX_PIXELS
) -> DecodedPhoto:
    """Decode `source` and parse its metadata. Every failure is a BadImageError that names `photo_id`."""
    pillow = load_pillow()
    try:
        with open(source, "rb") if isinstance(source, str | os.PathLike) else nullcontext(source) as file:
            image = _open_image(file)
            stored_size = image.size
            if image.format in ("JPEG", "MPO", "HEIF"):
                max_pixels *= _CAMERA_PIXEL_FACTOR
            if image.width * image.height > max_pixels:
                raise pillow.DecompressionBombError
            # A JPEG decodes at down to 1/8 scale, and HEIF uses an embedded thumbnail if one is large enough.
            image.draft(None, (shortest_edge, shortest_edge))
            # A progressive JPEG buffers its coefficients at full resolution.
            width, height = stored_size if image.info.get("progressive") else image.size
            with _large_image_lock if width * height > _LARGE_PIXEL_COUNT else nullcontext():
                exif = _load_with_exif(image)
                normalized = _normalize_loaded_image(image, exif.orientation, shortest_edge, resize)
                return DecodedPhoto(normalized, stored_size, exif)
    except pillow.DecompressionBombError:
        raise BadImageError(photo_id, f"too large: over {max_pixels:,} pixels") from None
    except pillow.UnidentifiedImageError:
        raise BadImageError(photo_id, "empty, or not an image in a known format") from None
    except Exception as error:  # decoders raise arbitrary exception types on corrupt data
        raise convert_error(photo_id, error) from error


def convert_error(photo_id: object, error: Exception) -> BadImageError:
    """Classify a failure to read or decode a photo as permanent or transient."""
    message = " ".join(str(error).split())
    # Pillow's codecs and libheif report a failed allocation only in the message.
    if isinstance(error, MemoryError) or "out of memory" in message or "Memory allocation" in message:
        return BadImageError(photo_id, "out of memory", is_permanent=False)
    if isinstance(error, OSError) and error.errno:
        return BadImageError(photo_id, f"unreadable: {error.strerror}", is_permanent=False)
    return BadImageError(photo_id, f"damaged: {message}")


def normalize_image(image: Image, shortest_edge: int, resize: Resizer = resize_shortest_edge) -> Image:
    """Convert a Pillow image of any mode to what `decode_image` returns for its file."""
    return _normalize_loaded_image(image, _load_with_exif(image).orientation, shortest_edge, resize)


def create_thumbnail(image: Image, size: int) -> np.ndarray:
    """Resize an RGB image to uint8 (size, size, 3), ignoring its aspect ratio."""
    return np.asarray(image.resize((size, size), load_pillow().Resampling.BILINEAR))


def _open_image(file: BinaryIO) -> ImageFile:
    """Parse the header. Pillow's pixel limit is process-wide, so it is raised only briefly and on demand."""
    from PIL import Image as pillow

    with suppress(pillow.DecompressionBombError):  # retried below
        return pillow.open(file, formats=_FORMATS)
    with _large_image_lock:
        previous_limit = pillow.MAX_IMAGE_PIXELS
        pillow.MAX_IMAGE_PIXELS = _CAMERA_PIXEL_FACTOR * MAX_PIXELS // 2  # it refuses twice this number
        try:
            return pillow.open(file, formats=_FORMATS)
        finally:
            pillow.MAX_IMAGE_PIXELS = previous_limit


def _load_with_exif(image: Image) -> ExifMetadata:
    # Loading a TIFF applies its orientation and removes the tag, so EXIF must be read afterwards.
    image.load()
    return parse_exif(image.getexif)


def _normalize_loaded_image(image: Image, orientation: int, shortest_edge: int, resize: Resizer) -> Image:
    icc_profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _convert_deep_grayscale(image)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    image = resize(_crop_to_max_aspect_ratio(image), shortest_edge)
    if image.mode == "RGBA":
        image = _composite_on_background(image)
    elif image.mode == "CMYK" and icc_profile:
        cms = import_extra("PIL.ImageCms", "images")
        with suppress(cms.PyCMSError):  # an invalid profile leaves the profile-free conversion below
            image = cms.profileToProfile(image, io.BytesIO(icc_profile), cms.createProfile("sRGB"), 0, "RGB")
    image = image.convert("RGB")  # always a copy, so the caller's image is not modified
    image.info = {}  # a GPS position must not reach a thumbnail
    if orientation != 1:
        image.getexif()[_ORIENTATION_TAG] = orientation
        import_extra("PIL.ImageOps", "images").exif_transpose(image, in_place=True)
    return image


def _convert_deep_grayscale(image: Image) -> Image:
    """Scale 16-bit, 32-bit and float grayscale to 8 bits. Pillow's own conversion clips it to white."""
    tiff_tags = getattr(image, "tag_v2", {})
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        (bit_depth,) = tiff_tags.get(_BITS_PER_SAMPLE_TAG, (16,))
        (declared_white,) = tiff_tags.get(_MAX_SAMPLE_VALUE_TAG, (0,))
        black = 0.0
        white = float(declared_white or 2**bit_depth - 1)
    else:
        black, white = _estimate_value_range(values)
    values -= black
    values *= 255 / (white - black)
    if tiff_tags.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO:
        np.subtract(255, values, out=values)
    return load_pillow().fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))


def _estimate_value_range(values: np.ndarray) -> tuple[float, float]:
    """Return (black, white) for float or signed samples, whose files declare no range.

    Percentiles and a tolerance keep hot pixels and resampling overshoot from darkening the image.
    """
    low, high = np.percentile(values, [0.5, 99.5]).tolist()
    if low < 0 and -low > 0.1 * high:  # signed data
        return low, max(high, 0.0)
    return 0.0, next((white for white in (1.0, 255.0, 65535.0) if high <= 1.5 * white), high)


def _crop_to_max_aspect_ratio(image: Image) -> Image:
    width, height = (min(length, min(image.size) * MAX_ASPECT_RATIO) for length in image.size)
    if (width, height) == image.size:
        return image
    left = (image.width - width) // 2
    top = (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _composite_on_background(image: Image) -> Image:
    """Composite an RGBA image on white, or on black if its content is white."""
    pillow = load_pillow()
    on_white = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image)
    if min(darkest for darkest, _ in on_white.getextrema()) < _MIN_WHITE_LEVEL:
        return on_white
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "black"), image)
