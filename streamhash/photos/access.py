"""Read a photo by its id: the path of a file, `shard.tar#member` or `file.parquet#row`."""

from __future__ import annotations

import io
import os
import stat
from typing import TYPE_CHECKING

from streamhash.photos.containers import read_member, split_member_id
from streamhash.photos.decode import BadImageError, convert_error, decode_photo, resize_shortest_edge
from streamhash.photos.walk import has_photo_suffix

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 1 << 30


def is_photo_id(value: object) -> bool:
    """Whether `value` is named like an image file or a member of a container."""
    return has_photo_suffix(value) or (isinstance(value, str) and split_member_id(value) is not None)


def read_photo_bytes(photo_id: str) -> bytes:
    """Return the encoded image. Raises BadImageError if it is missing or unreadable."""
    if member := split_member_id(photo_id):
        return read_member(*member)
    try:
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        descriptor = os.open(photo_id, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise BadImageError(photo_id, "not a regular file")
            check_file_size(photo_id, status.st_size)
            with io.FileIO(descriptor, closefd=False) as file:
                return file.readall()
        finally:
            os.close(descriptor)
    except (OSError, MemoryError) as error:
        raise convert_error(photo_id, error) from error


def check_file_size(photo_id: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImageError(photo_id, f"too large: over {MAX_FILE_BYTES:,} bytes")


def open_photo(photo_id: str, shortest_edge: int) -> Image:
    """Return the upright RGB image, without metadata, its shortest edge at most `shortest_edge` pixels."""
    file = io.BytesIO(read_photo_bytes(photo_id))
    return decode_photo(file, photo_id, shortest_edge, resize_shortest_edge).image


def get_photo_version(photo_id: str) -> tuple[int, int]:
    """Return the (size, modification time) of the photo's file or container, for use in a cache key."""
    path, _ = split_member_id(photo_id) or (photo_id, "")
    try:
        status = os.stat(path)
    except OSError as error:
        raise convert_error(photo_id, error) from error
    return status.st_size, status.st_mtime_ns
