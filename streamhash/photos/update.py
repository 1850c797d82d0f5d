"""Carry out a `SyncPlan`: reuse the rows of known content, encode the rest, then remove what is gone."""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import batched

import pyarrow.compute as pc

from streamhash.errors import InputError
from streamhash.photos.catalog import CONTAINER_ENTRY, CatalogEntry
from streamhash.photos.containers import count_members, iter_members
from streamhash.photos.decode import BadImageError
from streamhash.photos.encoder import Encoder
from streamhash.photos.encoding.backend import MetadataOnlyEncoder, Photo
from streamhash.photos.encoding.cluster import distribute_encoding, distribute_reading
from streamhash.photos.plan import EntryKey, SyncPlan, get_file_path, log_skipped
from streamhash.photos.rows import CAPTION_COLUMN, PhotoWriter
from streamhash.photos.walk import FileStat, convert_name_to_words, get_directory_labels, read_caption
from streamhash.runtime.progress import track_progress

# Commit intervals double from the first to the last, which is the most work that a kill can lose.
_FIRST_COMMIT_SECONDS, _MAX_COMMIT_SECONDS = 1.0, 30.0
_ALWAYS_PERMITTED_REMOVALS = 100
_BACKFILL_BATCH_SIZE = 4096


class IndexUpdate:
    """One run of a plan. `counts` has the photos that were added, updated, moved and removed."""

    def __init__(
        self, writer: PhotoWriter, plan: SyncPlan, load_encoder: Callable[[], Encoder], with_captions: bool
    ) -> None:
        self.counts = Counter[str]()
        self.skipped = dict(plan.errors)
        self._writer = writer
        self._plan = plan
        self._load_encoder = load_encoder
        self._with_captions = with_captions
        self._is_mesh = bool(writer.settings["text_encoder"])
        self._initial_row_count = len(writer.index) if writer.index is not None else 0
        self._get_labels = cache(lambda directory: get_directory_labels(directory, plan.base_directory))
        # The rows of changed files, until they are replaced, and of files that are gone or undecodable.
        self._outdated_ids = self._select_rows(plan.outdated)
        self._vanished_ids = self._select_rows(plan.vanished)
        self._removals: dict[EntryKey, CatalogEntry | None] = dict.fromkeys(plan.vanished)
        self._container_entries: dict[EntryKey, CatalogEntry] = {}
        self._duplicates: list[tuple[Photo, str]] = []  # (photo, id of a photo with the same content)
        self._failures: dict[str, BadImageError] = {}
        writer.errors = plan.errors
        writer.settings["folder"] = plan.root
        writer.settings["base_directory"] = plan.base_directory

    def run(self, allow_mass_removal: bool) -> None:
        log_skipped(self.skipped)
        moves = self._find_moves()
        if not allow_mass_removal:
            # Empty files are known from the listing, other undecodable files only after encoding.
            empty_paths = {path for path, stat in self._plan.changed.items() if stat[0] == 0}
            lost_ids = self._vanished_ids.keys() | (empty_paths & self._outdated_ids.keys())
            self._check_removal_count(len(lost_ids - {source for _, source in moves}), "nothing was changed")
        self._apply_moves(moves)
        self._encode_changed({photo.id for photo, _ in moves})
        if not allow_mass_removal:
            self._check_removal_count(len(self._vanished_ids), "no photo was removed")
        if self._vanished_ids:
            self._writer.writer.delete(list(self._vanished_ids))
        self.counts["removed"] = len(self._vanished_ids)
        # A container with a transient error gets no entry of its own, so the next sync lists it again.
        complete = {
            key: entry for key, entry in self._container_entries.items() if key[0] not in self._plan.errors
        }
        self._writer.entries |= self._removals | complete
        if not self._writer.settings.get("has_columns"):
            self._writer.commit()
            self._backfill_columns()
        self._writer.commit()

    def _select_rows(self, keys: Iterable[EntryKey]) -> dict[str, EntryKey]:
        """Map the ids of those entries that have a row to their keys."""
        keys_by_id = {self._writer.catalog.join_id(*key): key for key in keys}
        has_rows = self._writer.contains(list(keys_by_id))
        return {
            photo_id: keys_by_id[photo_id]
            for photo_id, has_row in zip(keys_by_id, has_rows, strict=True)
            if has_row
        }

    def _check_removal_count(self, removal_count: int, outcome: str) -> None:
        row_count = self._initial_row_count
        if removal_count > min(row_count / 2, max(_ALWAYS_PERMITTED_REMOVALS, row_count / 10)):
            raise InputError(
                f"{removal_count:,} of the {row_count:,} indexed photos are missing from {self._plan.root}, "
                f"empty or undecodable, so {outcome}. Check that the drive is mounted. To remove them, pass "
                "--allow-mass-removal (in Python, allow_mass_removal=True)."
            )

    def _create_photo(self, key: EntryKey, stat: FileStat, size: int) -> Photo:
        columns: dict[str, object] = {"file_size": size, "directory": key[0], "modified_at": stat[1] // 1000}
        photo = Photo(self._writer.catalog.join_id(*key), size, key=key, columns=columns)
        if size == 0:
            photo.set_error(BadImageError(photo.id, "empty, or not an image in a known format"))
        return photo

    def _iter_photos(self, paths: Iterable[str]) -> Iterator[Photo]:
        for path in paths:
            stat = self._plan.changed[path]
            if self._plan.has_containers:
                yield from self._iter_members(path, stat)
            else:
                yield self._create_file_photo(path, stat)

    def _create_file_photo(self, path: str, stat: FileStat) -> Photo:
        photo = self._create_photo(os.path.split(path), stat, stat[0])
        photo.labels = self._get_labels(photo.key[0])
        if self._with_captions:
            photo.columns[CAPTION_COLUMN] = read_caption(path)
        return photo

    def _iter_members(self, path: str, stat: FileStat) -> Iterator[Photo]:
        """Yield the members that have no current entry. After an interrupted run, some have one."""
        known = self._writer.catalog.read_stats(path)
        skip_reason = None
        try:
            for member in iter_members(path):
                if known.get(member.name) == stat:
                    continue
                photo = self._create_photo((path, member.name), stat, member.size)
                photo.extent, photo.content, photo.labels = (
                    (path, member.offset),
                    member.content,
                    member.labels,
                )
                photo.columns |= member.columns
                if self._with_captions and not photo.columns.get(CAPTION_COLUMN):
                    words = convert_name_to_words(" ".join(member.labels) or member.name)
                    photo.columns[CAPTION_COLUMN] = str(member.columns.get("text") or words)
                yield photo
        except BadImageError as error:
            self._record_skip(path, error)
            if not error.is_permanent:
                return
            skip_reason = error.reason
        self._container_entries[path, CONTAINER_ENTRY] = CatalogEntry(stat, skip_reason)

    def _get_content_key(self, content_hash: object, caption: object, directory: object) -> object:
        """Photos with equal keys have equal vectors. MESH's also depend on the caption and the class."""
        return (content_hash, caption, os.path.basename(str(directory))) if self._is_mesh else content_hash

    def _get_photo_key(self, photo: Photo) -> object:
        return self._get_content_key(photo.content_hash, photo.columns.get(CAPTION_COLUMN), photo.key[0])

    def _iter_content_keys(self) -> Iterator[tuple[str, object]]:
        """Yield (id, content key) of each committed row that a changed file could be identical to."""
        index = self._writer.index
        if index is None or not self._plan.changed or "content_hash" not in index.column_names:
            return
        where = pc.field("content_hash").is_valid()
        if not self._plan.has_containers:
            where &= pc.field("file_size").isin(list({stat[0] for stat in self._plan.changed.values()}))
        names = ["content_hash", CAPTION_COLUMN, "directory"] if self._is_mesh else ["content_hash"] * 3
        for batch in index.iter_rows(where, list(set(names))):
            keys = map(self._get_content_key, *(batch.columns[name] for name in names))
            yield from zip(batch.ids.tolist(), keys, strict=True)

    def _find_moves(self) -> list[tuple[Photo, str]]:
        """Pair changed files with the vanished or outdated row that has their content."""
        plan = self._plan
        if not (plan.outdated or self._vanished_ids):
            return []
        sources: dict[object, dict[str, None]] = defaultdict(dict)
        for photo_id, content_key in self._iter_content_keys():
            if photo_id in self._vanished_ids or photo_id in self._outdated_ids:
                sources[content_key][photo_id] = None
        moves = [] if self._writer.settings.get("has_columns") else self._match_by_stat()
        matched_ids = {photo.id for photo, _ in moves}
        sizes = {stat[0] for stat in (plan.vanished | plan.outdated).values()}
        paths = [
            path
            for path, stat in plan.changed.items()
            if plan.has_containers or (sources and stat[0] in sizes)
        ]
        unlisted_keys = set(plan.outdated if plan.has_containers else ())
        photos = distribute_reading(self._iter_photos(path for path in paths if path not in matched_ids))
        for photo in track_progress(
            photos, "Looking for moved photos", None if plan.has_containers else len(paths)
        ):
            unlisted_keys.discard(photo.key)
            photo.content = None
            if photo.error is None and (candidates := sources.get(self._get_photo_key(photo))):
                source_id = photo.id if photo.id in candidates else next(reversed(candidates))
                del candidates[source_id]
                moves.append((photo, source_id))
        unlisted_keys = {key for key in unlisted_keys if key[0] not in plan.errors}
        self._vanished_ids |= self._select_rows(unlisted_keys)
        self._removals |= dict.fromkeys(unlisted_keys)
        return moves

    def _match_by_stat(self) -> list[tuple[Photo, str]]:
        """Format 1 has no content hashes, so it relies on a unique size and modification time."""
        vanished_ids, new_paths = defaultdict(list), defaultdict(list)
        for photo_id, key in self._vanished_ids.items():
            vanished_ids[tuple(self._plan.vanished[key])].append(photo_id)
        for path, stat in self._plan.changed.items():
            new_paths[tuple(stat)].append(path)
        return [
            (next(self._iter_photos(paths)), vanished_ids[stat][0])
            for stat, paths in new_paths.items()
            if len(paths) == len(vanished_ids[stat]) == 1 and not self._is_mesh
        ]

    def _apply_moves(self, moves: list[tuple[Photo, str]]) -> None:
        """One call copies all rows, so files that exchanged their names get each other's vectors."""
        writer = self._writer
        join_id = writer.catalog.join_id
        relocated_ids = self._select_rows(old_key for old_key, _, _ in self._plan.relocated)
        new_keys = [new for old, new, _ in self._plan.relocated if join_id(*old) in relocated_ids]
        writer.relocate_rows(
            list(relocated_ids), [join_id(*key) for key in new_keys], [key[0] for key in new_keys]
        )
        self.counts["moved"] += len(new_keys)
        for old_key, new_key, entry in self._plan.relocated:
            writer.entries |= {old_key: None, new_key: entry}

        writer.copy_rows(
            [self._add_hash_column(photo) for photo, _ in moves], [source for _, source in moves]
        )
        moved_ids = []
        for photo, source_id in moves:
            if source_id in self._vanished_ids and photo.id not in self._outdated_ids:
                key = self._vanished_ids.pop(source_id)
                writer.entries[key] = self._removals.pop(key)
                moved_ids.append(source_id)
                self._record_row(photo, "moved")
            else:
                self._record_row(photo, "unchanged" if photo.id == source_id else None)
        if moved_ids:
            writer.writer.delete(moved_ids)
        if writer.entries:
            writer.commit()

    def _encode_changed(self, finished_ids: set[str]) -> None:
        source_ids = {
            key: photo_id for photo_id, key in self._iter_content_keys() if photo_id not in self._outdated_ids
        }

        def mark_duplicate(photo: Photo) -> Photo:
            if photo.error is None:
                source_id = source_ids.setdefault(self._get_photo_key(photo), photo.id)
                if source_id != photo.id:
                    photo.source_id, photo.content, photo.needs_encoding = source_id, None, False
            return photo

        paths = [path for path in self._plan.changed if path not in finished_ids]
        photo_count = self._estimate_photo_count(paths)
        photos = map(mark_duplicate, distribute_reading(self._iter_photos(paths)))
        results = distribute_encoding(photos, self._load_encoder, photo_count)
        commit_interval = _FIRST_COMMIT_SECONDS
        commit_time = time.monotonic() + commit_interval
        for photo in self._commit_on_failure(track_progress(results, "Encoding photos", photo_count)):
            if photo.source_id is not None:
                self._duplicates.append((photo, photo.source_id))
            elif photo.error is not None:
                self._record_failure(photo, photo.error)
            else:
                self._writer.add_photo(self._add_hash_column(photo))
                self._record_row(photo)
            if time.monotonic() >= commit_time:
                self._commit()
                commit_interval = min(2 * commit_interval, _MAX_COMMIT_SECONDS)
                commit_time = time.monotonic() + commit_interval
        self._commit()

    def _commit_on_failure(self, photos: Iterator[Photo]) -> Iterator[Photo]:
        """Keep the finished work after Ctrl-C or an encoder's error, but not after an error of the writer."""
        while True:
            try:
                photo = next(photos)
            except StopIteration:
                return
            except BaseException:
                self._commit()
                raise
            yield photo

    def _commit(self) -> None:
        copies = []
        for photo, source_id in self._duplicates:
            if error := self._failures.get(source_id):
                self._record_failure(photo, error)
            else:
                copies.append((self._add_hash_column(photo), source_id))
                self._record_row(photo)
        self._duplicates = []
        if copies:
            self._writer.copy_rows(*zip(*copies, strict=True))
        if self._writer.entries:
            self._writer.commit()

    def _estimate_photo_count(self, paths: list[str]) -> int | None:
        """Counting a tar's members takes a scan, so containers are extrapolated from the first by size."""
        if not self._plan.has_containers or not paths:
            return len(paths)
        sizes = [self._plan.changed[path][0] for path in paths]
        try:
            return round(count_members(paths[0]) * sum(sizes) / max(sizes[0], 1))
        except BadImageError:  # reported when its members are listed
            return None

    def _add_hash_column(self, photo: Photo) -> Photo:
        photo.columns["content_hash"] = photo.content_hash
        return photo

    def _create_entry(self, photo: Photo, skip_reason: str | None = None) -> CatalogEntry:
        return CatalogEntry(self._plan.changed[get_file_path(self._plan, photo.key)], skip_reason)

    def _record_row(self, photo: Photo, change: str | None = None) -> None:
        had_row = self._outdated_ids.pop(photo.id, None) is not None
        self.counts[change or ("updated" if had_row else "added")] += 1
        self._writer.entries[photo.key] = self._create_entry(photo)

    def _record_failure(self, photo: Photo, error: BadImageError) -> None:
        self._failures[photo.id] = error
        self._record_skip(photo.id, error)
        if not error.is_permanent:
            self._plan.errors.setdefault(get_file_path(self._plan, photo.key), error.reason)
        elif photo.id in self._outdated_ids:  # its row waits for the mass-removal check
            self._vanished_ids[photo.id] = photo.key
            self._removals[photo.key] = self._create_entry(photo, error.reason)
        else:
            self._writer.entries[photo.key] = self._create_entry(photo, error.reason)

    def _record_skip(self, photo_id: str, error: BadImageError) -> None:
        if photo_id not in self.skipped:
            log_skipped({photo_id: error.reason})
        self.skipped[photo_id] = error.reason
        if not error.is_permanent:
            self._plan.errors[photo_id] = error.reason

    def _backfill_columns(self) -> None:
        """Give the rows of a format 1 index their columns. Photos are decoded, but not encoded."""
        index = self._writer.index
        assert index is not None
        where = pc.field("content_hash").is_null() if "content_hash" in index.column_names else None
        keys = [os.path.split(path) for batch in index.iter_rows(where, None) for path in batch.ids.tolist()]
        read_stats = cache(self._writer.catalog.read_stats)
        stats = {key: stat for key in keys if (stat := read_stats(key[0]).get(key[1]))}
        photos = (self._create_file_photo(os.path.join(*key), stat) for key, stat in stats.items())
        results = distribute_encoding(photos, MetadataOnlyEncoder, len(stats))
        for batch in batched(track_progress(results, "Reading metadata", len(stats)), _BACKFILL_BATCH_SIZE):
            if decoded := [self._add_hash_column(photo) for photo in batch if photo.error is None]:
                self._writer.update_columns(decoded)
                self._writer.commit()
        self._writer.settings["has_columns"] = True
