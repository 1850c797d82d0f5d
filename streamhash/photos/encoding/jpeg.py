"""Decide from its header whether a JPEG decodes to the same pixels on a GPU as in Pillow.

`PIL.Image.open` parses every segment in Python, which takes longer than the GPU takes for the whole photo.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from streamhash.photos.decode import MAX_ASPECT_RATIO, load_pillow
from streamhash.photos.metadata import ExifMetadata, parse_exif

MAX_DEVICE_PIXELS = 64 << 20
_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_BASELINE_FRAME, _START_OF_SCAN, _APP1, _ADOBE = 0xFFC0, 0xFFDA, 0xFFE1, 0xFFEE
_SEGMENT_HEADER = struct.Struct(">HH")  # marker, length
_FRAME_HEADER = struct.Struct(">BHHBB")  # precision, height, width, component count, first component id
_ADOBE_YCBCR = b"\x01"


class JpegHeader(NamedTuple):
    width: int
    height: int
    exif: ExifMetadata


def parse_baseline_header(content: bytes) -> JpegHeader | None:
    """Return the header of a complete, 8-bit, baseline YCbCr JPEG, or None for any other file.

    nvJPEG decodes a truncated file without an error, and a progressive one mostly on the CPU.
    """
    if not content.startswith(_START_OF_IMAGE):
        return None
    offset = len(_START_OF_IMAGE)
    size = None
    exif_segment = b""
    has_xmp_orientation = False
    while offset + _SEGMENT_HEADER.size + _FRAME_HEADER.size <= len(content):
        marker, length = _SEGMENT_HEADER.unpack_from(content, offset)
        start = offset + _SEGMENT_HEADER.size
        offset = start + length - 2
        if marker == _BASELINE_FRAME:
            precision, height, width, component_count, first_id = _FRAME_HEADER.unpack_from(content, start)
            if precision == 8 and component_count == 3 and first_id != ord("R"):
                size = (width, height)
        elif marker == _APP1 and content.startswith(b"Exif\0\0", start):
            exif_segment = exif_segment or content[start:offset]
        elif marker == _APP1:
            has_xmp_orientation |= content.find(b"tiff:Orientation", start, offset) >= 0
        elif marker == _START_OF_SCAN:
            is_complete = content.rfind(_END_OF_IMAGE, offset) >= 0
            if is_complete and size and _is_supported_size(*size) and not has_xmp_orientation:
                return JpegHeader(*size, _parse_exif_segment(exif_segment))
            return None
        elif marker < _BASELINE_FRAME or (marker == _ADOBE and not content.endswith(_ADOBE_YCBCR, 0, offset)):
            return None
    return None


def _is_supported_size(width: int, height: int) -> bool:
    return 0 < width * height <= MAX_DEVICE_PIXELS and max(width, height) <= MAX_ASPECT_RATIO * min(
        width, height
    )


def _parse_exif_segment(segment: bytes) -> ExifMetadata:
    if not segment:
        return ExifMetadata()
    exif = load_pillow().Exif()
    return parse_exif(lambda: exif.load(segment) or exif)
