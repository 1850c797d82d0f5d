"""The location of an input: a file, directory, glob or URL, and optionally a name inside it."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xxhash import xxh3_64

from streamhash.errors import InputError, StreamhashError

type PathLike = str | os.PathLike[str]

COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
_ZARR_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_URL_WITH_NAME = re.compile(r"(.*://.*/[^/:]+/?):([^:]+)")


class Location(NamedTuple):
    path: str
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else self.path

    @property
    def is_url(self) -> bool:
        return "://" in self.path

    @property
    def suffix(self) -> str:
        """The format's lower-case suffix. A zarr store is recognized by its contents."""
        if self.is_url:
            return get_suffix(self.path.partition("?")[0]) or ".zarr"
        return ".zarr" if is_zarr_store(self.path) else get_suffix(self.path)

    def is_multi_file(self) -> bool:
        """Whether this is a directory or a glob of files."""
        if not self.is_url:
            return not os.path.isfile(self.path) and not is_zarr_store(self.path)
        if "*" in self.path or self.path.startswith("http"):  # HTTP has no directories
            return "*" in self.path
        import fsspec

        with wrap_read_errors(self.path):
            filesystem, path = fsspec.url_to_fs(self.path)
            filesystem.invalidate_cache()  # fsspec would reuse the listings of an earlier call
            if filesystem.info(path)["type"] != "directory":
                return False
            return not any(filesystem.exists(f"{path.rstrip('/')}/{name}") for name in _ZARR_METADATA_FILES)

    def to_absolute(self) -> Location:
        return self if self.is_url else Location(os.path.abspath(self.path), self.name)


def get_suffix(path: str) -> str:
    """Return the lower-case suffix of `path`, ignoring a compression suffix such as .gz."""
    stem, suffix = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSION_MODULES else suffix


def is_zarr_store(path: str) -> bool:
    return any(os.path.exists(os.path.join(path, name)) for name in _ZARR_METADATA_FILES)


def parse_location(value: PathLike) -> Location:
    """Expand ~ and split FILE:NAME. A path that exists is never split."""
    text = os.path.expanduser(os.fspath(value))
    if "://" in text:
        match = _URL_WITH_NAME.fullmatch(text)
        return Location(*match.groups()) if match else Location(text)
    candidates = [Location(text)]
    candidates += [Location(text[: m.start()], text[m.end() :] or None) for m in re.finditer(":", text)]
    for location in candidates:
        if os.path.isfile(location.path) or os.path.isdir(location.path):
            return location
        if os.path.exists(location.path):
            raise InputError(f"{location.path} can be read only once. Save its contents to a file first.")
    for location in candidates:
        if next(glob.iglob(location.path, recursive=True), None):
            return location
    if glob.escape(text) != text:
        raise InputError(f"No file matches {text}. Check the pattern.")
    raise InputError(f"There is no file or directory {text!r}. Check the path.")


def compute_file_digest(paths: Iterable[str]) -> str:
    """Return a digest of the names, sizes and versions of `paths` and of all files under them."""
    digest = xxh3_64()
    for path in paths:
        with wrap_read_errors(path):
            for status in _list_file_statuses(path):
                digest.update(ascii(status).encode())
    return digest.hexdigest()


def _list_file_statuses(path: str) -> Iterator[tuple[object, ...]]:
    if "://" not in path:
        files = sorted(os.path.join(root, name) for root, _, names in os.walk(path) for name in names)
        for file in files or [path]:
            status = os.stat(file)
            yield file, status.st_size, status.st_mtime_ns
    elif path.startswith("http"):
        yield (path,)
    else:
        import fsspec

        filesystem, path = fsspec.url_to_fs(path)
        for file, info in sorted(filesystem.find(path, detail=True).items()):
            yield file, *map(info.get, ("size", "ETag", "etag", "mtime"))


def check_still_exists(path: str) -> None:
    """Raise InputError if a file that was opened before, possibly on another host, is absent."""
    if "://" not in path and not os.path.exists(path):
        raise InputError(
            f"{path} does not exist on host {os.uname().nodename}. It was removed, or a Dask worker cannot "
            "see it: use storage that every worker mounts at the same path."
        )


@contextmanager
def wrap_read_errors(location: object) -> Iterator[None]:
    """Convert any exception from a format's library to an InputError that names `location`."""
    try:
        yield
    except StreamhashError, MemoryError:
        raise
    except Exception as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(". ") or type(error).__name__
        raise InputError(
            f"Could not read {location}: {type(error).__name__}: {cause:.300}. Check that it is complete, "
            "accessible and in the format that its suffix states."
        ) from error
