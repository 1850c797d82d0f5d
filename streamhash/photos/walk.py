"""Find the photos and containers of a library, with their captions and labels. Nothing here decodes."""

from __future__ import annotations

import errno
import glob
import os
import re
import stat
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

type FileStat = list[int]  # size and modification time in nanoseconds, then those of a caption file
type FileStats = dict[str, FileStat]  # by file name

PHOTO_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"),
    *(".heic", ".heif", ".hif", ".avif", ".gif", ".bmp"),
)
_CONTAINER_SUFFIXES = (".tar", ".parquet")
_CAPTION_SUFFIXES = (".txt", ".caption")
_FEATURE_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".fvecs", ".bvecs", ".fbin", ".u8bin")
_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
# Thumbnails, recycle bins and snapshots, in lower case. They hold copies of the library's own photos.
_SYSTEM_DIRECTORIES = frozenset(
    {
        *("@eadir", "#recycle", "#snapshot", "@sharebin", "@tmp"),  # Synology
        *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),  # QNAP
        *("$recycle.bin", "recycler", "system volume information"),  # Windows
        *("__macosx", "network trash folder", "~snapshot", "lost+found"),
    }
)
_APPLE_PHOTOS_PREVIEWS = ".photoslibrary/resources"
_IMAGE_COLUMN_NAMES = ("image", "img", "photo", "image_bytes", "jpg", "jpeg", "png", "webp", "bytes")
_BRACE_RANGE_PATTERN = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")
_MIN_EMBEDDING_LENGTH = 5  # a bounding box has 4 values
_SAMPLE_FILE_COUNT = 100
_MAX_CAPTION_BYTES = 1 << 14


