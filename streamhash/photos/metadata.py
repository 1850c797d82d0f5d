"""The columns of a photo index, and the EXIF tags that fill them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from PIL.Image import Exif

type ColumnValues = dict[str, object]

# Stored column name -> Arrow type alias.
COLUMN_TYPES = {
    "width": "int32",
    "height": "int32",
    "file_size": "int64",
    "directory": "string",
    "taken_at": "timestamp[us]",
    "modified_at": "timestamp[us]",
    "camera": "string",
    "latitude": "float64",
    "longitude": "float64",
    "content_hash": "string",
    "signature": "binary",
}
# The columns that need the decoded image. Byte-identical files have the same values in them.
DECODED_COLUMNS = ("width", "height", "taken_at", "camera", "latitude", "longitude", "signature")
# The columns that can reveal where a photo was taken. img2dataset writes `exif`, with its GPS tags.
LOCATION_COLUMNS = ("latitude", "longitude", "source_latitude", "source_longitude", "exif")

_ORIENTATION, _MAKE, _MODEL = 0x0112, 0x010F, 0x0110
_EXIF_IFD, _GPS_IFD = 0x8769, 0x8825
_DATE_TIME, _DATE_TIME_ORIGINAL, _DATE_TIME_DIGITIZED = 0x0132, 0x9003, 0x9004
_LATITUDE_REF, _LATITUDE, _LONGITUDE_REF, _LONGITUDE = 1, 2, 3, 4
_FIRST_TRANSPOSING_ORIENTATION = 5
_DATE_TIME_PATTERN = re.compile(r"\s*(\d{4})\D(\d\d?)\D(\d\d?)(?:\D+(\d\d?)\D(\d\d?)(?:\D(\d\d?))?)?")


class ExifMetadata(NamedTuple):
    orientation: int = 1
    taken_at: datetime | None = None  # the camera's local time, without a time zone
    camera: str | None = None
    latitude: float | None = None
    longitude: float | None = None

    @property
    def is_transposed(self) -> bool:
        """Whether the orientation swaps width and height."""
        return self.orientation >= _FIRST_TRANSPOSING_ORIENTATION


def parse_exif(load_exif: Callable[[], Exif]) -> ExifMetadata:
    """Parse the tags that `load_exif` returns. Fields that are absent or corrupt keep their defaults."""
    metadata = ExifMetadata()
    # Pillow raises arbitrary exception types on corrupt EXIF, which must not exclude a valid image.
    with suppress(Exception):
        exif = load_exif()
        if not exif:
            return metadata
        if exif.get(_ORIENTATION) in range(1, 9):
            metadata = metadata._replace(orientation=int(exif[_ORIENTATION]))
        metadata = metadata._replace(camera=_format_camera(exif.get(_MAKE), exif.get(_MODEL)))
        details = exif.get_ifd(_EXIF_IFD)
        dates = (details.get(_DATE_TIME_ORIGINAL), details.get(_DATE_TIME_DIGITIZED), exif.get(_DATE_TIME))
        metadata = metadata._replace(taken_at=next(filter(None, map(_parse_date_time, dates)), None))
        latitude, longitude = _parse_position(exif.get_ifd(_GPS_IFD))
        metadata = metadata._replace(latitude=latitude, longitude=longitude)
    return metadata


def create_image_columns(stored_size: tuple[int, int], exif: ExifMetadata) -> ColumnValues:
    """Return the upright dimensions and EXIF columns of an image stored as (width, height)."""
    width, height = stored_size[::-1] if exif.is_transposed else stored_size
    return {
        "width": width,
        "height": height,
        "taken_at": exif.taken_at,
        "camera": exif.camera,
        "latitude": exif.latitude,
        "longitude": exif.longitude,
    }


def get_source_column_name(name: str) -> str:
    """Return the index column for a JSON key or Parquet column, avoiding the names that are taken."""
    return f"source_{name}" if name.lower() in ("", "id", "labels", *COLUMN_TYPES) else name


def _clean_text(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
    return text.partition("\0")[0].strip()


def _format_camera(make_tag: object, model_tag: object) -> str | None:
    """Join make and model, unless the model repeats the make, as in "NIKON CORPORATION", "NIKON D90"."""
    make, model = _clean_text(make_tag), _clean_text(model_tag)
    if make and model.lower().startswith(make.split()[0].lower()):
        return model
    return f"{make} {model}".strip() or None


def _parse_date_time(tag: object) -> datetime | None:
    if match := _DATE_TIME_PATTERN.match(_clean_text(tag)):
        year, month, day, hour, minute, second = map(int, match.groups("0"))
        with suppress(ValueError):  # cameras with an unset clock write 0000:00:00
            return datetime(year, month, day, hour, minute, second)
    return None


def _parse_position(gps: Mapping[int, object]) -> tuple[float | None, float | None]:
    """Return (latitude, longitude) in degrees. Cameras without a fix write zeros or 0/0."""
    latitude = _parse_degrees(gps.get(_LATITUDE), gps.get(_LATITUDE_REF))
    longitude = _parse_degrees(gps.get(_LONGITUDE), gps.get(_LONGITUDE_REF))
    if abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude):
        return latitude, longitude
    return None, None


def _parse_degrees(sexagesimal: object, hemisphere: object) -> float:
    if not isinstance(sexagesimal, tuple):
        return float("nan")
    degrees = sum(float(part) / 60**power for power, part in enumerate(sexagesimal))
    return -degrees if _clean_text(hemisphere).upper() in ("S", "W") else degrees
