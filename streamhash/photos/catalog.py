"""What a photo index stores beside its rows: its settings, and the catalog of the files that it has seen.

The catalog is an immutable file that the manifest names, so it changes in the same commit as the rows. Each
directory or container has its own record, so a sync parses one at a time.
"""

from __future__ import annotations

import json
import os
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from streamhash.errors import InputError
from streamhash.io import disk
from streamhash.io.sections import SectionFile, SectionWriter
from streamhash.photos.containers import MEMBER_SEPARATOR
from streamhash.photos.encoder import EncoderRecord
from streamhash.photos.walk import FileStat, FileStats
from streamhash.store.schema import ATTACHED_FILES_KEY, PENDING_JOBS_KEY, PHOTOS_KEY

if TYPE_CHECKING:
    from streamhash.api.index import Index

# Stored strings. Format 1 has all but _SEPARATOR_KEY and CONTAINER_ENTRY.
_FILE_PATTERN = "photos-*.ledger"
_RECORDS_SECTION = "records"
_OFFSETS_KEY, _ERRORS_KEY = "folders", "unreadable"
_SEPARATOR_KEY = "separator"
# A container's entry for itself, written once all of its members have entries.
CONTAINER_ENTRY = ""


class BuildOptions(TypedDict):
    method: str
    bits: int | None
    metric: str
    seed: int


class PhotoSettings(TypedDict):
    """Stored in the manifest under PHOTOS_KEY. Format 1 has only the first three keys."""

    folder: str  # the library's root: a directory, a file or a glob pattern
    encoder: EncoderRecord
    text_encoder: EncoderRecord | None  # MESH only
    base_directory: NotRequired[str]
    container_suffix: NotRequired[str | None]
    has_columns: NotRequired[bool]
    has_sample_texts: NotRequired[bool]
    pending_build: NotRequired[BuildOptions | None]  # set until the build has fitted its model


class CatalogEntry(NamedTuple):
    stat: FileStat  # a member has the stat of its container
    skip_reason: str | None = None  # why the photo has no row


class FileCatalog:
    """Maps photo ids to entries. An id is `parent + separator + name`."""

    def __init__(self, file: SectionFile | None = None, *, has_containers: bool = False) -> None:
        self.file = file
        meta = file.meta if file else {}
        self._separator = meta.get(_SEPARATOR_KEY, MEMBER_SEPARATOR if has_containers else os.sep)
        # Parent -> byte offsets of its stats, of its skip reasons, and of the end of its record.
        self._offsets: dict[str, list[int]] = meta.get(_OFFSETS_KEY, {})
        self._listing_errors: dict[str, str] = meta.get(_ERRORS_KEY, {})

    @property
    def parents(self) -> list[str]:
        """The directories or containers that have entries."""
        return list(self._offsets)

    def join_id(self, parent: str, name: str) -> str:
        return parent.rstrip(os.sep) + self._separator + name if name else parent

    def read_stats(self, parent: str) -> FileStats:
        return self._read_json(parent, 0)

    def read_skip_reasons(self, parent: str) -> dict[str, str]:
        return self._read_json(parent, 1)

    def list_skipped(self) -> dict[str, str]:
        """Return the reason for each photo that has no row, and each path that could not be read."""
        reasons = {
            self.join_id(parent, name): reason
            for parent in self._offsets
            for name, reason in self.read_skip_reasons(parent).items()
        }
        return reasons | self._listing_errors

    def write(
        self,
        directory: Path,
        changes: Mapping[tuple[str, str], CatalogEntry | None],
        listing_errors: Mapping[str, str],
    ) -> FileCatalog:
        """Write a copy into `directory` with `changes`, keyed by (parent, name). None removes an entry."""
        path = directory / _FILE_PATTERN.replace("*", secrets.token_hex(8))
        offsets = {}
        end = 0
        with SectionWriter(path) as writer:
            for parent, stats, skip_reasons in self._iter_merged_records(changes):
                writer.append(_RECORDS_SECTION, np.frombuffer(stats + skip_reasons, np.uint8))
                offsets[parent] = [end, end + len(stats), end + len(stats) + len(skip_reasons)]
                end = offsets[parent][-1]
            meta = {_OFFSETS_KEY: offsets, _ERRORS_KEY: listing_errors, _SEPARATOR_KEY: self._separator}
            file = writer.finish(meta)
        return FileCatalog(file)

    def copy_to(self, directory: Path) -> FileCatalog:
        return self.write(directory, {}, self._listing_errors)

    def remove_other_versions(self) -> None:
        """Call after the commit that names this catalog."""
        assert self.file is not None
        for path in self.file.path.parent.glob(_FILE_PATTERN):
            if path != self.file.path:
                disk.remove_file(path)

    def _iter_merged_records(
        self, changes: Mapping[tuple[str, str], CatalogEntry | None]
    ) -> Iterator[tuple[str, bytes, bytes]]:
        changes_by_parent: dict[str, dict[str, CatalogEntry | None]] = defaultdict(dict)
        for (parent, name), entry in changes.items():
            changes_by_parent[parent][name] = entry
        for parent in dict.fromkeys([*self._offsets, *changes_by_parent]):
            if parent not in changes_by_parent:
                yield parent, self._read_bytes(parent, 0), self._read_bytes(parent, 1)
                continue
            stats, skip_reasons = self.read_stats(parent), self.read_skip_reasons(parent)
            for name, entry in changes_by_parent[parent].items():
                stats.pop(name, None)
                skip_reasons.pop(name, None)
                if entry:
                    stats[name] = entry.stat
                if entry and entry.skip_reason:
                    skip_reasons[name] = entry.skip_reason
            if stats:
                yield parent, _encode_json(stats), _encode_json(skip_reasons)

    def _read_bytes(self, parent: str, part: int) -> bytes:
        assert self.file is not None
        return self.file.read_slice(_RECORDS_SECTION, *self._offsets[parent][part : part + 2]).tobytes()

    def _read_json(self, parent: str, part: int) -> dict[str, Any]:
        return json.loads(self._read_bytes(parent, part)) if parent in self._offsets else {}


def _encode_json(record: Mapping[str, object]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode()


def is_photo_index(index: Index) -> bool:
    return PHOTOS_KEY in index.user_metadata


def open_catalog(index_path: Path, user_metadata: Mapping[str, Any]) -> tuple[PhotoSettings, FileCatalog]:
    if PHOTOS_KEY not in user_metadata:
        raise InputError(f"{index_path} was not built from photos. Change it with `add` and `delete`.")
    settings = user_metadata[PHOTOS_KEY]
    if not user_metadata.get(ATTACHED_FILES_KEY):  # a build that stopped before its first commit of rows
        return settings, FileCatalog(has_containers=bool(settings.get("container_suffix")))
    ((name, digest),) = user_metadata[ATTACHED_FILES_KEY]
    return settings, FileCatalog(SectionFile(index_path / name, digest))


def create_user_metadata(settings: PhotoSettings, catalog: FileCatalog | None = None) -> dict[str, Any]:
    """Return the manifest entries of a photo index. Until `catalog` is written, it is left out."""
    attached = [[catalog.file.path.name, catalog.file.digest]] if catalog and catalog.file else []
    pending_jobs = {PHOTOS_KEY: 0} if settings.get("pending_build") else None  # makes `open` warn
    return {PHOTOS_KEY: settings, ATTACHED_FILES_KEY: attached, PENDING_JOBS_KEY: pending_jobs}
