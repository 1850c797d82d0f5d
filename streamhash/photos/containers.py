"""Read images in place from containers: WebDataset tar shards and Parquet files with image bytes."""

from __future__ import annotations

import json
import os
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from streamhash.errors import import_extra
from streamhash.photos.decode import BadImageError, convert_error
from streamhash.photos.metadata import ColumnValues, get_source_column_name
from streamhash.photos.walk import find_image_column, has_photo_suffix

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

MEMBER_SEPARATOR = "#"
_MEMBER_ID_PATTERN = re.compile(r"\.(?:tar|parquet)(?=#)", re.IGNORECASE)
_MAX_SIDECAR_BYTES = 1 << 20
_PARQUET_BATCH_SIZE = 64
_PARQUET_BUFFER_BYTES = 1 << 20


class Member(NamedTuple):
    """One image of a container. Tar members have an `offset`, and Parquet rows have `content`."""

    name: str  # the tar member name, or the Parquet row index
    size: int
    offset: int
    content: bytes | None
    columns: ColumnValues
    labels: list[str]


def split_member_id(photo_id: str) -> tuple[str, str] | None:
    """Return (container path, member name), or None if `photo_id` does not name a container's member."""
    for match in _MEMBER_ID_PATTERN.finditer(photo_id):
        if not os.path.isdir(photo_id[: match.end()]) and not os.path.exists(photo_id):
            return photo_id[: match.end()], photo_id[match.end() + 1 :]
    return None


def iter_members(path: str) -> Iterator[Member]:
    """Yield the images of a container in stored order. Raises BadImageError where it is corrupt."""
    with _convert_errors(path):
        yield from _iter_tar_members(path) if _is_tar(path) else _iter_parquet_rows(path)


def count_members(path: str) -> int:
    with _convert_errors(path):
        return len(_get_tar_extents(path)) if _is_tar(path) else _open_parquet(path).metadata.num_rows


def read_member(path: str, name: str) -> bytes:
    photo_id = path + MEMBER_SEPARATOR + name
    with _convert_errors(photo_id):
        if not _is_tar(path):
            content = _read_parquet_row(path, int(name))
        elif extent := _get_tar_extents(path).get(name):
            content = read_extent(path, *extent)
        else:
            content = None
    if content is None:
        raise BadImageError(photo_id, f"{path} has no such image")
    return content


def read_extent(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), size, offset)


@contextmanager
def _convert_errors(photo_id: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, MemoryError, tarfile.TarError) as error:
        raise convert_error(photo_id, error) from error


def _is_tar(path: str) -> bool:
    return path.lower().endswith(".tar")


def _iter_tar_entries(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """Yield the regular files, except hidden ones such as macOS's `._a.jpg`."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for entry in archive:
            if entry.isfile() and not entry.issparse() and not os.path.basename(entry.name).startswith("."):
                yield entry


def _get_sample_key(entry: tarfile.TarInfo) -> tuple[str, str]:
    """In WebDataset, consecutive files whose names agree up to the first dot form one sample."""
    directory, name = os.path.split(entry.name)
    return directory, name.partition(".")[0]


def _iter_tar_members(path: str) -> Iterator[Member]:
    with open(path, "rb") as file:
        for (directory, _), group in groupby(_iter_tar_entries(file), _get_sample_key):
            entries = list(group)
            columns: ColumnValues = {}
            labels = [name for name in directory.split("/") if name not in ("", ".")]
            for entry in entries:
                suffix = entry.name.rpartition(".")[2].lower()
                if suffix not in ("json", "txt", "caption", "cls") or entry.size > _MAX_SIDECAR_BYTES:
                    continue
                sidecar = os.pread(file.fileno(), entry.size, entry.offset_data)
                text = sidecar.decode("utf-8-sig", errors="replace").strip()
                if suffix == "json":
                    columns = _parse_json_columns(text) | columns
                elif suffix == "cls":
                    labels += text.split()
                else:
                    columns["caption"] = text
            for entry in entries:
                if has_photo_suffix(entry.name):
                    yield Member(entry.name, entry.size, entry.offset_data, None, dict(columns), labels)


def _parse_json_columns(text: str) -> ColumnValues:
    """Return the fields of a JSON object. Anything else is kept as text in the column `json`."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        return {"json": text}
    return {get_source_column_name(name): value for name, value in fields.items()}


def _get_tar_extents(path: str) -> dict[str, tuple[int, int]]:
    """Map each image's member name to its (offset, size)."""
    status = os.stat(path)
    return _scan_tar_extents(path, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=64)
def _scan_tar_extents(path: str, *_cache_key: int) -> dict[str, tuple[int, int]]:
    extents = {}
    # The members before a corrupt header are valid, and the rest are reported as absent.
    with open(path, "rb") as file, suppress(tarfile.ReadError):
        for entry in _iter_tar_entries(file):
            if has_photo_suffix(entry.name):
                extents[entry.name] = (entry.offset_data, entry.size)
    return extents


def _open_parquet(path: str) -> ParquetFile:
    # With a read buffer, pyarrow holds one page of a column at a time instead of a whole row group.
    parquet = import_extra("pyarrow.parquet", "images")
    return parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)


def _get_image_column(file: ParquetFile) -> str:
    if (name := find_image_column(file.schema_arrow)) is None:
        raise ValueError("no column has image bytes")
    return name


def _get_image_bytes(value: bytes | dict[str, bytes] | None) -> bytes:
    """Unwrap Hugging Face's {"bytes": ..., "path": ...}. A missing image is empty."""
    return (value["bytes"] if isinstance(value, dict) else value) or b""


def _read_class_names(file: ParquetFile) -> dict[str, list[str]]:
    """Return the names of each Hugging Face ClassLabel column, whose values are indices into them."""
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    return {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }


def _iter_parquet_rows(path: str) -> Iterator[Member]:
    with _open_parquet(path) as file:
        image_column = _get_image_column(file)
        class_names = _read_class_names(file)
        batches = file.iter_batches(_PARQUET_BATCH_SIZE, use_threads=False)
        for row_index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image = row.pop(image_column)
            if isinstance(image, dict) and image.get("path"):
                row.setdefault("path", image["path"])
            for name, names in class_names.items():
                if isinstance(row.get(name), int):
                    row[name] = names[row[name]] if 0 <= row[name] < len(names) else None
            labels = [str(row[name]) for name in {"label": 0, **class_names} if row.get(name) is not None]
            columns = {get_source_column_name(name): value for name, value in row.items()}
            content = _get_image_bytes(image)
            yield Member(str(row_index), len(content), 0, content, columns, labels)


def _read_parquet_row(path: str, row_index: int) -> bytes | None:
    with _open_parquet(path) as file:
        columns = [_get_image_column(file)]
        for row_group in range(file.num_row_groups):
            if row_index >= (row_count := file.metadata.row_group(row_group).num_rows):
                row_index -= row_count
                continue
            for batch in file.iter_batches(_PARQUET_BATCH_SIZE, [row_group], columns, use_threads=False):
                if 0 <= row_index < len(batch):
                    return _get_image_bytes(batch.column(0)[row_index].as_py())
                row_index -= len(batch)
    return None