def has_photo_suffix(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and str(path).lower().endswith(PHOTO_SUFFIXES)


def resolve_path(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def is_photo_input(value: object) -> bool:
    """Whether `value` is the path of images to encode, as opposed to features."""
    return isinstance(value, str | os.PathLike) and detect_suffixes(resolve_path(value)) is not None


def detect_suffixes(root: str) -> tuple[str, ...] | None:
    """Return the suffixes of the files that hold the images under `root`, or None if it holds features.

    The result is PHOTO_SUFFIXES, (".tar",) or (".parquet",), by majority among the first files.
    """
    first_path = _expand_pattern(root)[0]
    if any(os.path.exists(os.path.join(first_path, marker)) for marker in _ZARR_MARKERS):
        return None
    listings = Walk(root).list_files(PHOTO_SUFFIXES + _CONTAINER_SUFFIXES + _FEATURE_SUFFIXES)
    all_paths = (os.path.join(directory, name) for directory, stats in listings for name in stats)
    paths = list(islice(all_paths, _SAMPLE_FILE_COUNT))
    if 2 * sum(map(has_photo_suffix, paths)) > len(paths):
        return PHOTO_SUFFIXES
    counts = Counter(os.path.splitext(path)[1].lower() for path in paths)
    # img2dataset writes a Parquet file of metadata beside each shard, so those do not count against it.
    if 2 * counts[".tar"] > len(paths) - counts[".parquet"]:
        return (".tar",)
    parquet_path = next((path for path in paths if path.lower().endswith(".parquet")), None)
    return (".parquet",) if parquet_path and _is_image_parquet(parquet_path) else None


def _is_image_parquet(path: str) -> bool:
    """Whether a Parquet file has image bytes and no column of embeddings, which would take precedence."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            if find_image_column(schema) is None:
                return False
            names = [
                column.name
                for column in schema
                if pa.types.is_floating(getattr(column.type, "value_type", pa.null()))
            ]
            first_batch = next(file.iter_batches(1, columns=names), None) if names else None
    except (OSError, pa.ArrowException):
        return False  # the feature reader reports the error
    values = first_batch.to_pylist()[0].values() if first_batch else ()
    return not any(len(value or ()) >= _MIN_EMBEDDING_LENGTH for value in values)


def find_image_column(schema: pa.Schema) -> str | None:
    """Return the first Hugging Face image struct or binary column with a conventional name."""
    import pyarrow as pa

    for column in schema:
        is_struct = pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0
        is_binary = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
        if (is_struct and column.name != "audio") or (
            is_binary and column.name.lower() in _IMAGE_COLUMN_NAMES
        ):
            return column.name
    return None


@dataclass
class _DirectoryEntries:
    files: FileStats = field(default_factory=dict)
    subdirectories: list[str] = field(default_factory=list)
    link_targets: dict[str, os.stat_result] = field(default_factory=dict)


@dataclass
class Walk:
    """One traversal of `root`: a directory, a file, or a glob pattern that matches either.

    Hidden names and system directories are skipped. Symbolic links are followed last, and only to inodes
    that were not visited. So cycles end, and no photo is reported as a duplicate of a link to itself.
    """

    root: str
    errors: dict[str, str] = field(default_factory=dict)  # path -> why it could not be listed
    inaccessible: set[str] = field(default_factory=set)  # the paths among those that may still exist
    _visited_inodes: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))  # by device

    def list_photos(self, with_captions: bool = False) -> Iterator[tuple[str, FileStats]]:
        """Yield each directory that has photos, with their stats."""
        if not with_captions:
            yield from self.list_files(PHOTO_SUFFIXES)
            return
        for directory, files in self.list_files(PHOTO_SUFFIXES + _CAPTION_SUFFIXES):
            stats = {
                name: file_stat
                + next((files[path] for path in _list_caption_paths(name) if path in files), [])
                for name, file_stat in files.items()
                if has_photo_suffix(name)
            }
            if stats:
                yield directory, stats

    def list_files(self, suffixes: tuple[str, ...]) -> Iterator[tuple[str, FileStats]]:
        """Yield each directory that has files with one of `suffixes`, with their stats."""
        matched_files: dict[str, FileStats] = defaultdict(dict)
        directories = []
        for path in _expand_pattern(self.root):
            try:
                status = os.stat(path)
            except OSError as error:
                self._record_error(path, error)
                continue
            if stat.S_ISDIR(status.st_mode):
                directories.append(path)
            elif stat.S_ISREG(status.st_mode) and path.lower().endswith(suffixes):
                directory, name = os.path.split(path)
                matched_files[directory][name] = [status.st_size, status.st_mtime_ns]
        yield from matched_files.items()
        if directories:
            yield from self._walk_directories(directories, suffixes)

    def _walk_directories(
        self, roots: list[str], suffixes: tuple[str, ...]
    ) -> Iterator[tuple[str, FileStats]]:
        stack = roots[::-1]
        linked_directories = deque[str]()
        deferred = []
        for ancestor in Path(os.path.realpath(roots[0])).parents:  # a link to an ancestor is a cycle too
            with suppress(OSError):  # a link cannot lead to an inaccessible ancestor either
                self._mark_visited(ancestor.stat())
        while stack or linked_directories:
            directory = stack.pop() if stack else linked_directories.popleft()
            try:
                entries = self._scan_directory(directory, suffixes)
            except OSError as error:
                self._record_error(directory, error)
                continue
            stack += [os.path.join(directory, name) for name in sorted(entries.subdirectories, reverse=True)]
            linked_files = {}
            for name, status in sorted(entries.link_targets.items()):
                if stat.S_ISDIR(status.st_mode):
                    linked_directories.append(os.path.join(directory, name))
                elif stat.S_ISREG(status.st_mode) and name.lower().endswith(suffixes):
                    linked_files[name] = status
            if linked_files:
                deferred.append((directory, entries.files, linked_files))
            elif entries.files:
                yield directory, entries.files
        for directory, files, linked_files in deferred:
            for name, status in linked_files.items():
                if self._mark_visited(status):
                    files[name] = [status.st_size, status.st_mtime_ns]
            if files:
                yield directory, files

    def _scan_directory(self, directory: str, suffixes: tuple[str, ...]) -> _DirectoryEntries:
        result = _DirectoryEntries()
        if os.path.basename(directory).lower() in _SYSTEM_DIRECTORIES and directory != self.root:
            return result
        if directory.endswith(_APPLE_PHOTOS_PREVIEWS):
            return result
        # Relative to a descriptor, each stat resolves one name instead of a whole path.
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            directory_status = os.fstat(descriptor)
            if not self._mark_visited(directory_status):
                return result
            files = result.files
            add_inode = self._visited_inodes[directory_status.st_dev].add
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    name = entry.name
                    if name[0] == ".":
                        continue
                    try:
                        if entry.is_file(follow_symlinks=False):
                            if name.lower().endswith(suffixes):
                                status = entry.stat()
                                files[name] = [status.st_size, status.st_mtime_ns]
                                add_inode(status.st_ino)
                        elif entry.is_symlink():
                            result.link_targets[name] = entry.stat()
                        elif entry.is_dir():
                            result.subdirectories.append(name)
                    except OSError as error:
                        self._record_error(os.path.join(directory, name), error)
        finally:
            os.close(descriptor)
        return result

    def _mark_visited(self, status: os.stat_result) -> bool:
        """Record an inode. Returns True on its first visit."""
        inodes = self._visited_inodes[status.st_dev]
        is_new = status.st_ino not in inodes
        inodes.add(status.st_ino)
        return is_new

    def _record_error(self, path: str, error: OSError) -> None:
        self.errors[path] = f"unreadable: {error.strerror}"
        if error.errno not in (errno.ENOENT, errno.ELOOP):
            self.inaccessible.add(path)


def _expand_pattern(root: str) -> list[str]:
    """Expand wildcards and WebDataset's `{00000..00099}`. A path that exists is taken literally."""
    if os.path.lexists(root):
        return [root]
    patterns = [root]
    if match := _BRACE_RANGE_PATTERN.search(root):
        numbers = (str(number).zfill(len(match[1])) for number in range(int(match[1]), int(match[2]) + 1))
        patterns = [root[: match.start()] + number + root[match.end() :] for number in numbers]
    return sorted({path for pattern in patterns for path in glob.glob(pattern, recursive=True)}) or [root]


def get_base_directory(root: str) -> str:
    """Return the deepest directory that contains everything `root` names. Labels are relative to it."""
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    return root


def _list_caption_paths(path: str) -> list[str]:
    return [stem + suffix for stem in (path, path.rpartition(".")[0]) for suffix in _CAPTION_SUFFIXES]


def read_caption(path: str) -> str:
    """Return the text of the sidecar file `a.jpg.txt` or `a.txt`, or else the words of the file name."""
    for sidecar in _list_caption_paths(path):
        if os.path.isfile(sidecar) and os.access(sidecar, os.R_OK):
            with open(sidecar, encoding="utf-8-sig", errors="replace") as file:
                if caption := file.read(_MAX_CAPTION_BYTES).strip():
                    return caption
    stem = os.path.basename(path).rpartition(".")[0]
    return convert_name_to_words(stem.encode(errors="replace").decode())  # it may have lone surrogates


def convert_name_to_words(name: str) -> str:
    """Convert `red_bus-02` to `red bus`."""
    return " ".join(word for word in re.split(r"[\s_.,+/-]+", name) if word and not word.isdigit()) or name


def get_directory_labels(directory: str, base_directory: str) -> list[str]:
    """Return the names of the subdirectories that lead from `base_directory` to `directory`."""
    return [name for name in os.path.relpath(directory, base_directory).split(os.sep) if name != "."]
